"""How large a request may be."""

from fastapi import HTTPException
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gate.engine.leases import MAX_RESULT_BYTES

MAX_WEBHOOK_BYTES = 25 << 20  # GitHub sends none that is larger
MAX_OFFER_BYTES = 4 << 20
MAX_OTHER_BYTES = 64 << 10


def limit_of(path: str) -> int:
    if path.startswith("/api/leases/") and path.endswith("/result"):
        return MAX_RESULT_BYTES
    named = {"/webhook": MAX_WEBHOOK_BYTES, "/api/runner/claim": MAX_OFFER_BYTES}
    return named.get(path, MAX_OTHER_BYTES)


class BodyLimit:
    """Refuses a body by its stated length, or as soon as too much of it has come."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        left = limit = limit_of(scope["path"])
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
