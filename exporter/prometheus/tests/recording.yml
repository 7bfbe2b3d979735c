rule_files: [../recording.yml]
evaluation_interval: 1m

tests:
  - name: ten minutes of work, then none
    interval: 1m
    input_series:
      - series: tokometer_prompt_tokens_total{model="m"}
        values: 0+1200x10 12000x10
      - series: tokometer_cached_prompt_tokens_total{model="m"}
        values: 0+300x10 3000x10
      - series: tokometer_prefill_tokens_total{model="m"}
        values: 0+750x10 7500x10
      - series: tokometer_engine_cpu_seconds_total{model="m"}
        values: 0+24x10 240x10
      - series: tokometer_engine_cpu_wait_seconds_total{model="m"}
        values: 0+6x10 60x10
      - series: tokometer_prefill_seconds_total{model="m"}
        values: 0+3x10 30x10
      - series: tokometer_engine_prefill_seconds_total{model="m"}
        values: 0+1.5x10 15x10
      - series: tokometer_decode_tokens_total{model="m"}
        values: 0+600x10 6000x10
      - series: tokometer_decode_seconds_total{model="m"}
        values: 0+60x10 600x10
      - series: tokometer_engine_decode_seconds_total{model="m"}
        values: 0+13.5x10 135x10
      - series: tokometer_drafted_tokens_total{model="m"}
        values: 0+120x10 1200x10
      - series: tokometer_accepted_tokens_total{model="m"}
        values: 0+90x10 900x10
    promql_expr_test:
      - expr: round(model:tokometer_user_prefill_tokens_per_second:rate5m, 0.01)
        eval_time: 10m
        exp_samples: [{labels: '{model="m"}', value: 250}]
      - expr: round(model:tokometer_user_decode_tokens_per_second:rate5m, 0.01)
        eval_time: 10m
        exp_samples: [{labels: '{model="m"}', value: 10}]
      - expr: round(model:tokometer_machine_prefill_tokens_per_second:rate5m, 0.01)
        eval_time: 10m
        exp_samples: [{labels: '{model="m"}', value: 600}]
      - expr: round(model:tokometer_machine_decode_tokens_per_second:rate5m, 0.01)
        eval_time: 10m
        exp_samples: [{labels: '{model="m"}', value: 44.44}]
      - expr: round(model:tokometer_engine_busy:ratio_rate5m, 0.01)
        eval_time: 10m
        exp_samples: [{labels: '{model="m"}', value: 0.25}]
      - expr: round(model:tokometer_engine_cpu_wait:ratio_rate5m, 0.01)
        eval_time: 10m
        exp_samples: [{labels: '{model="m"}', value: 0.2}]
      - expr: round(model:tokometer_prefix_cache_hits:ratio_rate5m, 0.01)
        eval_time: 10m
        exp_samples: [{labels: '{model="m"}', value: 0.25}]
      - expr: round(model:tokometer_drafts_accepted:ratio_rate5m, 0.01)
        eval_time: 10m
        exp_samples: [{labels: '{model="m"}', value: 0.75}]
      - expr: '{__name__=~"model:.+", __name__!~".+engine_busy.+"}'
        eval_time: 20m
        exp_samples: []
