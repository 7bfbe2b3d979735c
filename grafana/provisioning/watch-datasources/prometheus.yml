# For compose.watch.yaml. It differs from ../datasources only in the port that an exemplar links to.
apiVersion: 1

datasources:
  - name: Prometheus
    uid: tokometer-prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    jsonData:
      timeInterval: 5s # the scrape interval, from which Grafana works out $__rate_interval
      exemplarTraceIdDestinations:
        # The browser opens this link. $$ keeps provisioning from reading an environment variable.
        - name: request_id
          url: http://localhost:8100/v1/requests/$${__value.raw}
          urlDisplayLabel: Show this request
