# Cases for `promtool test rules`: when each of monitoring/rules.yaml fires, and when it does not.
rule_files: [../../../monitoring/rules.yaml]
evaluation_interval: 1m
tests:
  - name: routers that agree page once, and only for what lasts
    interval: 1m
    input_series:
      - series: vshard_alert{name="MISSING_MASTER",severity="critical",source="cluster",instance="r1",router="x"}
        values: 0 1 0 1 1 1 0
      - series: vshard_alert{name="MISSING_MASTER",severity="critical",source="cluster",instance="r2",router="x"}
        values: 0 1 0 1 1 1 0
    alert_rule_test:
      - { alertname: VshardCritical, eval_time: 1m }
      - { alertname: VshardCritical, eval_time: 3m }
      - alertname: VshardCritical
        eval_time: 4m
        exp_alerts:
          - exp_labels: { name: MISSING_MASTER, severity: critical, source: cluster }
            exp_annotations:
              summary: 'vshard has the alert MISSING_MASTER: calls fail, or data is at risk.'
              description: '`vshard status` and the runbook say what to do next.'
      - { alertname: VshardCritical, eval_time: 6m }
      - { alertname: VshardWarning, eval_time: 5m }

  - name: a storage's warning waits five minutes, and names its instance
    interval: 1m
    input_series:
      - series: vshard_alert{name="OUT_OF_SYNC",severity="warning",source="storage",instance="s1"}
        values: 1x10
      - series: vshard_alert{name="OUT_OF_SYNC",severity="warning",source="storage",instance="s2"}
        values: 0x10
    alert_rule_test:
      - { alertname: VshardWarning, eval_time: 4m }
      - alertname: VshardWarning
        eval_time: 5m
        exp_alerts:
          - exp_labels: { name: OUT_OF_SYNC, severity: warning, source: storage, instance: s1 }
            exp_annotations:
              summary: vshard has the alert OUT_OF_SYNC.
              description: '`vshard status` and the runbook say what to do next.'

  - name: a tenth of the calls failing fires, and a hundredth or no calls do not
    interval: 1m
    input_series:
      - { series: 'vshard_router_calls_total{replicaset="a"}', values: 0+1000x20 }
      - { series: 'vshard_router_errors_total{replicaset="a"}', values: 0+100x20 }
      - { series: 'vshard_router_calls_total{replicaset="b"}', values: 0+1000x20 }
      - { series: 'vshard_router_errors_total{replicaset="b"}', values: 0+10x20 }
      - { series: 'vshard_router_calls_total{replicaset="c"}', values: 0x20 }
      - { series: 'vshard_router_errors_total{replicaset="c"}', values: 0x20 }
    alert_rule_test:
      - alertname: VshardCallsFail
        eval_time: 15m
        exp_alerts:
          - exp_labels: { replicaset: a, severity: critical }
            exp_annotations:
              summary: 10% of the calls to a fail.
              description: 'If `vshard status` has no alert, the called functions raise the errors.'

  - name: five changes of master fire, and a switch there and back does not
    interval: 1m
    input_series:
      - { series: 'vshard_router_master_changes_total{replicaset="a"}', values: 0x10 1+1x4 }
      - { series: 'vshard_router_master_changes_total{replicaset="b"}', values: 0x10 1 2x3 }
    promql_expr_test:
      - expr: count by (alertname, replicaset) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{ labels: '{alertname="VshardMasterKeepsChanging",replicaset="a"}', value: 1 }]

  - name: memory that grows towards its limit fires, and memory that is level or low does not
    interval: 1m
    input_series:
      - { series: 'vshard_storage_memory_used_bytes{instance="grows"}', values: 600+2x60 }
      - { series: 'vshard_storage_memory_limit_bytes{instance="grows"}', values: 1000x60 }
      - { series: 'vshard_storage_memory_used_bytes{instance="level"}', values: 800x60 }
      - { series: 'vshard_storage_memory_limit_bytes{instance="level"}', values: 1000x60 }
      - { series: 'vshard_storage_memory_used_bytes{instance="low"}', values: 0+5x60 }
      - { series: 'vshard_storage_memory_limit_bytes{instance="low"}', values: 1000x60 }
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="VshardMemoryRunsOut",instance="grows"}', value: 1 }]

  - name: a router with no status or an old one fires
    interval: 1m
    input_series:
      - { series: 'vshard_router_unknown_buckets{instance="well"}', values: 0x20 }
      - { series: 'vshard_cluster_status_age_seconds{instance="well"}', values: 60x20 }
      - { series: 'vshard_router_unknown_buckets{instance="old"}', values: 0x20 }
      - { series: 'vshard_cluster_status_age_seconds{instance="old"}', values: 900x20 }
      - { series: 'vshard_router_unknown_buckets{instance="none"}', values: 0x20 }
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - { labels: '{alertname="VshardStatusMissing",instance="old"}', value: 1 }
          - { labels: '{alertname="VshardStatusMissing",instance="none"}', value: 1 }
