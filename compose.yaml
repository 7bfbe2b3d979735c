# Tokometer on localhost:8000, Prometheus on :9090 and Grafana on :3000. See docs/monitoring.md.
name: tokometer

services:
  tokometer:
    build: .
    init: true
    restart: unless-stopped
    stop_grace_period: 40s # longer than --shutdown-timeout, so running requests can end
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ports: ["127.0.0.1:8000:8000"]
    env_file:
      - path: .env # any TOKOMETER_* or OTEL_* setting
        required: false
    environment:
      TOKOMETER_MODEL:
      HF_TOKEN:
      TOKOMETER_HOST: 0.0.0.0
      TOKOMETER_PORT: "8000"
      # Beyond loopback, the Host check that stops DNS rebinding is on only if a name is listed.
      TOKOMETER_ALLOW_HOST: tokometer${TOKOMETER_ALLOW_HOST:+,${TOKOMETER_ALLOW_HOST}}
    volumes:
      - models:/models
      - history:/state

  prometheus:
    image: prom/prometheus:v3.16.0
    restart: unless-stopped
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=30d
      - --enable-feature=exemplar-storage
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./exporter/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:13.3.1
    restart: unless-stopped
    depends_on: [prometheus]
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/overview.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana

volumes:
  models:
  history:
  prometheus:
  grafana:
