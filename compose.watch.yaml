# Watches the engine at TOKOMETER_ENGINE_URL: docker compose -f compose.watch.yaml up. See docs/watching.md.
# The watcher is on localhost:8100, Prometheus on :9090 and Grafana on :3000.
name: tokometer-watch

services:
  tokometer: # the name and the port that prometheus.yml scrapes
    build:
      context: .
      dockerfile: exporter/Dockerfile
    init: true
    restart: unless-stopped
    stop_grace_period: 40s # longer than --shutdown-timeout, so proxied requests can end
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ports: ["127.0.0.1:8100:8000"]
    # Linux lacks this name. It leads to the host's bridge address, so the engine must listen beyond loopback.
    extra_hosts: ["host.docker.internal:host-gateway"]
    env_file:
      - path: .env # any TOKOMETER_* setting
        required: false
    environment:
      TOKOMETER_ENGINE_URL: ${TOKOMETER_ENGINE_URL:?set it in .env to the address of the engine, such as http://host.docker.internal:8080}
      TOKOMETER_PROXY:
      TOKOMETER_ENGINE_KEY:
      TOKOMETER_HOST: 0.0.0.0
      TOKOMETER_PORT: "8000"
      # Beyond loopback, the Host check that stops DNS rebinding is on only if a name is listed.
      TOKOMETER_ALLOW_HOST: tokometer${TOKOMETER_ALLOW_HOST:+,${TOKOMETER_ALLOW_HOST}}
    volumes:
      - history:/state

  prometheus:
    extends: {file: compose.yaml, service: prometheus}

  grafana:
    extends: {file: compose.yaml, service: grafana}
    volumes:
      - ./grafana/provisioning/watch-datasources:/etc/grafana/provisioning/datasources:ro

volumes:
  history:
  prometheus:
  grafana:
