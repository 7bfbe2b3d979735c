groups:
  - name: tokometer-health
    rules:
      - alert: TokometerDown
        expr: up{job="tokometer"} == 0 or absent(up{job="tokometer"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: 'Prometheus cannot scrape {{ or $labels.instance "any Tokometer" }}.'
          runbook: docs/runbook.md#tokometerdown

      # The wait lets an engine restart and load its model.
      - alert: TokometerWatchedEngineDown
        expr: tokometer_engine_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The engine that {{ $labels.instance }} watches has been down for 2 minutes."
          runbook: docs/runbook.md#tokometerwatchedenginedown

      - alert: TokometerEngineNotReady
        expr: tokometer_engine_ready == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.instance }} has not been ready for 15 minutes."
          runbook: docs/runbook.md#tokometerenginenotready

      # The age also grows while idle, so it counts only while a loaded model has work. The wait begins with
      # that work, so an age left over from idle time or a load names nobody.
      # With the wait, this fires before the default --step-timeout of 120 s restarts the engine.
      - alert: TokometerEngineStuck
        expr: |
          tokometer_engine_last_step_age_seconds > 30
          and tokometer_requests_running + tokometer_requests_waiting > 0
          unless tokometer_model_loaded == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.instance }} has work and finishes no step."
          runbook: docs/runbook.md#tokometerenginestuck

      - alert: TokometerEngineRestarted
        expr: increase(tokometer_engine_restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The engine of {{ $labels.model }} on {{ $labels.instance }} crashed or hung."
          runbook: docs/runbook.md#tokometerenginerestarted

      - alert: TokometerRequestsFailing
        expr: model:tokometer_requests_failed:ratio_rate5m > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.model }} on {{ $labels.instance }} fail."
          runbook: docs/runbook.md#tokometerrequestsfailing

      - alert: TokometerLogLinesDropped
        expr: increase(tokometer_log_lines_dropped_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has dropped log lines that nothing was reading."
          runbook: docs/runbook.md#tokometerloglinesdropped

      # Another server's lock, or a disk that was full for a moment, passes by itself.
      - alert: TokometerHistoryUnwritable
        expr: tokometer_history_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not been able to write its history for 5 minutes."
          runbook: docs/runbook.md#tokometerhistoryunwritable

      - alert: TokometerGpuFallback
        expr: tokometer_gpu_fallback == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.instance }} fell back to {{ $labels.to }} as it loaded."
          runbook: docs/runbook.md#tokometergpufallback

  - name: tokometer-load
    rules:
      - alert: TokometerQueueGrowing
        expr: |
          avg_over_time(tokometer_requests_waiting[5m])
            > avg_over_time(tokometer_requests_waiting[5m] offset 5m) + 2
          and min_over_time(tokometer_requests_waiting[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The queue of {{ $labels.model }} on {{ $labels.instance }} keeps growing."
          runbook: docs/runbook.md#tokometerqueuegrowing

      # A queue at its limit has stopped growing.
      - alert: TokometerQueueFull
        expr: sum without (route, status) (rate(tokometer_http_requests_total{status="429"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps turning requests away with 429."
          runbook: docs/runbook.md#tokometerqueuefull

      # FreeToken renews its usage only when it sends a reply, so an idle one may show an old value.
      - alert: TokometerKvPressure
        expr: |
          avg_over_time(tokometer_kv_cache_usage_ratio[5m]) > 0.9
            unless max_over_time(tokometer_requests_active[5m]) == 0
          or increase(tokometer_preemptions_total[5m]) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The KV cache of {{ $labels.model }} on {{ $labels.instance }} is too small for its traffic."
          runbook: docs/runbook.md#tokometerkvpressure

      # The wait for a core covers other programs and a CPU quota. The kernel does not see a hypervisor's as one.
      - alert: TokometerCpuStarved
        expr: |
          model:tokometer_engine_busy:ratio_rate5m > 0.1 and model:tokometer_engine_cpu_wait:ratio_rate5m > 0.25
          or
          model:tokometer_engine_busy:ratio_rate5m > 0.1
            and ignoring (model) rate(tokometer_cpu_steal_seconds_total[5m]) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The engine of {{ $labels.model }} on {{ $labels.instance }} loses over a quarter of its CPU time."
          runbook: docs/runbook.md#tokometercpustarved

  # The budget is 1% of requests over 30 days. The long window shows that a burn matters, the short one
  # that it goes on, and the count keeps a few slow requests on a quiet server from paging anyone.
  - name: tokometer-latency
    rules:
      - alert: TokometerSloBurnFast
        expr: |
          model:tokometer_slo_missed:ratio_rate1h > 14.4 * 0.01
          and model:tokometer_slo_missed:ratio_rate5m > 14.4 * 0.01
          and ignoring (result) increase(tokometer_slo_requests_total{result="missed"}[1h]) >= 10
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.instance }} missed its objectives for {{ $value | humanizePercentage }} of requests in an hour."
          runbook: docs/runbook.md#tokometersloburnfast

      - alert: TokometerSloBurnSlow
        expr: |
          model:tokometer_slo_missed:ratio_rate6h > 6 * 0.01
          and model:tokometer_slo_missed:ratio_rate30m > 6 * 0.01
          and ignoring (result) increase(tokometer_slo_requests_total{result="missed"}[6h]) >= 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.instance }} missed its objectives for {{ $value | humanizePercentage }} of requests in six hours."
          runbook: docs/runbook.md#tokometersloburnslow

      # More users lower each one's speed and raise the machine's; fewer do the reverse.
      # So only a fall in both means that the server itself became slower.
      # Most watched engines tell no machine speed. Their fall counts while each request runs alone: the gauge
      # never passes 1, and has not missed the work between two scrapes. FastFlowLM never runs two at once.
      - alert: TokometerDecodeSlow
        expr: |
          model:tokometer_user_decode_tokens_per_second:rate5m
            < 0.5 * rate(tokometer_decode_tokens_total[1d] offset 1h)
                  / rate(tokometer_decode_seconds_total[1d] offset 1h)
          and (
            model:tokometer_machine_decode_tokens_per_second:rate5m
              < 0.5 * rate(tokometer_decode_tokens_total[1d] offset 1h)
                    / rate(tokometer_engine_decode_seconds_total[1d] offset 1h)
            and increase(tokometer_engine_decode_seconds_total[1d] offset 1h) > 300
            or
            increase(tokometer_decode_seconds_total[1d] offset 1h) > 300
            and max_over_time(tokometer_requests_active[5m]) <= 1
            and avg_over_time(tokometer_requests_active[5m]) > 0.5 * rate(tokometer_decode_seconds_total[5m])
            unless tokometer_engine_decode_seconds_total
            or
            increase(tokometer_decode_seconds_total[1d] offset 1h) > 300
            and on (job, instance) tokometer_engine_info{engine="fastflowlm"}
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.instance }} decodes at under half of its usual speed."
          runbook: docs/runbook.md#tokometerdecodeslow

  # A budget of its own, 1% of requests over 30 days, with the windows and the count of the latency alerts.
  - name: tokometer-availability
    rules:
      - alert: TokometerAvailabilityBurnFast
        expr: |
          instance:tokometer_unserved:ratio_rate1h > 14.4 * 0.01
          and instance:tokometer_unserved:ratio_rate5m > 14.4 * 0.01
          and sum without (model, reason, outcome) (
            increase(tokometer_refusals_total{reason=~"queue_full|bodies_full|unavailable|internal_error"}[1h])
            or increase(tokometer_requests_total{outcome="failed"}[1h])
          ) >= 10
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refused or failed {{ $value | humanizePercentage }} of valid requests in an hour."
          runbook: docs/runbook.md#tokometeravailabilityburnfast

      - alert: TokometerAvailabilityBurnSlow
        expr: |
          instance:tokometer_unserved:ratio_rate6h > 6 * 0.01
          and instance:tokometer_unserved:ratio_rate30m > 6 * 0.01
          and sum without (model, reason, outcome) (
            increase(tokometer_refusals_total{reason=~"queue_full|bodies_full|unavailable|internal_error"}[6h])
            or increase(tokometer_requests_total{outcome="failed"}[6h])
          ) >= 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused or failed {{ $value | humanizePercentage }} of valid requests in six hours."
          runbook: docs/runbook.md#tokometeravailabilityburnslow
