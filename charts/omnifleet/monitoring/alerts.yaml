# Usable as a Prometheus rule file. The chart narrows the selector on `service` to its own heads.
groups:
  - name: omnifleet
    rules:
      - alert: OmnifleetNoHead
        expr: absent(omnifleet_head_up{service=~".*"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No head can be scraped.

      - alert: OmnifleetHeadIsSilent
        expr: omnifleet_head_up{service=~".*"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Head {{ $labels.head }} does not answer the others on its port.

      # Waits for the default cold_start_timeout_s. A stage with no replicas and no requests does not alert.
      - alert: OmnifleetStageHasNoReplica
        expr: |
          max by (namespace, service, pipeline, stage) (omnifleet_replicas{service=~".*", status="up"}) == 0
          and sum by (namespace, service, pipeline, stage) (omnifleet_replicas_needed{service=~".*"}) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Requests need stage {{ with $labels.pipeline }}{{ . }}/{{ end }}{{ $labels.stage }}, which has no replica up.

      - alert: OmnifleetRequestsFail
        expr: |
          sum by (namespace, service) (
            rate(omnifleet_requests_total{service=~".*", outcome!~"ok|aborted|invalid_request|moderation_blocked"}[5m])
          ) / sum by (namespace, service) (rate(omnifleet_requests_total{service=~".*"}[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 2% of requests fail through no fault of their callers.

      - alert: OmnifleetRefusesRequests
        expr: |
          sum by (namespace, service, reason) (
            rate(omnifleet_refusals_total{service=~".*", reason!="draining"}[2m])
          ) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Heads keep refusing requests at {{ $labels.reason }}.

      # Every head counts each eviction, hence max.
      - alert: OmnifleetReplicasKeepDying
        expr: max by (namespace, service, pipeline, stage) (increase(omnifleet_evictions_total{service=~".*"}[15m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: Stage {{ with $labels.pipeline }}{{ . }}/{{ end }}{{ $labels.stage }} has lost three or more replicas in 15 minutes.

      - alert: OmnifleetQueueIsSlow
        expr: |
          histogram_quantile(0.95, sum by (namespace, service, pipeline, stage, le) (
            rate(omnifleet_stage_queue_seconds_bucket{service=~".*"}[5m])
          )) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty waits over 5 s for stage {{ with $labels.pipeline }}{{ . }}/{{ end }}{{ $labels.stage }}.

      # A player's buffer hides gaps of 50 ms in all.
      - alert: OmnifleetSpeechStalls
        expr: |
          sum by (namespace, service) (rate(omnifleet_playback_stall_seconds_bucket{service=~".*", le="0.05"}[5m]))
          / sum by (namespace, service) (rate(omnifleet_playback_stall_seconds_bucket{service=~".*", le="+Inf"}[5m]))
          < 0.99
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: More than one listener in a hundred hears its speech stall.

      # A canary is small, so its failures would not show in the whole head's.
      - alert: OmnifleetVersionFails
        expr: |
          sum by (namespace, service, pipeline, version) (
            rate(omnifleet_version_requests_total{service=~".*", outcome=~"stage_failed|timed_out|unavailable"}[5m])
          ) / sum by (namespace, service, pipeline, version) (rate(omnifleet_version_requests_total{service=~".*"}[5m]))
          > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Version {{ $labels.version }} of {{ $labels.pipeline }} fails over 10% of its requests.

      - alert: OmnifleetRolloutWasReverted
        expr: |
          max by (namespace, service, pipeline) (omnifleet_rollout_phase{service=~".*", phase="reverted"}) == 1
          unless max by (namespace, service, pipeline) (
            min_over_time(omnifleet_rollout_phase{service=~".*", phase="reverted"}[15m])
          ) == 1
        labels: {severity: warning}
        annotations:
          summary: The rollout of {{ $labels.pipeline }} has gone back. omni-head status says why.

      - alert: OmnifleetStoreIsAway
        expr: min by (namespace, service) (omnifleet_store_up{service=~".*"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A head cannot reach the store.

      - alert: OmnifleetTenantsFileIsBad
        expr: min by (namespace, service) (omnifleet_tenants_file_ok{service=~".*"}) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The tenants file has a mistake, so its last good content still holds.
