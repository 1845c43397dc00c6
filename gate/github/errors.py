"""How a request fails. Nothing in the adapter sleeps: the caller decides whether and when to try again."""

import time

from requests import Response

from gate.engine.errors import InfrastructureError
from gate.github.limits import SECONDARY_WAIT_S


class GitHubError(InfrastructureError):
    """GitHub did not do what was asked."""


class RateLimited(GitHubError):
    """Send nothing more with this credential for `retry_after_s`."""

    def __init__(self, message: str, retry_after_s: float) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class Transient(GitHubError):
    """No usable reply came. A write may have happened all the same, and is safe to ask for again."""


class GitHubRefused(GitHubError):
    """Asking again will not help until someone changes the credential or the request."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class NotFound(GitHubRefused):
    """It is not there, or the credential may not see it."""


def error_of(response: Response) -> GitHubError:
    status, said = response.status_code, _message(response)
    path = response.request.path_url.partition("?")[0]
    message = f"GitHub answered {response.request.method} {path} with {status}: {said}"
    if status in (403, 429) and (wait_s := _wait_s(response, said)) is not None:
        return RateLimited(message, wait_s)
    if status >= 500 or status == 408:
        return Transient(message)
    return (NotFound if status == 404 else GitHubRefused)(message, status)


def _message(response: Response) -> str:
    try:
        return " ".join(str(response.json()["message"]).split())[:300]
    except (ValueError, KeyError, TypeError):
        return response.reason


def _wait_s(response: Response, message: str) -> float | None:
    headers = response.headers
    if (after := headers.get("retry-after", "")).isdecimal():
        return float(after)
    if headers.get("x-ratelimit-remaining") == "0" and headers.get("x-ratelimit-reset", "").isdecimal():
        return max(1.0, int(headers["x-ratelimit-reset"]) - time.time())
    return SECONDARY_WAIT_S if response.status_code == 429 or "rate limit" in message.lower() else None
