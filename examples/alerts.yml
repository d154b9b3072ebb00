# Prometheus rules for a fleet whose API nodes are scraped as the job `hlokiln`. docs/fleet.md describes the metrics.
groups:
  - name: hlokiln
    rules:
      # Every API node reports the whole fleet's queue, so the nodes' figures must not be added up.
      - record: hlokiln_queue_depth
        expr: max(hlokiln_jobs_waiting{pool="compile"} + hlokiln_jobs_running{pool="compile"})

      - alert: HlokilnDown
        expr: absent(up{job="hlokiln"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No API node answers. Programs under HLOKILN_ENABLE are compiling for themselves.

      - alert: HlokilnStoreDown
        expr: hlokiln_cache_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach a Redis that takes writes."

      - alert: HlokilnNoWorkers
        expr: hlokiln_workers == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No worker has the compiler version of {{ $labels.instance }}, so its misses fail."

      - alert: HlokilnUntrustedData
        expr: sum(increase(hlokiln_untrusted_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Redis holds data that no trusted key has signed. Unless keys are being changed, find who wrote it.

      - alert: HlokilnQueueIsLong
        expr: max(hlokiln_jobs_waiting{pool="compile"}) > 10 * max(hlokiln_workers)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: More than ten jobs wait for each worker. Add workers.

      - alert: HlokilnShedsUploads
        expr: rate(hlokiln_shed_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing uploads. Add API nodes, or memory and --max-held-bytes."

      - alert: HlokilnRequestsFail
        expr: >
          sum(rate(hlokiln_failures_total[10m]))
          > 0.1 * sum(rate(hlokiln_hits_total[10m]) + rate(hlokiln_joins_total[10m]) + rate(hlokiln_misses_total[10m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Many requests fail. The dashboard's Jobs page has the causes, such as a Redis that is full.

      - alert: HlokilnOverBudget
        expr: max(hlokiln_cache_bytes) > 1.1 * min(hlokiln_cache_budget_bytes)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Eviction cannot bring the cache within its budget. Remove pins, or raise --cache-bytes.
