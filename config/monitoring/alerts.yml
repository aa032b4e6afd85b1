# Prometheus's alerting rules for Rocewell. docs/reference/telemetry.md says what to do about each.
# They need only the read-only token, and all but the first also work on metrics that come by OTLP.
groups:
  - name: rocewell
    rules:
      - alert: RocewellIsUnreachable
        expr: up{job="rocewell"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped. Check the service, its certificate and the token."

      - alert: RocewellIsDown
        expr: rocewell_healthy == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} serves no I/O. `rocewell status` gives the cause and the cure."

      - alert: RocewellHasProblems
        expr: rocewell_problems > 0 and rocewell_healthy == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has problems. `rocewell status` gives each cause and its cure."

      # Only the dataplane's start sets a core's counters back.
      - alert: RocewellKeepsRestarting
        expr: max without (cpu) (resets(rocewell_core_hits_total[30m])) >= 3
        labels: { severity: warning }
        annotations:
          summary: "The dataplane of {{ $labels.instance }} has restarted {{ $value }} times in half an hour. See its log."

      - alert: RocewellVolumeIsOffline
        expr: rocewell_volume_online == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Volume {{ $labels.volume }} on {{ $labels.instance }} is offline, and its hosts are waiting."

      - alert: RocewellBucketIsOffline
        expr: rocewell_bucket_online == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Bucket {{ $labels.bucket }} on {{ $labels.instance }} is offline."

      - alert: RocewellBackendIsFailing
        expr: increase(rocewell_backend_errors_total[10m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "The store beneath volume {{ $labels.volume }} on {{ $labels.instance }} has failed requests, or is full."

      - alert: RocewellPoolIsNearlyFull
        expr: rocewell_pool_used_bytes > 0.9 * rocewell_pool_capacity_bytes
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Pool {{ $labels.pool }} on {{ $labels.instance }} is over 90% full."

      # The second half keeps a new pool's first writes from counting as a trend.
      - alert: RocewellPoolIsFullWithinADay
        expr: >
          predict_linear(rocewell_pool_used_bytes[6h], 86400) > rocewell_pool_capacity_bytes
          and rocewell_pool_used_bytes > 0.5 * rocewell_pool_capacity_bytes
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "At the rate of the last six hours, pool {{ $labels.pool }} on {{ $labels.instance }} is full within a day."

      - alert: RocewellPoolWillRefuseSnapshots
        expr: rocewell_pool_available_bytes < 0.1 * rocewell_pool_capacity_bytes
        for: 5m
        labels: { severity: info }
        annotations:
          summary: "Pool {{ $labels.pool }} on {{ $labels.instance }} can admit under 10% more without overcommit."

      - alert: RocewellBucketIsNearItsQuota
        expr: rocewell_bucket_size_bytes + rocewell_bucket_upload_bytes > 0.9 * rocewell_bucket_quota_bytes
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Bucket {{ $labels.bucket }} on {{ $labels.instance }} has used over 90% of its quota."

      # The wait for a rate limit is part of the latency, and is no fault.
      - alert: RocewellVolumeIsSlow
        expr: >
          histogram_quantile(0.99,
            sum without (operation) (rate(rocewell_volume_latency_seconds_bucket{operation=~"read|write"}[5m]))
          ) > 0.5
          unless rate(rocewell_volume_limit_waits_total[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Over 1% of the reads and writes of volume {{ $labels.volume }} on {{ $labels.instance }} take more than 500 ms."

      - alert: RocewellLimitIsOverrun
        expr: increase(rocewell_volume_limit_overruns_total[5m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "A host queues more than the rate limit of volume {{ $labels.volume }} on {{ $labels.instance }} serves in time."

      - alert: RocewellCoreIsSaturated
        expr: rate(rocewell_core_busy_seconds_total[5m]) > 0.9
        for: 30m
        labels: { severity: info }
        annotations:
          summary: "Core {{ $labels.cpu }} of {{ $labels.instance }} is over 90% busy. More cores would serve more."

      - alert: RocewellIsRetransmitting
        expr: rate(rocewell_transport_packets_retransmitted_total[5m]) > 100
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} sends over 100 packets a second again on {{ $labels.transport }}. The network is losing them."

      # A code's series begins with its first error, which `increase` alone would miss.
      - alert: RocewellS3IsRefusing
        expr: >
          increase(rocewell_s3_error_codes_total{code=~"SlowDown|InternalError|InsufficientStorage|QuotaExceeded"}[5m]) > 0
          or (
            rocewell_s3_error_codes_total{code=~"SlowDown|InternalError|InsufficientStorage|QuotaExceeded"}
            unless rocewell_s3_error_codes_total offset 5m
          ) and ignoring (code) rocewell_healthy offset 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has answered S3 requests with {{ $labels.code }}."

      - alert: RocewellCannotSendTelemetry
        expr: >
          increase(rocewell_telemetry_exports_total{outcome="failed"}[10m]) > 0
          unless ignoring (outcome) increase(rocewell_telemetry_exports_total{outcome="sent"}[10m]) > 0
        for: 10m
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.instance }} cannot send {{ $labels.signal }} to its collector. Its log has the cause."
