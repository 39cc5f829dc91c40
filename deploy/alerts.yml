# Prometheus alert rules for Raudal. Scrape each cluster as a separate job, whose name starts with "raudal".
groups:
  - name: raudal
    rules:
      - alert: RaudalNodeDown
        expr: up{job=~"raudal.*"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Prometheus cannot scrape {{ $labels.instance }}."
          description: "Look at the node's log, and at the scrape's error in Prometheus."
      - alert: RaudalShardStuck
        expr: raudal_shard_responsive == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.instance }} does not answer."
          description: "Look for a hung disk, or for another process on its core. Restart the node if it stays so."
      - alert: RaudalNoController
        expr: raudal_quorum_has_leader == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} knows of no controller, so no leader can be replaced."
          description: "Most of the nodes in --peers must be up and reach each other."
      - alert: RaudalPartitionsOffline
        expr: max by (job) (raudal_cluster_offline_partitions) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} partitions have no leader."
          description: "Bring back a node that holds them or, if their files are lost, run `raudal cluster accept-loss`. `raudal cluster status` lists them."
      - alert: RaudalBelowMinInSync
        expr: raudal_under_min_isr_partitions > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} partitions led by {{ $labels.instance }} refuse writes with acks=all."
          description: "Bring back their other replicas. `raudal cluster status` lists them."
      - alert: RaudalReplicaFailed
        expr: raudal_offline_replicas > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} logs on {{ $labels.instance }} have failed."
          description: "The node's log names the file and the error. Repair the disk, and restart the node."
      - alert: RaudalReplicaDamaged
        expr: raudal_damaged_replicas > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} logs on {{ $labels.instance }} have damaged records that no other replica has repaired."
          description: "`raudal doctor` names the partitions and the remedies."
      - alert: RaudalDamageFound
        expr: increase(raudal_damaged_ranges_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has read damaged records from its disk."
          description: "The node's log names the files. Check the disk, and replace the node if it happens again."
      - alert: RaudalDiskFull
        expr: max without (shard) (raudal_shard_out_of_disk) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refuses appends, since its disk is nearly full."
          description: "Shorten retention, delete topics or enlarge the disk."
      - alert: RaudalDiskOffline
        expr: raudal_data_dir_offline == 1
        labels: {severity: critical}
        annotations:
          summary: "The data directory {{ $labels.dir }} of {{ $labels.instance }} is offline."
          description: "The node's log gives the cause. Mount, repair or replace the disk, and restart the node."
      - alert: RaudalProducersRefused
        expr: rate(raudal_producer_refusals_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.instance }} has reached a limit on producer state, and refuses new producers."
          description: "Raise the bound that the node's log names, or lower producer.id.expiration.ms."
      - alert: RaudalDiskFilling
        expr: >-
          raudal_disk_free_bytes / raudal_disk_size_bytes < 0.1
          or (predict_linear(raudal_disk_free_bytes[1h], 6 * 3600) < 0 and raudal_disk_free_bytes / raudal_disk_size_bytes < 0.5)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The disk of {{ $labels.instance }} is nine tenths full, or will be full within six hours."
          description: "Shorten retention, move replicas to other nodes or enlarge the disk."
      - alert: RaudalUnderReplicated
        expr: raudal_under_replicated_partitions > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} partitions led by {{ $labels.instance }} have a replica out of sync."
          description: "`raudal cluster status` names the nodes that are behind."
      - alert: RaudalInSyncSetsFlapping
        expr: max without (shard) (changes(raudal_isr_shrinks_total[15m])) > 3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Replicas keep falling out of sync with {{ $labels.instance }}."
          description: "Look for a follower with a slow disk, or for a network that loses packets."
      - alert: RaudalShardSaturated
        expr: rate(raudal_shard_cpu_seconds_total[5m]) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.instance }} uses all of its core."
          description: "`raudal doctor` finds hot partitions and tiny batches."
      - alert: RaudalShardStalling
        expr: rate(raudal_shard_stalled_seconds_total[5m]) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.instance }} stalls for more than a twentieth of its time."
          description: "Look for a slow disk, or for another process on its core."
      - alert: RaudalProduceSlow
        expr: histogram_quantile(0.99, rate(raudal_request_duration_seconds_bucket{api="Produce"}[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One in a hundred produces on {{ $labels.instance }} takes more than half a second."
          description: "The node's log names the slow requests. Look at its syncs and at its followers."
      - alert: RaudalFsyncSlow
        expr: histogram_quantile(0.99, rate(raudal_fsync_duration_seconds_bucket[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One in a hundred syncs on {{ $labels.instance }} takes more than a second."
          description: "The disk is overloaded or failing."
      - alert: RaudalJournalSlow
        expr: histogram_quantile(0.99, rate(raudal_journal_sync_duration_seconds_bucket[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One in a hundred journal writes on {{ $labels.instance }} takes more than half a second."
          description: "Every acknowledgement waits for one. The disk is overloaded or failing."
      - alert: RaudalJournalPushesBack
        expr: rate(raudal_journal_push_back_seconds_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The journal on {{ $labels.instance }} holds producers back for more than a tenth of the time."
          description: "The segments cannot keep up. Raise --journal-bytes and --tail-memory-bytes, or use a faster disk."
      - alert: RaudalCompactionBehind
        expr: >-
          min_over_time(raudal_compaction_backlog_bytes[6h]) > 10e9
          and raudal_compaction_backlog_bytes > 0.75 * raudal_log_size_bytes
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Compaction on shard {{ $labels.shard }} of {{ $labels.instance }} does not keep up."
          description: "Look for errors in the node's log, or raise log.cleaner.dedupe.buffer.size and any log.cleaner.io.max.bytes.per.second."
      - alert: RaudalUploadsStalled
        expr: raudal_remote_upload_overdue_seconds > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.instance }} cannot upload a tiered partition."
          description: "Its disk fills until uploads resume. `raudal doctor` and the node's log give the cause."
      - alert: RaudalRemoteObjectDamaged
        expr: increase(raudal_remote_damaged_reads_total[15m]) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Consumers of {{ $labels.instance }} need an object that is damaged or missing."
          description: "The node's log names it. Put it back, and check for lifecycle rules on the bucket."
      - alert: RaudalCertificateExpiring
        expr: raudal_certificate_expiry_time_seconds - time() < 14 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.listener }} on {{ $labels.instance }} expires within 14 days."
          description: "Renew its file, which needs no restart. If that was done, the node's log says why it keeps the old one."
      - alert: RaudalClusterPortSwitching
        expr: raudal_cluster_port_switching == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The cluster port of {{ $labels.instance }} does not demand its new secret or certificate yet."
          description: "Finish the rolling restart. The node's log names the one that it waits for."
      - alert: RaudalConnectionsNearLimit
        expr: sum without (shard) (raudal_connections) > 0.9 * raudal_connections_limit
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has nine tenths of the connections that it allows."
          description: "Find the client that leaks them, or raise max.connections and the open-file limit."
      - alert: RaudalGroupBehind
        expr: max by (job, group, topic) (raudal_group_lag_seconds) > 900
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The group {{ $labels.group }} is more than 15 minutes behind in {{ $labels.topic }}."
          description: "`raudal doctor` says when retention will overtake it. Delete the group if it is abandoned."
      - alert: RaudalQueueStalled
        expr: >-
          sum by (job, group, topic) (raudal_queue_backlog_records) > 0
          unless sum by (job, group, topic) (rate(raudal_queue_accepted_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The share group {{ $labels.group }} has a backlog in {{ $labels.topic }}, and accepts no records."
          description: "`raudal group describe` shows whether it has workers, and whether they only retry."
      - alert: RaudalDeadLettersBlocked
        expr: raudal_queue_waiting_dead_letters > 0 unless rate(raudal_queue_dead_letters_total[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The share group {{ $labels.group }} cannot write the dead letters of {{ $labels.topic }}."
          description: "The node's log has the cause. The partition stops delivering when too many wait."
      - alert: RaudalLagUnwatched
        expr: raudal_metrics_omitted{kind=~"groups|lags|queues"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} leaves {{ $value }} {{ $labels.kind }} out of its metrics."
          description: "For groups and queues, raise raudal.metrics.max.groups. For lags, look for a leader that does not answer."
