rule_files: [../recording.yml, ../alerts.yml]
evaluation_interval: 15s
group_eval_order: [tokometer-speeds, tokometer-ratios, tokometer-health, tokometer-load, tokometer-latency]

tests:
  - name: a scrape keeps failing
    interval: 1m
    input_series:
      - series: up{job="tokometer", instance="a"}
        values: 1 1 0 0 0
    alert_rule_test:
      - alertname: TokometerDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: tokometer, instance: a}
            exp_annotations:
              summary: Prometheus cannot scrape a.
              runbook: docs/runbook.md#tokometerdown

  - name: no target is left
    interval: 1m
    input_series: []
    alert_rule_test:
      - alertname: TokometerDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: tokometer}
            exp_annotations:
              summary: Prometheus cannot scrape any Tokometer.
              runbook: docs/runbook.md#tokometerdown

  - name: one scrape fails
    interval: 1m
    input_series:
      - series: up{job="tokometer", instance="a"}
        values: 1 1 1 0 1
    alert_rule_test:
      - alertname: TokometerDown
        eval_time: 3m
        exp_alerts: []

  - name: the model never loads
    interval: 1m
    input_series:
      - series: tokometer_engine_ready{instance="a", model="m"}
        values: 0x20
    alert_rule_test:
      - alertname: TokometerEngineNotReady
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, model: m}
            exp_annotations:
              summary: m on a has not been ready for 15 minutes.
              runbook: docs/runbook.md#tokometerenginenotready

  - name: the model is still downloading
    interval: 1m
    input_series:
      - series: tokometer_engine_ready{instance="a", model="m"}
        values: 0x10
    alert_rule_test:
      - alertname: TokometerEngineNotReady
        eval_time: 10m
        exp_alerts: []

  - name: steps stop while a request runs
    interval: 15s
    input_series:
      - series: tokometer_engine_last_step_age_seconds{instance="a", model="m"}
        values: 0+15x8
      - series: tokometer_requests_running{instance="a", model="m"}
        values: 1x8
      - series: tokometer_requests_waiting{instance="a", model="m"}
        values: 0x8
    alert_rule_test:
      - alertname: TokometerEngineStuck
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, model: m}
            exp_annotations:
              summary: m on a has work and finishes no step.
              runbook: docs/runbook.md#tokometerenginestuck

  - name: a request arrives after a long idle time
    interval: 1m
    input_series:
      - series: tokometer_engine_last_step_age_seconds{instance="a", model="m"}
        values: 3600+60x10
      - series: tokometer_requests_running{instance="a", model="m"}
        values: 0x9 1
      - series: tokometer_requests_waiting{instance="a", model="m"}
        values: 0x10
    alert_rule_test:
      - alertname: TokometerEngineStuck
        eval_time: 10m
        exp_alerts: []

  - name: requests wait for their model to load
    interval: 1m
    input_series:
      - series: tokometer_engine_last_step_age_seconds{instance="a", model="m"}
        values: 3600+60x10
      - series: tokometer_requests_running{instance="a", model="m"}
        values: 0x10
      - series: tokometer_requests_waiting{instance="a", model="m"}
        values: 2x10
      - series: tokometer_model_loaded{instance="a", model="m"}
        values: 0x10
    alert_rule_test:
      - alertname: TokometerEngineStuck
        eval_time: 10m
        exp_alerts: []

  - name: one engine hangs in its turn, and the other loses two seconds
    interval: 15s
    input_series:
      - series: tokometer_engine_last_step_age_seconds{instance="a", model="hung"}
        values: 0+15x8
      - series: tokometer_requests_running{instance="a", model="hung"}
        values: 1x8
      - series: tokometer_requests_waiting{instance="a", model="hung"}
        values: 0x8
      - series: tokometer_model_loaded{instance="a", model="hung"}
        values: 1x8
      - series: tokometer_engine_last_step_age_seconds{instance="a", model="healthy"}
        values: 0 2 0x6
      - series: tokometer_requests_running{instance="a", model="healthy"}
        values: 1x8
      - series: tokometer_requests_waiting{instance="a", model="healthy"}
        values: 3x8
      - series: tokometer_model_loaded{instance="a", model="healthy"}
        values: 1x8
    alert_rule_test:
      - alertname: TokometerEngineStuck
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, model: hung}
            exp_annotations:
              summary: hung on a has work and finishes no step.
              runbook: docs/runbook.md#tokometerenginestuck

  - name: a slow first step follows idle time, and another follows a long load
    interval: 15s
    input_series:
      - series: tokometer_engine_last_step_age_seconds{instance="a", model="idle"}
        values: 3600+15x11 0x4
      - series: tokometer_requests_running{instance="a", model="idle"}
        values: 0x8 1x7
      - series: tokometer_requests_waiting{instance="a", model="idle"}
        values: 0x16
      - series: tokometer_model_loaded{instance="a", model="idle"}
        values: 1x16
      - series: tokometer_engine_last_step_age_seconds{instance="a", model="loading"}
        values: 3600+15x11 0x4
      - series: tokometer_requests_running{instance="a", model="loading"}
        values: 0x8 1x7
      - series: tokometer_requests_waiting{instance="a", model="loading"}
        values: 2x8 0x7
      - series: tokometer_model_loaded{instance="a", model="loading"}
        values: 0x8 1x7
    alert_rule_test:
      - alertname: TokometerEngineStuck
        eval_time: 2m
        exp_alerts: []
      - alertname: TokometerEngineStuck
        eval_time: 2m15s
        exp_alerts: []
      - alertname: TokometerEngineStuck
        eval_time: 2m45s
        exp_alerts: []
      - alertname: TokometerEngineStuck
        eval_time: 3m15s
        exp_alerts: []

  - name: the engine crashed
    interval: 1m
    input_series:
      - series: tokometer_engine_restarts_total{instance="a", model="m"}
        values: 0x4 1x30
    alert_rule_test:
      - alertname: TokometerEngineRestarted
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: m}
            exp_annotations:
              summary: The engine of m on a crashed or hung.
              runbook: docs/runbook.md#tokometerenginerestarted

  - name: the crash was long ago
    interval: 1m
    input_series:
      - series: tokometer_engine_restarts_total{instance="a", model="m"}
        values: 0x4 1x30
    alert_rule_test:
      - alertname: TokometerEngineRestarted
        eval_time: 30m
        exp_alerts: []

  - name: one request in ten fails
    interval: 1m
    input_series:
      - series: tokometer_requests_total{instance="a", model="m", outcome="completed"}
        values: 0+9x15
      - series: tokometer_requests_total{instance="a", model="m", outcome="failed"}
        values: 0+1x15
      - series: tokometer_requests_total{instance="a", model="m", outcome="refused"}
        values: 0+500x15
    alert_rule_test:
      - alertname: TokometerRequestsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, model: m}
            exp_annotations:
              summary: 10% of requests to m on a fail.
              runbook: docs/runbook.md#tokometerrequestsfailing

  - name: clients leave and send bad requests
    interval: 1m
    input_series:
      - series: tokometer_requests_total{instance="a", model="m", outcome="completed"}
        values: 0+50x15
      - series: tokometer_requests_total{instance="a", model="m", outcome="aborted"}
        values: 0+49x15
      - series: tokometer_requests_total{instance="a", model="m", outcome="failed"}
        values: 0+1x15
      - series: tokometer_requests_total{instance="a", model="m", outcome="refused"}
        values: 0+500x15
    alert_rule_test:
      - alertname: TokometerRequestsFailing
        eval_time: 15m
        exp_alerts: []

  - name: the log stalls once
    interval: 1m
    input_series:
      - series: tokometer_log_lines_dropped_total{instance="a"}
        values: 0x4 700x30
    alert_rule_test:
      - alertname: TokometerLogLinesDropped
        eval_time: 4m
        exp_alerts: []
      - alertname: TokometerLogLinesDropped
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: a has dropped log lines that nothing was reading.
              runbook: docs/runbook.md#tokometerloglinesdropped
      - alertname: TokometerLogLinesDropped
        eval_time: 30m
        exp_alerts: []

  - name: the history's disk stays full
    interval: 1m
    input_series:
      - series: tokometer_history_up{instance="a"}
        values: 1 1 0x8
    alert_rule_test:
      - alertname: TokometerHistoryUnwritable
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: a has not been able to write its history for 5 minutes.
              runbook: docs/runbook.md#tokometerhistoryunwritable

  - name: the history is locked now and then, or is off
    interval: 1m
    input_series:
      - series: tokometer_history_up{instance="a"}
        values: 1 0 0 0 1 0 0 0 0
      - series: up{job="tokometer", instance="b"}
        values: 1x8
    alert_rule_test:
      - alertname: TokometerHistoryUnwritable
        eval_time: 8m
        exp_alerts: []

  - name: a model fails on the GPU, and its next load succeeds there
    interval: 1m
    input_series:
      - series: tokometer_gpu_fallback{instance="a", model="m", to="cpu"}
        values: 0 1 1 0
      - series: tokometer_gpu_fallback{instance="a", model="m", to="no_graphs"}
        values: 0x3
    alert_rule_test:
      - alertname: TokometerGpuFallback
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: m, to: cpu}
            exp_annotations:
              summary: m on a fell back to cpu as it loaded.
              runbook: docs/runbook.md#tokometergpufallback
      - alertname: TokometerGpuFallback
        eval_time: 3m
        exp_alerts: []
