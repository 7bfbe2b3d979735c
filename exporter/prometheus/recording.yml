# Every series keeps job and instance, and a `model:` one its model.
# A divisor of 0 is filtered out, so idle time is a gap.
# Across servers, divide sums of the raw counters: a mean of these ratios weighs an idle server like a busy one.
groups:
  - name: tokometer-speeds
    rules:
      - record: model:tokometer_user_prefill_tokens_per_second:rate5m
        expr: rate(tokometer_prefill_tokens_total[5m]) / (rate(tokometer_prefill_seconds_total[5m]) > 0)
      - record: model:tokometer_user_decode_tokens_per_second:rate5m
        expr: rate(tokometer_decode_tokens_total[5m]) / (rate(tokometer_decode_seconds_total[5m]) > 0)
      - record: model:tokometer_machine_prefill_tokens_per_second:rate5m
        expr: |
          (rate(tokometer_prompt_tokens_total[5m]) - rate(tokometer_cached_prompt_tokens_total[5m]))
          / (rate(tokometer_engine_prefill_seconds_total[5m]) > 0)
      - record: model:tokometer_machine_decode_tokens_per_second:rate5m
        expr: rate(tokometer_decode_tokens_total[5m]) / (rate(tokometer_engine_decode_seconds_total[5m]) > 0)

  - name: tokometer-ratios
    rules:
      - record: model:tokometer_engine_busy:ratio_rate5m
        expr: rate(tokometer_engine_prefill_seconds_total[5m]) + rate(tokometer_engine_decode_seconds_total[5m])
      - record: model:tokometer_engine_cpu_wait:ratio_rate5m
        expr: |
          rate(tokometer_engine_cpu_wait_seconds_total[5m])
          / (rate(tokometer_engine_cpu_wait_seconds_total[5m]) + rate(tokometer_engine_cpu_seconds_total[5m]) > 0)
      - record: model:tokometer_prefix_cache_hits:ratio_rate5m
        expr: rate(tokometer_cached_prompt_tokens_total[5m]) / (rate(tokometer_prompt_tokens_total[5m]) > 0)
      - record: model:tokometer_drafts_accepted:ratio_rate5m
        expr: rate(tokometer_accepted_tokens_total[5m]) / (rate(tokometer_drafted_tokens_total[5m]) > 0)
      - record: model:tokometer_requests_failed:ratio_rate5m
        expr: |
          sum without (outcome) (rate(tokometer_requests_total{outcome="failed"}[5m]))
          / (sum without (outcome) (rate(tokometer_requests_total{outcome!="refused"}[5m])) > 0)
      - record: model:tokometer_slo_missed:ratio_rate5m
        expr: |
          sum without (result) (rate(tokometer_slo_requests_total{result="missed"}[5m]))
          / (sum without (result) (rate(tokometer_slo_requests_total[5m])) > 0)
      - record: model:tokometer_slo_missed:ratio_rate30m
        expr: |
          sum without (result) (rate(tokometer_slo_requests_total{result="missed"}[30m]))
          / (sum without (result) (rate(tokometer_slo_requests_total[30m])) > 0)
      - record: model:tokometer_slo_missed:ratio_rate1h
        expr: |
          sum without (result) (rate(tokometer_slo_requests_total{result="missed"}[1h]))
          / (sum without (result) (rate(tokometer_slo_requests_total[1h])) > 0)
      - record: model:tokometer_slo_missed:ratio_rate6h
        expr: |
          sum without (result) (rate(tokometer_slo_requests_total{result="missed"}[6h]))
          / (sum without (result) (rate(tokometer_slo_requests_total[6h])) > 0)

  # Requests that the server refused or failed, over those and all others that it queued. A client's mistake is
  # on neither side. The share is the whole server's, since a refusal can come before its model is known.
  - name: tokometer-unserved
    rules:
      - record: instance:tokometer_unserved:ratio_rate5m
        expr: |
          sum without (model, reason, outcome) (
            rate(tokometer_refusals_total{reason=~"queue_full|bodies_full|unavailable|internal_error"}[5m])
            or rate(tokometer_requests_total{outcome="failed"}[5m])
          )
          / (sum without (model, reason, outcome) (
            rate(tokometer_refusals_total{reason=~"queue_full|bodies_full|unavailable|internal_error"}[5m])
            or rate(tokometer_requests_total{outcome!="refused"}[5m])
          ) > 0)
      - record: instance:tokometer_unserved:ratio_rate30m
        expr: |
          sum without (model, reason, outcome) (
            rate(tokometer_refusals_total{reason=~"queue_full|bodies_full|unavailable|internal_error"}[30m])
            or rate(tokometer_requests_total{outcome="failed"}[30m])
          )
          / (sum without (model, reason, outcome) (
            rate(tokometer_refusals_total{reason=~"queue_full|bodies_full|unavailable|internal_error"}[30m])
            or rate(tokometer_requests_total{outcome!="refused"}[30m])
          ) > 0)
      - record: instance:tokometer_unserved:ratio_rate1h
        expr: |
          sum without (model, reason, outcome) (
            rate(tokometer_refusals_total{reason=~"queue_full|bodies_full|unavailable|internal_error"}[1h])
            or rate(tokometer_requests_total{outcome="failed"}[1h])
          )
          / (sum without (model, reason, outcome) (
            rate(tokometer_refusals_total{reason=~"queue_full|bodies_full|unavailable|internal_error"}[1h])
            or rate(tokometer_requests_total{outcome!="refused"}[1h])
          ) > 0)
      - record: instance:tokometer_unserved:ratio_rate6h
        expr: |
          sum without (model, reason, outcome) (
            rate(tokometer_refusals_total{reason=~"queue_full|bodies_full|unavailable|internal_error"}[6h])
            or rate(tokometer_requests_total{outcome="failed"}[6h])
          )
          / (sum without (model, reason, outcome) (
            rate(tokometer_refusals_total{reason=~"queue_full|bodies_full|unavailable|internal_error"}[6h])
            or rate(tokometer_requests_total{outcome!="refused"}[6h])
          ) > 0)
