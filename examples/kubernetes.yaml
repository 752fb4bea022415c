# Two servers on a PostgreSQL store. See docs/deployment.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: gapless
data:
  gapless.toml: |
    source = "${DATABASE_URL}"
    store = "${DATABASE_URL}"
    max_connections = "${MAX_CONNECTIONS:-20}"

    [tables.orders]
    owner_column = "company_id"
    watermark = {}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gapless
spec:
  replicas: 2
  selector:
    matchLabels: { app: gapless }
  template:
    metadata:
      labels: { app: gapless }
    spec:
      automountServiceAccountToken: false
      containers:
        - name: gapless
          image: registry.example.com/gapless:1
          envFrom:
            - secretRef: { name: gapless }  # has DATABASE_URL
          ports:
            - { name: http, containerPort: 8000 }
          # The port opens once the triggers are installed, which may have to wait for locks.
          startupProbe:
            tcpSocket: { port: http }
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: { path: /_gapless/health, port: http }
            periodSeconds: 2
            timeoutSeconds: 5
          # Not health: that fails during a first read and while the database is down, and a restart helps neither.
          livenessProbe:
            tcpSocket: { port: http }
          lifecycle:
            preStop:
              sleep: { seconds: 5 }  # until the service has stopped sending requests here
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: settings, mountPath: /etc/gapless }
            - { name: scratch, mountPath: /tmp }  # for large passes
      volumes:
        - name: settings
          configMap: { name: gapless }
        - name: scratch
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: gapless
spec:
  selector: { app: gapless }
  ports:
    - { port: 80, targetPort: http }
