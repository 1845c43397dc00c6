"""The HTTP application."""

import logging
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic.json_schema import models_json_schema
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gate.db.connection import DatabaseError
from gate.engine.errors import UsageError
from gate.github.errors import GitHubError
from gate.service import admin_api, bodies, pages, runner_api, webhooks
from gate.service.context import Service

log = logging.getLogger("gate.service")


class _Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        if not self.openapi_schema:
            wanted: list[Any] = [(model, "validation") for model in runner_api.BODIES]
            _, schemas = models_json_schema(wanted, ref_template="#/components/schemas/{model}")
            super().openapi()["components"]["schemas"] |= schemas["$defs"]
        return super().openapi()


class _NotStored:
    """Keeps every answer out of caches: even the front page and /metrics depend on who asks."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["Cache-Control"] = "no-store"
            await send(message)

        await self._app(scope, receive, marked)


def create_app(service: Service) -> FastAPI:
    # FastAPI's own documentation pages load scripts from elsewhere, so only /openapi.json is served.
    app = _Application(title="gate", version=version("gpu-kernel-gate"), docs_url=None, redoc_url=None)
    app.add_middleware(bodies.BodyLimit)
    app.add_middleware(_NotStored)
    app.add_exception_handler(DatabaseError, _unavailable)
    for kind, status in {UsageError: 422, GitHubError: 502, ClientDisconnect: 400}.items():
        app.add_exception_handler(kind, _explained(status))
    for part in (webhooks, runner_api, admin_api, pages):
        app.include_router(part.router(service))
    return app


def _explained(status: int) -> Callable[[Request, Exception], Response]:
    return lambda _, error: JSONResponse({"detail": str(error)}, status)


def _unavailable(request: Request, error: Exception) -> Response:
    log.error("%s", error)
    return JSONResponse({"detail": "the database does not answer"}, 503, {"Retry-After": "5"})
