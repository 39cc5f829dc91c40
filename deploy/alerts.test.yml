# Tests alerts.yml:  promtool test rules deploy/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: A busy node with passing troubles fires nothing
    interval: 1m
    input_series:
      - {series: 'up{job="raudal",instance="a"}', values: 1x60}
      - {series: 'raudal_shard_responsive{job="raudal",instance="a",shard="0"}', values: 1x29 0 1x29}
      - {series: 'raudal_quorum_has_leader{job="raudal",instance="a"}', values: 1x29 0 1x29}
      - {series: 'raudal_cluster_offline_partitions{job="raudal",instance="a"}', values: 0x60}
      - {series: 'raudal_under_min_isr_partitions{job="raudal",instance="a"}', values: 0x60}
      - {series: 'raudal_offline_replicas{job="raudal",instance="a",shard="0"}', values: 0x60}
      - {series: 'raudal_damaged_replicas{job="raudal",instance="a",shard="0"}', values: 0x60}
      - {series: 'raudal_damaged_ranges_total{job="raudal",instance="a",shard="0"}', values: 1x60}
      - {series: 'raudal_shard_out_of_disk{job="raudal",instance="a",shard="0"}', values: 0x60}
      - {series: 'raudal_producer_refusals_total{job="raudal",instance="a",shard="0"}', values: 7x60}
      - {series: 'raudal_disk_size_bytes{job="raudal",instance="a"}', values: 1000x60}
      - {series: 'raudal_disk_free_bytes{job="raudal",instance="a"}', values: 400-0.1x60}
      - {series: 'raudal_under_replicated_partitions{job="raudal",instance="a"}', values: 0x26 9x3 0x29}
      - {series: 'raudal_isr_shrinks_total{job="raudal",instance="a",shard="0"}', values: 0x19 500x40}
      - {series: 'raudal_shard_cpu_seconds_total{job="raudal",instance="a",shard="0"}', values: 0+48x60}
      - {series: 'raudal_shard_stalled_seconds_total{job="raudal",instance="a",shard="0"}', values: 0+0.5x60}
      - {series: 'raudal_request_duration_seconds_bucket{job="raudal",instance="a",api="Produce",le="0.25"}', values: 0+1000x60}
      - {series: 'raudal_request_duration_seconds_bucket{job="raudal",instance="a",api="Produce",le="1.0"}', values: 0+1001x60}
      - {series: 'raudal_request_duration_seconds_bucket{job="raudal",instance="a",api="Produce",le="+Inf"}', values: 0+1001x60}
      - {series: 'raudal_fsync_duration_seconds_bucket{job="raudal",instance="a",le="0.5"}', values: 0+60x60}
      - {series: 'raudal_fsync_duration_seconds_bucket{job="raudal",instance="a",le="2.5"}', values: 0+60x60}
      - {series: 'raudal_fsync_duration_seconds_bucket{job="raudal",instance="a",le="+Inf"}', values: 0+60x60}
      - {series: 'raudal_journal_sync_duration_seconds_bucket{job="raudal",instance="a",shard="0",le="0.25"}', values: 0+60x60}
      - {series: 'raudal_journal_sync_duration_seconds_bucket{job="raudal",instance="a",shard="0",le="1.0"}', values: 0+60x60}
      - {series: 'raudal_journal_sync_duration_seconds_bucket{job="raudal",instance="a",shard="0",le="+Inf"}', values: 0+60x60}
      - {series: 'raudal_journal_push_back_seconds_total{job="raudal",instance="a",shard="0"}', values: 0+1x60}
      - {series: 'raudal_log_size_bytes{job="raudal",instance="a",shard="0"}', values: 100000000000x60}
      - {series: 'raudal_compaction_backlog_bytes{job="raudal",instance="a",shard="0"}', values: 45000000000x60}
      - {series: 'raudal_certificate_expiry_time_seconds{job="raudal",instance="a",listener="SSL"}', values: 2000000x60}
      - {series: 'raudal_cluster_port_switching{job="raudal",instance="a"}', values: 0x60}
      - {series: 'raudal_connections_limit{job="raudal",instance="a"}', values: 1000x60}
      - {series: 'raudal_connections{job="raudal",instance="a",shard="0"}', values: 400x60}
      - {series: 'raudal_connections{job="raudal",instance="a",shard="1"}', values: 400x60}
      - {series: 'raudal_remote_upload_overdue_seconds{job="raudal",instance="a",shard="0"}', values: 0x52 0+60x7}
      - {series: 'raudal_remote_damaged_reads_total{job="raudal",instance="a",shard="0"}', values: 2x60}
      - {series: 'raudal_group_lag_seconds{job="raudal",instance="a",group="g",topic="t"}', values: 0+5x60}
      - {series: 'raudal_queue_backlog_records{job="raudal",instance="a",group="q",topic="t",partition="0"}', values: 900x60}
      - {series: 'raudal_queue_accepted_total{job="raudal",instance="a",group="q",topic="t",partition="0"}', values: 0+50x60}
      - {series: 'raudal_queue_waiting_dead_letters{job="raudal",instance="a",group="q",topic="t",partition="0"}', values: 1x60}
      - {series: 'raudal_queue_dead_letters_total{job="raudal",instance="a",group="q",topic="t",partition="0"}', values: 0+1x60}
      - {series: 'raudal_metrics_omitted{job="raudal",instance="a",kind="groups"}', values: 0x60}
      - {series: 'raudal_metrics_omitted{job="raudal",instance="a",kind="partitions"}', values: 70x60}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 60m, exp_samples: []}

  - name: A node with every trouble fires every alert
    interval: 1m
    input_series:
      - {series: 'up{job="raudal",instance="a"}', values: 0x60}
      - {series: 'raudal_shard_responsive{job="raudal",instance="a",shard="0"}', values: 0x60}
      - {series: 'raudal_quorum_has_leader{job="raudal",instance="a"}', values: 0x60}
      - {series: 'raudal_cluster_offline_partitions{job="raudal",instance="a"}', values: 2x60}
      - {series: 'raudal_under_min_isr_partitions{job="raudal",instance="a"}', values: 2x60}
      - {series: 'raudal_offline_replicas{job="raudal",instance="a",shard="0"}', values: 1x60}
      - {series: 'raudal_damaged_replicas{job="raudal",instance="a",shard="0"}', values: 1x60}
      - {series: 'raudal_damaged_ranges_total{job="raudal",instance="a",shard="0"}', values: 0x30 1x30}
      - {series: 'raudal_shard_out_of_disk{job="raudal",instance="a",shard="0"}', values: 1x60}
      - {series: 'raudal_producer_refusals_total{job="raudal",instance="a",shard="0"}', values: 0+9x60}
      - {series: 'raudal_disk_size_bytes{job="raudal",instance="a"}', values: 1000x60}
      - {series: 'raudal_disk_free_bytes{job="raudal",instance="a"}', values: 400-3x60}
      - {series: 'raudal_data_dir_offline{job="raudal",instance="a",dir="/b"}', values: 1x60}
      - {series: 'raudal_under_replicated_partitions{job="raudal",instance="a"}', values: 9x60}
      - {series: 'raudal_isr_shrinks_total{job="raudal",instance="a",shard="0"}', values: 0+1x60}
      - {series: 'raudal_shard_cpu_seconds_total{job="raudal",instance="a",shard="0"}', values: 0+59x60}
      - {series: 'raudal_shard_stalled_seconds_total{job="raudal",instance="a",shard="0"}', values: 0+6x60}
      - {series: 'raudal_request_duration_seconds_bucket{job="raudal",instance="a",api="Produce",le="0.25"}', values: 0+900x60}
      - {series: 'raudal_request_duration_seconds_bucket{job="raudal",instance="a",api="Produce",le="1.0"}', values: 0+1000x60}
      - {series: 'raudal_request_duration_seconds_bucket{job="raudal",instance="a",api="Produce",le="+Inf"}', values: 0+1000x60}
      - {series: 'raudal_fsync_duration_seconds_bucket{job="raudal",instance="a",le="0.5"}', values: 0+30x60}
      - {series: 'raudal_fsync_duration_seconds_bucket{job="raudal",instance="a",le="2.5"}', values: 0+60x60}
      - {series: 'raudal_fsync_duration_seconds_bucket{job="raudal",instance="a",le="+Inf"}', values: 0+60x60}
      - {series: 'raudal_journal_sync_duration_seconds_bucket{job="raudal",instance="a",shard="0",le="0.25"}', values: 0+30x60}
      - {series: 'raudal_journal_sync_duration_seconds_bucket{job="raudal",instance="a",shard="0",le="1.0"}', values: 0+60x60}
      - {series: 'raudal_journal_sync_duration_seconds_bucket{job="raudal",instance="a",shard="0",le="+Inf"}', values: 0+60x60}
      - {series: 'raudal_journal_push_back_seconds_total{job="raudal",instance="a",shard="0"}', values: 0+30x60}
      - {series: 'raudal_log_size_bytes{job="raudal",instance="a",shard="0"}', values: 100000000000x60}
      - {series: 'raudal_compaction_backlog_bytes{job="raudal",instance="a",shard="0"}', values: 90000000000x60}
      - {series: 'raudal_certificate_expiry_time_seconds{job="raudal",instance="a",listener="SSL"}', values: 1000000x60}
      - {series: 'raudal_cluster_port_switching{job="raudal",instance="a"}', values: 1x60}
      - {series: 'raudal_connections_limit{job="raudal",instance="a"}', values: 1000x60}
      - {series: 'raudal_connections{job="raudal",instance="a",shard="0"}', values: 500x60}
      - {series: 'raudal_connections{job="raudal",instance="a",shard="1"}', values: 450x60}
      - {series: 'raudal_remote_upload_overdue_seconds{job="raudal",instance="a",shard="0"}', values: 0+60x60}
      - {series: 'raudal_remote_damaged_reads_total{job="raudal",instance="a",shard="0"}', values: 0+1x60}
      - {series: 'raudal_group_lag_seconds{job="raudal",instance="a",group="g",topic="t"}', values: 0+60x60}
      - {series: 'raudal_queue_backlog_records{job="raudal",instance="a",group="q",topic="t",partition="0"}', values: 900x60}
      - {series: 'raudal_queue_accepted_total{job="raudal",instance="a",group="q",topic="t",partition="0"}', values: 50x60}
      - {series: 'raudal_queue_waiting_dead_letters{job="raudal",instance="a",group="q",topic="t",partition="0"}', values: 1x60}
      - {series: 'raudal_queue_dead_letters_total{job="raudal",instance="a",group="q",topic="t",partition="0"}', values: 0x60}
      - {series: 'raudal_metrics_omitted{job="raudal",instance="a",kind="groups"}', values: 3x60}
      - {series: 'raudal_metrics_omitted{job="raudal",instance="a",kind="partitions"}', values: 70x60}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="RaudalNodeDown"}', value: 1}
          - {labels: '{alertname="RaudalShardStuck"}', value: 1}
          - {labels: '{alertname="RaudalNoController"}', value: 1}
          - {labels: '{alertname="RaudalPartitionsOffline"}', value: 1}
          - {labels: '{alertname="RaudalBelowMinInSync"}', value: 1}
          - {labels: '{alertname="RaudalReplicaFailed"}', value: 1}
          - {labels: '{alertname="RaudalReplicaDamaged"}', value: 1}
          - {labels: '{alertname="RaudalDamageFound"}', value: 1}
          - {labels: '{alertname="RaudalDiskFull"}', value: 1}
          - {labels: '{alertname="RaudalDiskOffline"}', value: 1}
          - {labels: '{alertname="RaudalProducersRefused"}', value: 1}
          - {labels: '{alertname="RaudalDiskFilling"}', value: 1}
          - {labels: '{alertname="RaudalUnderReplicated"}', value: 1}
          - {labels: '{alertname="RaudalInSyncSetsFlapping"}', value: 1}
          - {labels: '{alertname="RaudalShardSaturated"}', value: 1}
          - {labels: '{alertname="RaudalShardStalling"}', value: 1}
          - {labels: '{alertname="RaudalProduceSlow"}', value: 1}
          - {labels: '{alertname="RaudalFsyncSlow"}', value: 1}
          - {labels: '{alertname="RaudalJournalSlow"}', value: 1}
          - {labels: '{alertname="RaudalJournalPushesBack"}', value: 1}
          - {labels: '{alertname="RaudalCompactionBehind"}', value: 1}
          - {labels: '{alertname="RaudalUploadsStalled"}', value: 1}
          - {labels: '{alertname="RaudalRemoteObjectDamaged"}', value: 1}
          - {labels: '{alertname="RaudalCertificateExpiring"}', value: 1}
          - {labels: '{alertname="RaudalClusterPortSwitching"}', value: 1}
          - {labels: '{alertname="RaudalConnectionsNearLimit"}', value: 1}
          - {labels: '{alertname="RaudalGroupBehind"}', value: 1}
          - {labels: '{alertname="RaudalQueueStalled"}', value: 1}
          - {labels: '{alertname="RaudalDeadLettersBlocked"}', value: 1}
          - {labels: '{alertname="RaudalLagUnwatched"}', value: 1}
    alert_rule_test:
      - alertname: RaudalGroupBehind
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning, job: raudal, group: g, topic: t}
            exp_annotations:
              summary: The group g is more than 15 minutes behind in t.
              description: "`raudal doctor` says when retention will overtake it. Delete the group if it is abandoned."
