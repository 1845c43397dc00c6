"""Running the application and the background work in one process."""

import logging
import os
import signal
import socket

import uvicorn

from gate.engine.errors import UsageError
from gate.service.app import create_app
from gate.service.background import STOP_WITHIN_S, Background
from gate.service.context import Service

log = logging.getLogger("gate.service")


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
    _greet(service, listener)
    with Background(service).running():
        server.run(sockets=[listener])


def _greet(service: Service, listener: socket.socket) -> None:
    settings, (host, port) = service.settings, listener.getsockname()[:2]
    print(f"Listening on http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
    if not settings.repositories:
        log.info("No repository is served; name one with --repository OWNER/NAME.")
        return
    hooks = (
        "takes webhooks at /webhook" if settings.webhook_secret else "has no GATE_WEBHOOK_SECRET for webhooks"
    )
    log.info(
        "Serving %s. It polls every %g s, and %s.", ", ".join(settings.repositories), settings.poll_s, hooks
    )
    if not settings.public_url:
        log.info("Without --public-url, checks and comments link to no page and no saved case.")
