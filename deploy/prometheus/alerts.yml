# Written by `baygo deploy`, which overwrites this file.
groups:
  - name: baygo
    interval: '5s'
    rules:
      - record: agent:baygo_reached:timestamp_seconds
        expr: max by (job, agent) ( bottomk by (job) (1, baygo_start_timestamp_seconds) * 0 + time() or (baygo_neighbour_state{state="up"} == 1) * on (job, neighbour) group_left () label_replace(agent:baygo_reached:timestamp_seconds, "neighbour", "$1", "agent", "(.*)") or agent:baygo_reached:timestamp_seconds or on (job, agent) baygo_members * 0 + time() ) and on (job, agent) baygo_members
      - alert: BaygoAgentDown
        expr: max by (job, agent) (up{service="baygo"}) == 0
        for: '1m'
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.agent }} is down.'
          description: The others go on with the evidence that they last had from it.
      - alert: BaygoPartition
        expr: count by (job) (time() - agent:baygo_reached:timestamp_seconds > on (job, agent) (baygo_members * 5 + 10))
        for: '30s'
        labels:
          severity: critical
        annotations:
          summary: No working path joins {{ $value }} of the running agents to the others.
          description: Each part learns alone until a link returns. `baygo status` names the broken links.
      - alert: BaygoLinkDown
        expr: max by (job, agent, neighbour) (baygo_neighbour_state{state="down"}) == 1 and on (job, neighbour) label_replace(baygo_members, "neighbour", "$1", "agent", "(.*)")
        for: '2m'
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.agent }} has no link to {{ $labels.neighbour }}, though both run.'
          description: '`baygo status` gives the reason.'
      - alert: BaygoLearningStalled
        expr: max by (job, agent) (baygo_pending + baygo_busy + baygo_missing_members) > 0 and on (job, agent) increase(baygo_rounds_total[2m]) == 0
        for: '10m'
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.agent }} has work left or lacks a member''s data, and completes no round.'
          description: '`baygo status` says what it lacks or waits for.'
      - alert: BaygoPayloadsRejected
        expr: sum by (job, agent, neighbour) (increase(baygo_rejected_total[10m])) > 0
        for: '0s'
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.agent }} has rejected messages from {{ $labels.neighbour }}.'
          description: They changed nothing. The receiver's log and `baygo status` say what was wrong.
      - alert: BaygoCertificateExpiring
        expr: min by (job, agent) (baygo_certificate_expiry_timestamp_seconds) - time() < 30 * 86400
        for: '5m'
        labels:
          severity: warning
        annotations:
          summary: The certificate of {{ $labels.agent }} has under 30 days left.
          description: Renew it with `baygo member add` and deploy again. Under Compose, run down and up.
      - alert: BaygoCheckpointsFailing
        expr: sum by (job, agent) (increase(baygo_failed_saves_total[10m])) > 0
        for: '0s'
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.agent }} cannot write its checkpoints.'
          description: Its disk may be full or read-only.
