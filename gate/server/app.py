"""The HTTP application, and `serve`, which runs it beside the background tasks."""

import logging
import os
import signal
import socket
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from pydantic.json_schema import models_json_schema
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gate.db.connection import DatabaseError
from gate.engine.errors import UsageError
from gate.engine.gating.jobs import MAX_RESULT_BYTES
from gate.github.transport import GitHubError
from gate.server import admin_api, monitoring, page_routes, runner_api, webhooks
from gate.server.context import Service
from gate.server.tasks import STOP_WITHIN_S, Background

MAX_WEBHOOK_BYTES = 25 << 20  # GitHub sends none that is larger
MAX_OFFER_BYTES = 4 << 20
MAX_OTHER_BYTES = 64 << 10

log = logging.getLogger("gate.server")


def _max_body_bytes(path: str) -> int:
    if path.startswith("/api/leases/") and path.endswith("/result"):
        return MAX_RESULT_BYTES
    limits = {"/webhook": MAX_WEBHOOK_BYTES, "/api/runner/claim": MAX_OFFER_BYTES}
    return limits.get(path, MAX_OTHER_BYTES)


class BodyLimit:
    """Refuses a request whose stated length is too large, or as soon as too much of it has arrived."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        left = limit = _max_body_bytes(scope["path"])
        why = f"the request is larger than {limit:,} bytes"
        stated = Headers(scope=scope).get("content-length", "")
        if stated.isdecimal() and float(stated) > limit:
            return await JSONResponse({"detail": why}, 413)(scope, receive, send)

        async def counted() -> Message:
            nonlocal left
            message = await receive()
            if (left := left - len(message.get("body", b""))) < 0:
                raise HTTPException(413, why)
            return message

        return await self._app(scope, counted, send)


class _NoCaching:
    """Keeps every response out of caches: even the front page and /metrics depend on who asks."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["Cache-Control"] = "no-store"
            await send(message)

        await self._app(scope, receive, marked)


class _Application(FastAPI):
    """Adds to the OpenAPI description the request bodies that the runner API parses by itself."""

    def openapi(self) -> dict[str, Any]:
        if not self.openapi_schema:
            wanted: list[Any] = [(model, "validation") for model in runner_api.BODIES]
            _, schemas = models_json_schema(wanted, ref_template="#/components/schemas/{model}")
            super().openapi()["components"]["schemas"] |= schemas["$defs"]
        return super().openapi()


def create_app(service: Service) -> FastAPI:
    # FastAPI's own documentation pages load scripts from elsewhere, so only /openapi.json is served.
    app = _Application(title="gate", version=version("gpu-kernel-gate"), docs_url=None, redoc_url=None)
    app.add_middleware(BodyLimit)
    app.add_middleware(_NoCaching)
    app.add_exception_handler(DatabaseError, _unavailable)
    for kind, status in {UsageError: 422, GitHubError: 502, ClientDisconnect: 400}.items():
        app.add_exception_handler(kind, _error_handler(status))
    for part in (webhooks, runner_api, admin_api, monitoring, page_routes):
        app.include_router(part.router(service))
    return app


def _error_handler(status: int) -> Callable[[Request, Exception], Response]:
    return lambda _, error: JSONResponse({"detail": str(error)}, status)


def _unavailable(request: Request, error: Exception) -> Response:
    log.error("%s", error)
    return JSONResponse({"detail": "the database does not answer"}, 503, {"Retry-After": "5"})


def listening(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else "no such address"
        raise UsageError(f"cannot listen on {host}, port {port}: {cause}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # else a reply's body waits for an ACK
    return listener


def serve(service: Service, listener: socket.socket) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    log.setLevel(logging.INFO)
    config = uvicorn.Config(
        create_app(service), log_config=None, access_log=False, timeout_graceful_shutdown=STOP_WITHIN_S
    )
    server = uvicorn.Server(config)
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again once it has stopped
        signal.signal(number, server.handle_exit)
    _announce(service, listener)
    with Background(service).running():
        server.run(sockets=[listener])


def _announce(service: Service, listener: socket.socket) -> None:
    settings, (host, port) = service.settings, listener.getsockname()[:2]
    print(f"Listening on http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
    if not settings.repositories:
        log.info("No repository is served; name one with --repository OWNER/NAME.")
        return
    hooks = "go to /webhook" if settings.webhook_secret else "are off; set GATE_WEBHOOK_SECRET to take them"
    names = ", ".join(settings.repositories)
    log.info("Serving %s, polled every %g s. Webhooks %s.", names, settings.poll_s, hooks)
    if not settings.public_url:
        log.info("Without --public-url, checks and comments have no links to pages or saved cases.")
