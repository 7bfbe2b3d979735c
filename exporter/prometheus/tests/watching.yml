rule_files: [../recording.yml, ../alerts.yml]
evaluation_interval: 1m
group_eval_order: [tokometer-speeds, tokometer-ratios, tokometer-health, tokometer-load, tokometer-latency]

tests:
  - name: a watched engine stops, and comes back
    interval: 1m
    input_series:
      - series: tokometer_engine_up{instance="a"}
        values: 1 1 0 0 0 1
    alert_rule_test:
      - alertname: TokometerWatchedEngineDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: The engine that a watches has been down for 2 minutes.
              runbook: docs/runbook.md#tokometerwatchedenginedown
      - alertname: TokometerWatchedEngineDown
        eval_time: 5m
        exp_alerts: []

  - name: one watched engine restarts, and of another there is only a log
    interval: 1m
    input_series:
      - series: tokometer_engine_up{instance="a"}
        values: 1 1 1 0 0
      - series: tokometer_engine_info{instance="b", way="log"}
        values: 1x4
    alert_rule_test:
      - alertname: TokometerWatchedEngineDown
        eval_time: 4m
        exp_alerts: []

  - name: a watched engine's one user falls from 40 to 10 tok/s
    interval: 1m
    input_series:
      - series: tokometer_decode_tokens_total{instance="a", model="m"}
        values: 0+1200x120 144300+300x30
      - series: tokometer_decode_seconds_total{instance="a", model="m"}
        values: 0+30x151
      - series: tokometer_requests_active{instance="a", model="m"}
        values: 1x151
    alert_rule_test:
      - alertname: TokometerDecodeSlow
        eval_time: 2h30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: m}
            exp_annotations:
              summary: m on a decodes at under half of its usual speed.
              runbook: docs/runbook.md#tokometerdecodeslow

  - name: a watched engine's eight users get 10 tok/s each, where one got 40
    interval: 1m
    input_series:
      - series: tokometer_decode_tokens_total{instance="a", model="m"}
        values: 0+1200x120 146400+2400x30
      - series: tokometer_decode_seconds_total{instance="a", model="m"}
        values: 0+30x120 3840+240x30
      - series: tokometer_requests_active{instance="a", model="m"}
        values: 1x120 8x30
    alert_rule_test:
      - alertname: TokometerDecodeSlow
        eval_time: 2h30m
        exp_alerts: []

  - name: those eight come and go between the scrapes
    interval: 1m
    input_series:
      - series: tokometer_decode_tokens_total{instance="a", model="m"}
        values: 0+1200x120 144300+300x30
      - series: tokometer_decode_seconds_total{instance="a", model="m"}
        values: 0+30x151
      - series: tokometer_requests_active{instance="a", model="m"}
        values: 1x120 0x30
    alert_rule_test:
      - alertname: TokometerDecodeSlow
        eval_time: 2h30m
        exp_alerts: []

  - name: a watched engine has decoded too little to compare with
    interval: 1m
    input_series:
      - series: tokometer_decode_tokens_total{instance="a", model="m"}
        values: 0+40x120 5100+300x30
      - series: tokometer_decode_seconds_total{instance="a", model="m"}
        values: 0+1x120 150+30x30
      - series: tokometer_requests_active{instance="a", model="m"}
        values: 1x151
    alert_rule_test:
      - alertname: TokometerDecodeSlow
        eval_time: 2h30m
        exp_alerts: []

  - name: a log does not tell how many users there are
    interval: 1m
    input_series:
      - series: tokometer_decode_tokens_total{instance="a", model="m"}
        values: 0+1200x120 144300+300x30
      - series: tokometer_decode_seconds_total{instance="a", model="m"}
        values: 0+30x151
      - series: tokometer_engine_info{instance="a", engine="llama.cpp", way="log"}
        values: 1x151
    alert_rule_test:
      - alertname: TokometerDecodeSlow
        eval_time: 2h30m
        exp_alerts: []

  - name: FastFlowLM has one user at a time
    interval: 1m
    input_series:
      - series: tokometer_decode_tokens_total{instance="a", model="m"}
        values: 0+1200x120 144300+300x30
      - series: tokometer_decode_seconds_total{instance="a", model="m"}
        values: 0+30x151
      - series: tokometer_engine_info{instance="a", engine="fastflowlm", way="log"}
        values: 1x151
    alert_rule_test:
      - alertname: TokometerDecodeSlow
        eval_time: 2h30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: m}
            exp_annotations:
              summary: m on a decodes at under half of its usual speed.
              runbook: docs/runbook.md#tokometerdecodeslow

  - name: two caches read full, and one of the engines is idle
    interval: 1m
    input_series:
      - series: tokometer_kv_cache_usage_ratio{instance="busy", model="m"}
        values: 0.95x15
      - series: tokometer_requests_active{instance="busy", model="m"}
        values: 2x15
      - series: tokometer_kv_cache_usage_ratio{instance="idle", model="m"}
        values: 0.95x15
      - series: tokometer_requests_active{instance="idle", model="m"}
        values: 0x15
    alert_rule_test:
      - alertname: TokometerKvPressure
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: busy, model: m}
            exp_annotations:
              summary: The KV cache of m on busy is too small for its traffic.
              runbook: docs/runbook.md#tokometerkvpressure
