# Prometheus alert rules for vshard. docs/monitoring.md explains the series, and docs/runbook.md
# each alert.
#
# The first two rules cover every alert that vshard has. All routers see much the same, so their
# series are merged; a storage speaks of itself, so its series keep their instance.
groups:
  - name: vshard
    rules:
      - alert: VshardCritical
        expr: |
          max without (instance, alias, router)
            (vshard_alert{severity="critical", source=~"cluster|router"}) > 0
          or vshard_alert{severity="critical", source!~"cluster|router"} > 0
        for: 1m
        annotations:
          summary: 'vshard has the alert {{ $labels.name }}: calls fail, or data is at risk.'
          description: '`vshard status` and the runbook say what to do next.'

      - alert: VshardWarning
        expr: |
          max without (instance, alias, router)
            (vshard_alert{severity="warning", source=~"cluster|router"}) > 0
          or vshard_alert{severity="warning", source!~"cluster|router"} > 0
        for: 5m
        annotations:
          summary: 'vshard has the alert {{ $labels.name }}.'
          description: '`vshard status` and the runbook say what to do next.'

      - alert: VshardCallsFail
        expr: |
          sum without (instance, alias, router) (rate(vshard_router_errors_total[5m]))
          / sum without (instance, alias, router) (rate(vshard_router_calls_total[5m])) > 0.05
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: '{{ $value | humanizePercentage }} of the calls to {{ $labels.replicaset }} fail.'
          description: 'If `vshard status` has no alert, the called functions raise the errors.'

      - alert: VshardMasterKeepsChanging
        expr: |
          max without (instance, alias, router)
            (increase(vshard_router_master_changes_total[15m])) > 3.5
        labels:
          severity: warning
        annotations:
          summary: 'The master of {{ $labels.replicaset }} keeps changing.'
          description: 'Look for an overloaded instance, or a failover timeout that is too short.'

      - alert: VshardMemoryRunsOut
        expr: |
          predict_linear(vshard_storage_memory_used_bytes[1h], 6 * 3600)
            > vshard_storage_memory_limit_bytes
          and vshard_storage_memory_used_bytes > 0.5 * vshard_storage_memory_limit_bytes
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: 'At this rate memtx on {{ $labels.instance }} is full within six hours.'
          description: 'See "A replicaset is running out of memory" in the runbook.'

      - alert: VshardStatusMissing
        expr: vshard_router_unknown_buckets unless vshard_cluster_status_age_seconds < 600
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: 'The router on {{ $labels.instance }} gives no recent status of the cluster.'
          description: 'Alerts about the cluster cannot fire from it. Upgrade it, or read its log.'
