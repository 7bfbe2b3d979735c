rule_files: [../recording.yml, ../alerts.yml]
evaluation_interval: 1m
group_eval_order: [tokometer-speeds, tokometer-ratios, tokometer-health, tokometer-load, tokometer-latency]

tests:
  - name: more arrive than end
    interval: 1m
    input_series:
      - series: tokometer_requests_waiting{instance="a", model="m"}
        values: 0x10 2+2x15
    alert_rule_test:
      - alertname: TokometerQueueGrowing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: m}
            exp_annotations:
              summary: The queue of m on a keeps growing.
              runbook: docs/runbook.md#tokometerqueuegrowing

  - name: a batch job drains
    interval: 1m
    input_series:
      - series: tokometer_requests_waiting{instance="a", model="m"}
        values: 0x10 60-3x15
    alert_rule_test:
      - alertname: TokometerQueueGrowing
        eval_time: 21m
        exp_alerts: []

  - name: bursts grow, and each is worked off
    interval: 1m
    input_series:
      - series: tokometer_requests_waiting{instance="a", model="m"}
        values: 0x10 20 0 40 0 60 0 80 0 100 0 120 0 140 0 160
    alert_rule_test:
      - alertname: TokometerQueueGrowing
        eval_time: 25m
        exp_alerts: []

  - name: requests are turned away every minute
    interval: 1m
    input_series:
      - series: tokometer_http_requests_total{instance="a", route="/v1/chat/completions", status="429"}
        values: 0+3x15
    alert_rule_test:
      - alertname: TokometerQueueFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: a keeps turning requests away with 429.
              runbook: docs/runbook.md#tokometerqueuefull

  - name: one burst is turned away
    interval: 1m
    input_series:
      - series: tokometer_http_requests_total{instance="a", route="/v1/chat/completions", status="429"}
        values: 1 1 80x13
    alert_rule_test:
      - alertname: TokometerQueueFull
        eval_time: 12m
        exp_alerts: []

  - name: the cache stays full
    interval: 1m
    input_series:
      - series: tokometer_kv_cache_usage_ratio{instance="a", model="m"}
        values: 0.95x15
      - series: tokometer_preemptions_total{instance="a", model="m"}
        values: 0x15
    alert_rule_test:
      - alertname: TokometerKvPressure
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: m}
            exp_annotations:
              summary: The KV cache of m on a is too small for its traffic.
              runbook: docs/runbook.md#tokometerkvpressure

  - name: preemptions keep emptying the cache
    interval: 1m
    input_series:
      - series: tokometer_kv_cache_usage_ratio{instance="a", model="m"}
        values: 0.7x15
      - series: tokometer_preemptions_total{instance="a", model="m"}
        values: 0+4x15
    alert_rule_test:
      - alertname: TokometerKvPressure
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: m}
            exp_annotations:
              summary: The KV cache of m on a is too small for its traffic.
              runbook: docs/runbook.md#tokometerkvpressure

  - name: the cache fills for a moment
    interval: 1m
    input_series:
      - series: tokometer_kv_cache_usage_ratio{instance="a", model="m"}
        values: 0.3x10 1x4
      - series: tokometer_preemptions_total{instance="a", model="m"}
        values: 0x10 8x4
    alert_rule_test:
      - alertname: TokometerKvPressure
        eval_time: 15m
        exp_alerts: []

  - name: a neighbour takes the cores, and an idle engine does not mind
    interval: 1m
    input_series:
      - series: tokometer_engine_prefill_seconds_total{instance="a", model="m"}
        values: 0x20
      - series: tokometer_engine_decode_seconds_total{instance="a", model="m"}
        values: 0+60x20
      - series: tokometer_engine_cpu_seconds_total{instance="a", model="m"}
        values: 0+60x20
      - series: tokometer_engine_cpu_wait_seconds_total{instance="a", model="m"}
        values: 0+60x20
      - series: tokometer_engine_prefill_seconds_total{instance="a", model="idle"}
        values: 0x20
      - series: tokometer_engine_decode_seconds_total{instance="a", model="idle"}
        values: 0+1x20
      - series: tokometer_engine_cpu_seconds_total{instance="a", model="idle"}
        values: 0+1x20
      - series: tokometer_engine_cpu_wait_seconds_total{instance="a", model="idle"}
        values: 0+1x20
      - series: tokometer_cpu_steal_seconds_total{instance="a"}
        values: 0+0x20
    alert_rule_test:
      - alertname: TokometerCpuStarved
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: m}
            exp_annotations:
              summary: The engine of m on a loses over a quarter of its CPU time.
              runbook: docs/runbook.md#tokometercpustarved

  - name: a hypervisor takes the cores
    interval: 1m
    input_series:
      - series: tokometer_engine_prefill_seconds_total{instance="a", model="m"}
        values: 0x20
      - series: tokometer_engine_decode_seconds_total{instance="a", model="m"}
        values: 0+60x20
      - series: tokometer_engine_cpu_seconds_total{instance="a", model="m"}
        values: 0+70x20
      - series: tokometer_engine_cpu_wait_seconds_total{instance="a", model="m"}
        values: 0+2x20
      - series: tokometer_engine_prefill_seconds_total{instance="a", model="idle"}
        values: 0x20
      - series: tokometer_engine_decode_seconds_total{instance="a", model="idle"}
        values: 0+0x20
      - series: tokometer_engine_cpu_seconds_total{instance="a", model="idle"}
        values: 0+0x20
      - series: tokometer_engine_cpu_wait_seconds_total{instance="a", model="idle"}
        values: 0+0x20
      - series: tokometer_cpu_steal_seconds_total{instance="a"}
        values: 0+24x20
    alert_rule_test:
      - alertname: TokometerCpuStarved
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: m}
            exp_annotations:
              summary: The engine of m on a loses over a quarter of its CPU time.
              runbook: docs/runbook.md#tokometercpustarved

  - name: the front borrows a core now and then
    interval: 1m
    input_series:
      - series: tokometer_engine_prefill_seconds_total{instance="a", model="m"}
        values: 0x20
      - series: tokometer_engine_decode_seconds_total{instance="a", model="m"}
        values: 0+60x20
      - series: tokometer_engine_cpu_seconds_total{instance="a", model="m"}
        values: 0+105x20
      - series: tokometer_engine_cpu_wait_seconds_total{instance="a", model="m"}
        values: 0+15x20
      - series: tokometer_cpu_steal_seconds_total{instance="a"}
        values: 0+3x20
    alert_rule_test:
      - alertname: TokometerCpuStarved
        eval_time: 20m
        exp_alerts: []
