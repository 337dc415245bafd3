# For `promtool test rules`: each alert fires for a server that is ill, and none for one that is well.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="farleaf",instance="well"}', values: 1x70}
      - {series: 'farleaf_pool_bytes{instance="well"}', values: 100x70}
      - {series: 'farleaf_pool_free_bytes{instance="well"}', values: 50x70}
      - {series: 'farleaf_pool_leaked_bytes{instance="well"}', values: 9x30 0x39}
      - {series: 'farleaf_pool_unusable_bytes{instance="well"}', values: 10x70}
      - {series: 'farleaf_pool_rebuilding{instance="well"}', values: 0x70}
      - {series: 'farleaf_sessions{instance="well"}', values: 5x70}
      - {series: 'farleaf_sessions_max{instance="well"}', values: 32x70}
      - {series: 'farleaf_leases_expired_total{instance="well"}', values: 7x70}
      - {series: 'farleaf_primary{instance="well"}', values: 1x70}
      - {series: 'farleaf_copies{instance="well"}', values: 2x70}
      - {series: 'farleaf_copies_wanted{instance="well"}', values: 2x70}
      - {series: 'farleaf_replication_problem{instance="well"}', values: 0x70}
      - {series: 'farleaf_copies_share_host{instance="well"}', values: 0x70}
      - {series: 'up{job="farleaf",instance="down"}', values: 0x70}
      - {series: 'farleaf_pool_rebuilding{instance="damaged"}', values: 1x70}
      - {series: 'farleaf_pool_bytes{instance="ill"}', values: 100x70}
      - {series: 'farleaf_pool_free_bytes{instance="ill"}', values: 5x70}
      - {series: 'farleaf_pool_leaked_bytes{instance="ill"}', values: 9x70}
      - {series: 'farleaf_pool_unusable_bytes{instance="ill"}', values: 30x70}
      - {series: 'farleaf_pool_rebuilding{instance="ill"}', values: 0x70}
      - {series: 'farleaf_sessions{instance="ill"}', values: 31x70}
      - {series: 'farleaf_sessions_max{instance="ill"}', values: 32x70}
      - {series: 'farleaf_leases_expired_total{instance="ill"}', values: 0+1x70}
      - {series: 'farleaf_primary{instance="ill"}', values: 1x70}
      - {series: 'farleaf_copies{instance="ill"}', values: 1x70}
      - {series: 'farleaf_copies_wanted{instance="ill"}', values: 2x70}
      - {series: 'farleaf_replication_problem{instance="ill"}', values: 1x70}
      - {series: 'farleaf_copies_share_host{instance="ill"}', values: 1x70}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 65m
        exp_samples:
          - {labels: '{instance="down"}', value: 1}
          - {labels: '{instance="damaged"}', value: 1}
          - {labels: '{instance="ill"}', value: 8}
