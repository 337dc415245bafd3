# Alert rules for Prometheus. They expect every memory server's --metrics address in a job
# called "farleaf". Name this file under `rule_files`.
groups:
  - name: farleaf
    rules:
      - alert: FarleafServerDown
        expr: up{job="farleaf"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Start it, or take it out of this job if it was drained."
      - alert: FarleafPoolNearlyFull
        expr: farleaf_pool_free_bytes / farleaf_pool_bytes < 0.1 and farleaf_pool_rebuilding == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has under a tenth of its pool left. Add a server and run farleaf rebalance."
      - alert: FarleafLeaksNotSwept
        expr: farleaf_pool_leaked_bytes / farleaf_pool_bytes > 0.05
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "No client has swept {{ $labels.instance }} for an hour. Run farleaf gc, which says what is in the way."
      - alert: FarleafPoolInPieces
        expr: farleaf_pool_unusable_bytes / farleaf_pool_bytes > 0.25
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "A quarter of the pool of {{ $labels.instance }} is in holes too short for a node. Run farleaf compact."
      - alert: FarleafPoolRebuilding
        expr: farleaf_pool_rebuilding == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} lends nothing until farleaf gc has rebuilt its tables."
      - alert: FarleafSessionsNearLimit
        expr: farleaf_sessions / farleaf_sessions_max > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} will soon turn clients away. See farleaf sessions."
      - alert: FarleafClientsStalling
        expr: increase(farleaf_leases_expired_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps fencing clients that fall silent. Look at their hosts and the network."
      - alert: FarleafShortOfCopies
        expr: farleaf_copies < farleaf_copies_wanted and farleaf_primary == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The node of {{ $labels.instance }} is short of copies. Start another server with its --id."
      - alert: FarleafCannotFailOver
        expr: farleaf_replication_problem == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "etcd or a join is failing for {{ $labels.instance }}. See its /health."
      - alert: FarleafCopiesShareHost
        expr: farleaf_copies_share_host == 1 and farleaf_primary == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Two copies of the node of {{ $labels.instance }} are on one host."
