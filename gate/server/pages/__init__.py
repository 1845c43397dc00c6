"""The web pages, with /healthz and /metrics. They show what the reports decided."""
