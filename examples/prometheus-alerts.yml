# Alert rules for the metrics of `pitcher serve`. They expect a scrape job named "pitcher".
groups:
  - name: pitcher
    rules:
      - alert: PitcherIsDown
        expr: absent(up{job="pitcher"} == 1) or max(pitcher_repository_up) == 0
        for: 1m
        labels: { severity: page }
        annotations: { summary: "No node is up, or none reaches the repository" }

      - alert: PitcherRelayIsStuck
        expr: max by (job_name) (pitcher_healthy) == 0
        for: 1m
        labels: { severity: page }
        annotations: { summary: "{{ $labels.job_name }} is not getting on. See `pitcher status`" }

      - alert: PitcherMessagesFail
        expr: |
          sum by (job_name) (rate(pitcher_messages_total{status!~"sent|cancelled"}[5m]))
            / sum by (job_name) (rate(pitcher_messages_total{status!="cancelled"}[5m])) > 0.2
        for: 5m
        labels: { severity: page }
        annotations: { summary: "Over a fifth of the messages of {{ $labels.job_name }} are not sent" }

      - alert: PitcherMessagesAreLate
        expr: max by (job_name) (pitcher_oldest_wait_seconds) > 600
        for: 5m
        labels: { severity: ticket }
        annotations: { summary: "A message of {{ $labels.job_name }} has waited for ten minutes" }

      - alert: PitcherGatewayIsSlow
        expr: |
          histogram_quantile(0.99,
            sum by (gateway, le) (rate(pitcher_gateway_request_duration_seconds_bucket[5m]))) > 2
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "One request in a hundred to {{ $labels.gateway }} takes over 2 s" }

      - alert: PitcherIsLeftPausedOrFailed
        expr: max by (job_name) (pitcher_paused) == 1 or max by (job_name) (pitcher_failed) == 1
        for: 30m
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.job_name }} is paused, or has a failed instance" }
