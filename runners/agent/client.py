"""The runner's end of the protocol in engine/gating/jobs.py, and its backoff between retries."""

import random
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import requests
from pydantic import ValidationError
from tenacity import RetryCallState, wait_exponential

from gate.engine.errors import InfrastructureError, UsageError
from gate.engine.gating.jobs import Heartbeat, Lease, LeaseReply, Offer
from gate.engine.records import Record
from gate.engine.text import MASK
from gate.runners.agent.config import is_loopback

MAX_PAUSE_S = 120.0
_NOT_GATE = "the reply does not come from a gate server"  # such as a proxy's login page
Reply = TypeVar("Reply", bound=Record)


class Revoked(UsageError):
    """The server does not know the token."""


class ServerRefused(InfrastructureError):
    """The server will never take this request."""


class Misdirected(InfrastructureError):
    """The address or the token's role is wrong, unless a proxy is at fault for a while."""


class LeaseLost(ServerRefused):
    """This runner does not hold the lease, or no longer does."""


def is_temporary(error: BaseException) -> bool:
    return isinstance(error, InfrastructureError) and not isinstance(error, ServerRefused)


def jittered(pause_s: float) -> float:
    """Vary a pause, so that runners do not all return at once."""
    return pause_s * random.uniform(0.75, 1.25)


def backoff(first_s: float) -> Callable[[RetryCallState], float]:
    """A wait for tenacity, which doubles from `first_s` up to a limit."""
    doubling = wait_exponential(first_s, max=max(first_s, MAX_PAUSE_S))
    return lambda state: jittered(doubling(state))


def auth_options(token: str, server: str) -> dict[str, Any]:
    """The options for `requests` that send a token to this server, and to no other."""

    def sign(request: requests.PreparedRequest) -> requests.PreparedRequest:
        """A plain header would be overridden by a login in ~/.netrc."""
        request.headers["Authorization"] = f"Bearer {token}"
        return request

    proxies = dict.fromkeys(["http", "https", "all"], "") if is_loopback(server) else None
    return {"auth": sign, "proxies": proxies, "allow_redirects": False}


class Client:
    """Calls to the server. `is_temporary` says which of their errors are worth a retry."""

    def __init__(self, server: str, token: str) -> None:
        self._server, self._token = server, token

    def claim(self, offer: Offer) -> LeaseReply:
        return _parsed(LeaseReply, self._post("runner/claim", offer.model_dump_json().encode(), timeout_s=60))

    def check(self, offer: Offer) -> LeaseReply:
        """Ask which repositories would get no jobs. Unlike a claim, this makes the server plan nothing."""
        return _parsed(LeaseReply, self._post("runner/check", offer.model_dump_json().encode(), timeout_s=60))

    def heartbeat(self, lease: Lease) -> Heartbeat:
        timeout_s = min(max(lease.lease_s / 4, 2), 30)
        return _parsed(Heartbeat, self._post(f"leases/{lease.id}/heartbeat", b"", timeout_s=timeout_s))

    def deliver(self, lease: Lease, result: bytes) -> None:
        # The sandbox keeps the token from a job. This only helps where the owner has turned that off.
        result = result.replace(self._token.encode(), MASK.encode())
        if self._post(f"leases/{lease.id}/result", result, timeout_s=300).status_code != 204:
            raise InfrastructureError(_NOT_GATE)

    def _post(self, path: str, body: bytes, *, timeout_s: float) -> requests.Response:
        try:
            reply = requests.post(
                f"{self._server}/api/{path}",
                data=body,
                headers={"Content-Type": "application/json"},
                timeout=timeout_s,
                **auth_options(self._token, self._server),
            )
        except requests.exceptions.SSLError:
            advice = "for a private certificate authority, set REQUESTS_CA_BUNDLE"
            raise InfrastructureError(f"TLS failed; {advice}") from None
        except requests.RequestException as error:
            raise InfrastructureError(f"{self._server} cannot be reached ({type(error).__name__})") from None
        if reply.status_code == 401:
            raise Revoked(f"{self._server} refuses this runner's token: it is unknown, or was revoked")
        if reply.status_code in (404, 405):
            advice = "give the address of its front page"
            raise Misdirected(f"no gate server is at {self._server} ({reply.status_code}); {advice}")
        if reply.status_code >= 300:
            kinds = {403: Misdirected, 409: LeaseLost, 413: ServerRefused, 422: ServerRefused}
            cause = f"the server answered {reply.status_code} {_detail(reply)}".strip()
            raise kinds.get(reply.status_code, InfrastructureError)(cause)
        return reply


def _detail(reply: requests.Response) -> str:
    text = reply.headers.get("Location", reply.text)
    with suppress(ValueError, LookupError, TypeError):
        text = f"({reply.json()['detail']})"
    return " ".join(text[:300].split())


def _parsed(model: type[Reply], reply: requests.Response) -> Reply:
    try:
        return model.model_validate_json(reply.content)
    except ValidationError:
        raise InfrastructureError(f"{_NOT_GATE}, or comes from a newer version") from None
