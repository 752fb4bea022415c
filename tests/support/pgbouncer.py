"""A throwaway PgBouncer in transaction mode."""

import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from support.ports import free_port

# Round robin gives each transaction another server connection, so that anything left in a session is soon missed.
SETTINGS = """
[databases]
* = host=127.0.0.1 port={upstream}

[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = trust
auth_file = users
pool_mode = transaction
server_round_robin = 1
default_pool_size = 30
max_client_conn = 200
query_wait_timeout = {query_wait_timeout}
server_login_retry = 1
"""


def find_pgbouncer():
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


class PgBouncer:
    def __init__(self, cluster, lifetime=600, query_wait_timeout=60):
        self.port, self._upstream = free_port(), cluster.port
        self.home = Path(tempfile.mkdtemp(prefix="gapless-pgbouncer-"))
        settings = SETTINGS.format(upstream=cluster.port, port=self.port, query_wait_timeout=query_wait_timeout)
        (self.home / "pgbouncer.ini").write_text(settings)
        (self.home / "users").write_text('"app" ""\n')
        self.home.chmod(0o755)
        with (self.home / "log").open("w") as log:
            command = ["timeout", str(lifetime), find_pgbouncer(), "pgbouncer.ini"]
            self._process = subprocess.Popen(command, user=cluster.user, cwd=self.home, stderr=log)
        while self._process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.02)
        raise AssertionError(f"PgBouncer did not come up:\n{(self.home / 'log').read_text()}")

    def url(self, direct):
        """The pooled form of one of the cluster's URLs."""
        return direct.replace(f":{self._upstream}/", f":{self.port}/")

    def close(self):
        self._process.send_signal(signal.SIGQUIT)  # from version 1.23, SIGTERM waits for the clients to leave
        self._process.wait()
        shutil.rmtree(self.home)
