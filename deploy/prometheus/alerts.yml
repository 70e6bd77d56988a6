# Written by `baygo deploy`, which overwrites this file.
groups:
  - name: baygo
    interval: '5s'
    rules:
      - record: agent:baygo_leader:route
        expr: min by (job, agent) ( round(baygo_start_timestamp_seconds * 1e6) % 1e11 * 32768 or (baygo_neighbour_state{state="up"} == 1) * on (job, neighbour) group_left () label_replace(agent:baygo_leader:route + 1 and agent:baygo_leader:route % 32768 < on (job, agent) baygo_members, "neighbour", "$1", "agent", "(.*)") )
      - record: job:baygo_cut_off:agents
        expr: (sum by (job) (count_values by (job) ("leader", floor(agent:baygo_leader:route / 32768))) - max by (job) (count_values by (job) ("leader", floor(agent:baygo_leader:route / 32768)))) unless on (job) ((baygo_neighbour_state{state="up"} == 1) * on (job, agent) group_left () floor(agent:baygo_leader:route / 32768) != on (job, neighbour) group_left () label_replace(floor(agent:baygo_leader:route / 32768), "neighbour", "$1", "agent", "(.*)")) or (max by (job) (job:baygo_cut_off:agents) or 0 * count by (job) (agent:baygo_leader:route)) and on (job) agent:baygo_leader:route
      - alert: BaygoAgentDown
        expr: max by (job, agent) (up{service="baygo"}) == 0
        for: '1m'
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.agent }} is down.'
          description: The others go on with the evidence that they last had from it.
      - alert: BaygoPartition
        expr: job:baygo_cut_off:agents > 0
        for: '1m'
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
        expr: max by (job, agent, study) (baygo_pending + baygo_busy + baygo_missing_members) > 0 and on (job, agent, study) increase(baygo_rounds_total[2m]) == 0
        for: '10m'
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.agent }} has work left or lacks a member''s data, and completes no round.'
          description: '`baygo status` says what it lacks or waits for.'
      - alert: BaygoStreamStalled
        expr: max by (job, agent) (baygo_stream_stalled) == 1
        for: '1m'
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.agent }} cannot read its file further, so its new rows do not count.'
          description: '`baygo status` names the line, and how to mend it.'
      - alert: BaygoRowsLost
        expr: max by (job, agent) (baygo_problems - baygo_stream_stalled) > 0
        for: '1m'
        labels:
          severity: critical
        annotations:
          summary: Rows of {{ $labels.agent }} are lost, or cannot be used.
          description: '`baygo status` says which, and how to mend that.'
      - alert: BaygoSiteConflict
        expr: max by (job, agent) (baygo_model_quality{measure="site_conflict"}) == 1
        for: '1m'
        labels:
          severity: warning
        annotations:
          summary: The rows of {{ $labels.agent }} conflict with the rest of the network.
          description: '`baygo status` says how. Check its units, coding and instruments.'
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
