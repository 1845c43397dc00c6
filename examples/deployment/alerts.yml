groups:
  - name: gate
    rules:
      - alert: GateDown
        expr: up{job="gate"} == 0
        for: 5m
        annotations:
          summary: The server or its database does not answer.
      - alert: GateCannotReadGitHub
        expr: time() - gate_last_poll_timestamp_seconds > 900
        for: 5m
        annotations:
          summary: "{{ $labels.repository }} has not been read for 15 minutes."
      - alert: GateRequestsFail
        expr: gate_github_tasks_failing > 0
        for: 15m
        annotations:
          summary: "Requests to GitHub keep failing for {{ $labels.repository }}. The server's log says why."
      - alert: GateJobWaitsLong
        expr: gate_oldest_queued_seconds > 4 * 3600
        annotations:
          summary: "A job of {{ $labels.repository }} has waited for four hours."
      - alert: GateMainDrifts
        expr: gate_drifting_benchmarks > 0
        annotations:
          summary: "The main branch of {{ $labels.repository }} is slower than its last release."
