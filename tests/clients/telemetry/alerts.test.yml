# For `promtool test rules`. Each case has series that must fire, and others that come close and must not.
rule_files: [../../../config/monitoring/alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - { series: 'up{instance="a",job="rocewell"}', values: 1 0 1 0 0 }
      - { series: 'up{instance="a",job="other"}', values: 0x4 }
    alert_rule_test:
      - { alertname: RocewellIsUnreachable, eval_time: 1m }
      - { alertname: RocewellIsUnreachable, eval_time: 2m }
      - alertname: RocewellIsUnreachable
        eval_time: 4m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, job: rocewell }
            exp_annotations:
              summary: "a cannot be scraped. Check the service, its certificate and the token."

  - interval: 1m
    input_series:
      - { series: 'rocewell_healthy{instance="a"}', values: 1 0 1 0 0 }
    alert_rule_test:
      - { alertname: RocewellIsDown, eval_time: 1m }
      - { alertname: RocewellIsDown, eval_time: 2m }
      - alertname: RocewellIsDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations:
              summary: "a serves no I/O. `rocewell status` gives the cause and the cure."

  - interval: 1m
    input_series:
      - { series: 'rocewell_problems{instance="a"}', values: 0 2x9 }
      - { series: 'rocewell_healthy{instance="a"}', values: 1x10 }
      - { series: 'rocewell_problems{instance="down"}', values: 1x10 }
      - { series: 'rocewell_healthy{instance="down"}', values: 0x10 }
    alert_rule_test:
      - { alertname: RocewellHasProblems, eval_time: 0m }
      - { alertname: RocewellHasProblems, eval_time: 5m }
      - alertname: RocewellHasProblems
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: "a has problems. `rocewell status` gives each cause and its cure."

  - interval: 1m
    input_series:
      - { series: 'rocewell_core_hits_total{instance="a",cpu="1"}', values: 90 5 90 5 90 5 9+1x40 }
      - { series: 'rocewell_core_hits_total{instance="a",cpu="2"}', values: 90 5 90 5 90 5 9+1x40 }
    alert_rule_test:
      - { alertname: RocewellKeepsRestarting, eval_time: 4m }
      - { alertname: RocewellKeepsRestarting, eval_time: 40m }
      - alertname: RocewellKeepsRestarting
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: "The dataplane of a has restarted 3 times in half an hour. See its log."

  - interval: 1m
    input_series:
      - { series: 'rocewell_volume_online{instance="a",volume="db"}', values: 1 0x3 }
      - { series: 'rocewell_volume_online{instance="a",volume="logs"}', values: 1x4 }
    alert_rule_test:
      - { alertname: RocewellVolumeIsOffline, eval_time: 2m }
      - alertname: RocewellVolumeIsOffline
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, volume: db }
            exp_annotations:
              summary: "Volume db on a is offline, and its hosts are waiting."

  - interval: 1m
    input_series:
      - { series: 'rocewell_bucket_online{instance="a",bucket="models"}', values: 1 0x3 }
      - { series: 'rocewell_bucket_online{instance="a",bucket="logs"}', values: 1x4 }
    alert_rule_test:
      - { alertname: RocewellBucketIsOffline, eval_time: 2m }
      - alertname: RocewellBucketIsOffline
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, bucket: models }
            exp_annotations:
              summary: "Bucket models on a is offline."

  - interval: 1m
    input_series:
      - { series: 'rocewell_backend_errors_total{instance="a",volume="db"}', values: 0 0 1x20 }
      - { series: 'rocewell_backend_errors_total{instance="a",volume="logs"}', values: 7x22 }
    alert_rule_test:
      - { alertname: RocewellBackendIsFailing, eval_time: 1m }
      - { alertname: RocewellBackendIsFailing, eval_time: 15m }
      - alertname: RocewellBackendIsFailing
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, volume: db }
            exp_annotations:
              summary: "The store beneath volume db on a has failed requests, or is full."

  - interval: 1m
    input_series:
      - { series: 'rocewell_pool_used_bytes{instance="a",pool="fast"}', values: 9100x6 }
      - { series: 'rocewell_pool_capacity_bytes{instance="a",pool="fast"}', values: 10000x6 }
      - { series: 'rocewell_pool_used_bytes{instance="a",pool="slow"}', values: 8900x6 }
      - { series: 'rocewell_pool_capacity_bytes{instance="a",pool="slow"}', values: 10000x6 }
    alert_rule_test:
      - { alertname: RocewellPoolIsNearlyFull, eval_time: 4m }
      - alertname: RocewellPoolIsNearlyFull
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, pool: fast }
            exp_annotations:
              summary: "Pool fast on a is over 90% full."

  - interval: 1m
    input_series:
      - { series: 'rocewell_pool_used_bytes{instance="a",pool="fast"}', values: 6000+4x60 }
      - { series: 'rocewell_pool_capacity_bytes{instance="a",pool="fast"}', values: 10000x60 }
      - { series: 'rocewell_pool_used_bytes{instance="a",pool="slow"}', values: 6000+2x60 }
      - { series: 'rocewell_pool_capacity_bytes{instance="a",pool="slow"}', values: 10000x60 }
      - { series: 'rocewell_pool_used_bytes{instance="a",pool="new"}', values: 0+50x60 }
      - { series: 'rocewell_pool_capacity_bytes{instance="a",pool="new"}', values: 10000x60 }
    alert_rule_test:
      - { alertname: RocewellPoolIsFullWithinADay, eval_time: 20m }
      - alertname: RocewellPoolIsFullWithinADay
        eval_time: 60m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, pool: fast }
            exp_annotations:
              summary: "At the rate of the last six hours, pool fast on a is full within a day."

  - interval: 1m
    input_series:
      - { series: 'rocewell_pool_available_bytes{instance="a",pool="fast"}', values: 900x6 }
      - { series: 'rocewell_pool_capacity_bytes{instance="a",pool="fast"}', values: 10000x6 }
      - { series: 'rocewell_pool_available_bytes{instance="a",pool="slow"}', values: 1100x6 }
      - { series: 'rocewell_pool_capacity_bytes{instance="a",pool="slow"}', values: 10000x6 }
    alert_rule_test:
      - { alertname: RocewellPoolWillRefuseSnapshots, eval_time: 4m }
      - alertname: RocewellPoolWillRefuseSnapshots
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: info, instance: a, pool: fast }
            exp_annotations:
              summary: "Pool fast on a can admit under 10% more without overcommit."

  - interval: 1m
    input_series:
      - { series: 'rocewell_bucket_size_bytes{instance="a",bucket="models"}', values: 80x12 }
      - { series: 'rocewell_bucket_upload_bytes{instance="a",bucket="models"}', values: 0x5 11x6 }
      - { series: 'rocewell_bucket_quota_bytes{instance="a",bucket="models"}', values: 100x12 }
      - { series: 'rocewell_bucket_size_bytes{instance="a",bucket="unlimited"}', values: 999x12 }
      - { series: 'rocewell_bucket_upload_bytes{instance="a",bucket="unlimited"}', values: 0x12 }
    alert_rule_test:
      - { alertname: RocewellBucketIsNearItsQuota, eval_time: 5m }
      - { alertname: RocewellBucketIsNearItsQuota, eval_time: 10m }
      - alertname: RocewellBucketIsNearItsQuota
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, bucket: models }
            exp_annotations:
              summary: "Bucket models on a has used over 90% of its quota."

  - interval: 1m
    input_series:
      - { series: 'rocewell_volume_latency_seconds_bucket{instance="a",volume="db",operation="read",le="0.5"}', values: 0+980x15 }
      - { series: 'rocewell_volume_latency_seconds_bucket{instance="a",volume="db",operation="read",le="1"}', values: 0+1000x15 }
      - { series: 'rocewell_volume_latency_seconds_bucket{instance="a",volume="db",operation="read",le="+Inf"}', values: 0+1000x15 }
      - { series: 'rocewell_volume_limit_waits_total{instance="a",volume="db"}', values: 0+0x15 }
      - { series: 'rocewell_volume_latency_seconds_bucket{instance="a",volume="quick",operation="read",le="0.5"}', values: 0+995x15 }
      - { series: 'rocewell_volume_latency_seconds_bucket{instance="a",volume="quick",operation="read",le="1"}', values: 0+1000x15 }
      - { series: 'rocewell_volume_latency_seconds_bucket{instance="a",volume="quick",operation="read",le="+Inf"}', values: 0+1000x15 }
      - { series: 'rocewell_volume_limit_waits_total{instance="a",volume="quick"}', values: 0+0x15 }
      - { series: 'rocewell_volume_latency_seconds_bucket{instance="a",volume="limited",operation="read",le="0.5"}', values: 0+0x15 }
      - { series: 'rocewell_volume_latency_seconds_bucket{instance="a",volume="limited",operation="read",le="1"}', values: 0+1000x15 }
      - { series: 'rocewell_volume_latency_seconds_bucket{instance="a",volume="limited",operation="read",le="+Inf"}', values: 0+1000x15 }
      - { series: 'rocewell_volume_limit_waits_total{instance="a",volume="limited"}', values: 0+1000x15 }
    alert_rule_test:
      - { alertname: RocewellVolumeIsSlow, eval_time: 9m }
      - alertname: RocewellVolumeIsSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, volume: db }
            exp_annotations:
              summary: "Over 1% of the reads and writes of volume db on a take more than 500 ms."

  - interval: 1m
    input_series:
      - { series: 'rocewell_volume_limit_overruns_total{instance="a",volume="db"}', values: 0 0 3x10 }
    alert_rule_test:
      - { alertname: RocewellLimitIsOverrun, eval_time: 1m }
      - { alertname: RocewellLimitIsOverrun, eval_time: 10m }
      - alertname: RocewellLimitIsOverrun
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, volume: db }
            exp_annotations:
              summary: "A host queues more than the rate limit of volume db on a serves in time."

  - interval: 1m
    input_series:
      - { series: 'rocewell_core_busy_seconds_total{instance="a",cpu="1"}', values: 0+57x40 }
      - { series: 'rocewell_core_busy_seconds_total{instance="a",cpu="2"}', values: 0+51x40 }
    alert_rule_test:
      - { alertname: RocewellCoreIsSaturated, eval_time: 29m }
      - alertname: RocewellCoreIsSaturated
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: info, instance: a, cpu: 1 }
            exp_annotations:
              summary: "Core 1 of a is over 90% busy. More cores would serve more."

  - interval: 1m
    input_series:
      - { series: 'rocewell_transport_packets_retransmitted_total{instance="a",transport="soft"}', values: 0+6600x20 }
      - { series: 'rocewell_transport_packets_retransmitted_total{instance="a",transport="tcp"}', values: 0+5400x20 }
    alert_rule_test:
      - { alertname: RocewellIsRetransmitting, eval_time: 9m }
      - alertname: RocewellIsRetransmitting
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, transport: soft }
            exp_annotations:
              summary: "a sends over 100 packets a second again on soft. The network is losing them."

  - interval: 1m
    input_series:
      - { series: 'rocewell_healthy{instance="a"}', values: 1x30 }
      - { series: 'rocewell_s3_error_codes_total{instance="a",code="SlowDown"}', values: 4x10 5x19 }
      - { series: 'rocewell_s3_error_codes_total{instance="a",code="NoSuchKey"}', values: 0+100x30 }
    alert_rule_test:
      - { alertname: RocewellS3IsRefusing, eval_time: 1m }
      - { alertname: RocewellS3IsRefusing, eval_time: 9m }
      - { alertname: RocewellS3IsRefusing, eval_time: 20m }
      - alertname: RocewellS3IsRefusing
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, code: SlowDown }
            exp_annotations:
              summary: "a has answered S3 requests with SlowDown."

  - interval: 1m
    input_series:
      - { series: 'rocewell_healthy{instance="a"}', values: 1x30 }
      - { series: 'rocewell_s3_error_codes_total{instance="a",code="InternalError"}', values: _x10 1x20 }
    alert_rule_test:
      - { alertname: RocewellS3IsRefusing, eval_time: 9m }
      - { alertname: RocewellS3IsRefusing, eval_time: 20m }
      - alertname: RocewellS3IsRefusing
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, code: InternalError }
            exp_annotations:
              summary: "a has answered S3 requests with InternalError."

  - interval: 1m
    input_series:
      - { series: 'rocewell_telemetry_exports_total{instance="a",signal="metrics",outcome="failed"}', values: 0+1x15 }
      - { series: 'rocewell_telemetry_exports_total{instance="a",signal="metrics",outcome="sent"}', values: 9x15 }
      - { series: 'rocewell_telemetry_exports_total{instance="a",signal="traces",outcome="failed"}', values: 0+1x15 }
      - { series: 'rocewell_telemetry_exports_total{instance="a",signal="traces",outcome="sent"}', values: 0+1x15 }
    alert_rule_test:
      - { alertname: RocewellCannotSendTelemetry, eval_time: 9m }
      - alertname: RocewellCannotSendTelemetry
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: info, instance: a, signal: metrics, outcome: failed }
            exp_annotations:
              summary: "a cannot send metrics to its collector. Its log has the cause."
