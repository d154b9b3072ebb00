# For `promtool test rules`: a healthy fleet fires nothing, and a fleet with every fault fires every alert.
rule_files: [../../../examples/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="hlokiln", instance="a"}', values: 1x30}
      - {series: 'up{job="hlokiln", instance="b"}', values: 0x30}
      - {series: 'hlokiln_cache_up{instance="a"}', values: 1x19 0 1x10}
      - {series: 'hlokiln_workers{instance="a"}', values: 4x30}
      - {series: 'hlokiln_jobs_waiting{instance="a", pool="compile"}', values: 6x30}
      - {series: 'hlokiln_jobs_running{instance="a", pool="compile"}', values: 4x30}
      - {series: 'hlokiln_jobs_waiting{instance="c", pool="compile"}', values: 6x30}
      - {series: 'hlokiln_jobs_running{instance="c", pool="compile"}', values: 4x30}
      - {series: 'hlokiln_untrusted_total{instance="a"}', values: 3x30}
      - {series: 'hlokiln_shed_total{instance="a"}', values: 0x15 9x15}
      - {series: 'hlokiln_failures_total{instance="a"}', values: 0+1x30}
      - {series: 'hlokiln_hits_total{instance="a"}', values: 0+50x30}
      - {series: 'hlokiln_joins_total{instance="a"}', values: 0x30}
      - {series: 'hlokiln_misses_total{instance="a"}', values: 0+1x30}
      - {series: 'hlokiln_cache_bytes{instance="a"}', values: 100x30}
      - {series: 'hlokiln_cache_budget_bytes{instance="a"}', values: 100x30}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 20m, exp_samples: []}
      - {expr: hlokiln_queue_depth, eval_time: 20m, exp_samples: [{labels: hlokiln_queue_depth, value: 10}]}
  - interval: 1m
    input_series:
      - {series: 'up{job="hlokiln", instance="a"}', values: 0x30}
      - {series: 'hlokiln_cache_up{instance="a"}', values: 0x30}
      - {series: 'hlokiln_workers{instance="a"}', values: 0x30}
      - {series: 'hlokiln_jobs_waiting{instance="a", pool="compile"}', values: 6x30}
      - {series: 'hlokiln_untrusted_total{instance="a"}', values: 0+1x30}
      - {series: 'hlokiln_shed_total{instance="a"}', values: 0+1x30}
      - {series: 'hlokiln_failures_total{instance="a"}', values: 0+9x30}
      - {series: 'hlokiln_hits_total{instance="a"}', values: 0+50x30}
      - {series: 'hlokiln_joins_total{instance="a"}', values: 0x30}
      - {series: 'hlokiln_misses_total{instance="a"}', values: 0+1x30}
      - {series: 'hlokiln_cache_bytes{instance="a"}', values: 200x30}
      - {series: 'hlokiln_cache_budget_bytes{instance="a"}', values: 100x30}
    promql_expr_test:
      - {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 20m, exp_samples: [{labels: "{}", value: 8}]}
