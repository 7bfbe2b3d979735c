rule_files: [../recording.yml, ../alerts.yml]
evaluation_interval: 1m
group_eval_order: [tokometer-unserved, tokometer-availability]

tests:
  - name: the queue is full for a fifth of requests, and clients' mistakes do not dilute it
    interval: 1m
    input_series:
      - series: tokometer_requests_total{instance="a", model="m", outcome="completed"}
        values: 0+7x60
      - series: tokometer_requests_total{instance="a", model="m", outcome="aborted"}
        values: 0+1x60
      - series: tokometer_requests_total{instance="a", model="m", outcome="failed"}
        values: 0x60
      - series: tokometer_requests_total{instance="a", model="m", outcome="refused"}
        values: 0+502x60
      - series: tokometer_refusals_total{instance="a", model="m", reason="queue_full"}
        values: 0+2x60
      - series: tokometer_refusals_total{instance="a", model="m", reason="invalid_value"}
        values: 0+500x60
    alert_rule_test:
      - alertname: TokometerAvailabilityBurnFast
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: a refused or failed 20% of valid requests in an hour.
              runbook: docs/runbook.md#tokometeravailabilityburnfast

  - name: each way of going unserved counts, with or without a model
    interval: 1m
    input_series:
      - series: tokometer_requests_total{instance="a", model="m", outcome="completed"}
        values: 0+15x60
      - series: tokometer_requests_total{instance="a", model="m", outcome="failed"}
        values: 0+1x60
      - series: tokometer_refusals_total{instance="a", model="m", reason="queue_full"}
        values: 0+1x60
      - series: tokometer_refusals_total{instance="a", model="m", reason="unavailable"}
        values: 0+1x60
      - series: tokometer_refusals_total{instance="a", model="m", reason="internal_error"}
        values: 0+1x60
      - series: tokometer_refusals_total{instance="a", model="(none)", reason="bodies_full"}
        values: 0+1x60
    alert_rule_test:
      - alertname: TokometerAvailabilityBurnFast
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: a refused or failed 25% of valid requests in an hour.
              runbook: docs/runbook.md#tokometeravailabilityburnfast

  - name: clients send only bad requests
    interval: 1m
    input_series:
      - series: tokometer_requests_total{instance="a", model="m", outcome="completed"}
        values: 0+1x60
      - series: tokometer_requests_total{instance="a", model="m", outcome="failed"}
        values: 0x60
      - series: tokometer_requests_total{instance="a", model="m", outcome="refused"}
        values: 0+100x60
      - series: tokometer_refusals_total{instance="a", model="m", reason="queue_full"}
        values: 0x60
      - series: tokometer_refusals_total{instance="a", model="m", reason="invalid_api_key"}
        values: 0+50x60
      - series: tokometer_refusals_total{instance="a", model="m", reason="reply_too_large"}
        values: 0+50x60
    alert_rule_test:
      - alertname: TokometerAvailabilityBurnFast
        eval_time: 1h
        exp_alerts: []

  - name: the refusals have stopped
    interval: 1m
    input_series:
      - series: tokometer_requests_total{instance="a", model="m", outcome="completed"}
        values: 0+8x60
      - series: tokometer_refusals_total{instance="a", model="m", reason="unavailable"}
        values: 0+5x50 250x9
    alert_rule_test:
      - alertname: TokometerAvailabilityBurnFast
        eval_time: 1h
        exp_alerts: []

  - name: a quiet server refuses a few while it restarts
    interval: 1m
    input_series:
      - series: tokometer_requests_total{instance="a", model="m", outcome="completed"}
        values: 0x60
      - series: tokometer_refusals_total{instance="a", model="m", reason="unavailable"}
        values: 0x56 3x3
    alert_rule_test:
      - alertname: TokometerAvailabilityBurnFast
        eval_time: 1h
        exp_alerts: []

  - name: a tenth are refused for hours
    interval: 1m
    input_series:
      - series: tokometer_requests_total{instance="a", model="m", outcome="completed"}
        values: 0+9x360
      - series: tokometer_refusals_total{instance="a", model="m", reason="queue_full"}
        values: 0+1x360
    alert_rule_test:
      - alertname: TokometerAvailabilityBurnSlow
        eval_time: 6h
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: a refused or failed 10% of valid requests in six hours.
              runbook: docs/runbook.md#tokometeravailabilityburnslow
      - alertname: TokometerAvailabilityBurnFast
        eval_time: 1h
        exp_alerts: []

  - name: a twentieth are refused for hours
    interval: 1m
    input_series:
      - series: tokometer_requests_total{instance="a", model="m", outcome="completed"}
        values: 0+19x360
      - series: tokometer_refusals_total{instance="a", model="m", reason="queue_full"}
        values: 0+1x360
    alert_rule_test:
      - alertname: TokometerAvailabilityBurnSlow
        eval_time: 6h
        exp_alerts: []
