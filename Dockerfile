FROM python:3.11-slim

WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
RUN pip install --no-cache-dir --constraint constraints.txt '.[postgres,mysql]'

RUN useradd --uid 10001 --create-home --home-dir /data gapless
USER 10001
WORKDIR /data
ENV GAPLESS_CONFIG=/etc/gapless/gapless.toml GAPLESS_HOST=0.0.0.0
EXPOSE 8000
ENTRYPOINT ["gapless"]
CMD ["serve"]
