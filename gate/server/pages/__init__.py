"""The web pages, /healthz and /metrics. They only display: verdicts are decided elsewhere."""
