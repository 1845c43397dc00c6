"""The web pages, with /healthz and /metrics. They show what the reports decided, and decide nothing."""

from gate.service.pages.routes import router

__all__ = ["router"]
