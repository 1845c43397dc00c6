"""Requests to GitHub: credentials, errors and paging. Nothing here sleeps; the caller decides on retries.

It uses only github3.py's session, and replies stay plain JSON. The library's models refuse some replies that
GitHub's own description allows, such as a comment by a deleted account, and its App login neither renews a
token nor allows for clock drift.
"""

import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import jwt
import requests
from github3.session import GitHubSession, TokenAuth
from requests import Response

from gate.engine.errors import InfrastructureError, UsageError
from gate.github import models

_PERSONAL_PREFIXES = ("ghp_", "gho_", "ghu_", "github_pat_")
RENEW_EARLY_S = 300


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


def _error_of(response: Response) -> GitHubError:
    status, detail = response.status_code, _message(response)
    path = response.request.path_url.partition("?")[0]
    message = f"GitHub answered {response.request.method} {path} with {status}: {detail}"
    if status in (403, 429) and (wait_s := _wait_s(response, detail)) is not None:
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
    is_limited = response.status_code == 429 or "rate limit" in message.lower()
    return models.SECONDARY_WAIT_S if is_limited else None


@dataclass(frozen=True)
class App:
    app_id: str
    private_key: str = field(repr=False)  # PEM

    def signed_token(self) -> str:
        """A JWT. It is dated a minute back and lasts less than the ten allowed, since clocks differ."""
        now = int(time.time())
        claims = {"iss": str(self.app_id), "iat": now - 60, "exp": now + 480}
        try:
            return jwt.encode(claims, self.private_key, algorithm="RS256")
        except (jwt.PyJWTError, ValueError, TypeError, AttributeError):
            raise UsageError("the GitHub App's key is not an RSA private key in PEM form") from None


@dataclass(frozen=True)
class ActionsToken:
    """A workflow's GITHUB_TOKEN."""

    token: str = field(repr=False)


@dataclass(frozen=True)
class PersonalToken:
    token: str = field(repr=False)


Credentials = App | ActionsToken | PersonalToken


def from_environment(environ: Mapping[str, str]) -> Credentials | None:
    """An App if one is named, else a personal token, else the workflow's own."""
    names = ("GATE_GITHUB_APP_ID", "GATE_GITHUB_APP_KEY", "GATE_GITHUB_TOKEN", "GITHUB_TOKEN")
    app_id, key, personal, workflow = (environ.get(name, "").strip() for name in names)
    if bool(app_id) != bool(key):
        raise UsageError("a GitHub App needs both GATE_GITHUB_APP_ID and GATE_GITHUB_APP_KEY")
    if app_id:
        app = App(app_id, _read_key(key))
        app.signed_token()
        return app
    if not (token := personal or workflow):
        return None
    if not (token.isascii() and token.isprintable()):
        raise UsageError("the GitHub token holds a line break or another character that no token has")
    return PersonalToken(token) if personal or token.startswith(_PERSONAL_PREFIXES) else ActionsToken(token)


def _read_key(given: str) -> str:
    if "PRIVATE KEY" in given:
        return given.replace("\\n", "\n")
    try:
        return Path(given).read_text("utf-8-sig", "replace")
    except OSError as error:  # the value is not shown, since it may be part of a key
        raise UsageError(f"GATE_GITHUB_APP_KEY is neither a PEM key nor its file: {error.strerror}") from None


@dataclass(frozen=True)
class _InstallationToken:
    token: str = field(repr=False)
    expires_at_s: float


class Transport:
    def __init__(self, credentials: Credentials, api_url: str, timeout_s: float) -> None:
        if not api_url.startswith(("http://", "https://")):
            raise UsageError(f"GitHub's API URL is {api_url!r}; it must look like {models.API_URL}")
        self.credentials = credentials
        self._root, self._timeout_s = api_url.rstrip("/"), timeout_s
        self._tokens: dict[str, _InstallationToken] = {}
        self._renewing = threading.Lock()
        self._threads = threading.local()

    def call(self, method: str, repository: str, path: str = "", json: Any = None, **query: Any) -> Any:
        return _json(self._in_repository(method, repository, path, json=json, params=query))

    def pages(self, repository: str, path: str, *, key: str = "", **query: Any) -> Iterator[Any]:
        """Yield the items of every page. Pages go by number, so the token never follows a link elsewhere."""
        for page in range(1, models.MAX_PAGES + 1):
            params = {**query, "per_page": models.PAGE_SIZE, "page": page}
            response = self._in_repository("GET", repository, path, params=params)
            yield from _json(response)[key] if key else _json(response)
            if "next" not in response.links:
                return
        limit = models.MAX_PAGES * models.PAGE_SIZE
        raise GitHubRefused(f"{repository}{path} lists more than {limit:,} items", 0)

    def as_self(self, method: str, path: str, json: Any = None) -> Any:
        """A request outside any repository, as the App itself or as the token's owner."""
        login = self.credentials
        token = login.signed_token() if isinstance(login, App) else login.token
        return _json(self._send(method, path, token, json=json))

    def _in_repository(self, method: str, repository: str, path: str, **options: Any) -> Response:
        path = f"/repos/{repository}{path}"
        if not isinstance(self.credentials, App):
            return self._send(method, path, self.credentials.token, **options)
        token = self._installation_token(repository)
        try:
            return self._send(method, path, token, **options)
        except GitHubRefused as error:
            if error.status != 401:
                raise
        return self._send(method, path, self._installation_token(repository, rejected=token), **options)

    def _installation_token(self, repository: str, *, rejected: str = "") -> str:
        with self._renewing:
            issued = self._tokens.get(repository)
            if not issued or issued.token == rejected or issued.expires_at_s - RENEW_EARLY_S < time.time():
                issued = self._tokens[repository] = self._new_installation_token(repository)
            return issued.token

    def _new_installation_token(self, repository: str) -> _InstallationToken:
        try:
            installation = self.as_self("GET", f"/repos/{repository}/installation")["id"]
        except GitHubRefused as error:  # never NotFound, which would read as "that file is not there"
            advice = f"check the App's id and key, and that it is installed on {repository}"
            raise GitHubRefused(f"{error}; {advice}", error.status) from None
        only = {"repositories": [repository.partition("/")[2]]}
        try:
            reply = self.as_self("POST", f"/app/installations/{installation}/access_tokens", only)
        except GitHubRefused as error:
            raise GitHubRefused(str(error), error.status) from None
        return _InstallationToken(reply["token"], datetime.fromisoformat(reply["expires_at"]).timestamp())

    def _send(self, method: str, path: str, token: str, **options: Any) -> Response:
        try:
            response: Response = self._session().request(
                method, self._root + path, auth=_Bearer(token), **options
            )
        except requests.RequestException as error:
            host = urlsplit(self._root).hostname
            raise Transient(f"no reply from {host}: {type(error).__name__}") from None
        if not response.ok:
            raise _error_of(response)
        if response.request.method != method:  # requests follows a 301 with a GET, which writes nothing
            raise GitHubRefused(f"{path} has moved; use the repository's new name", 301)
        return response

    def _session(self) -> Any:
        """One for each thread, since a session is not safe to share."""
        if not hasattr(self._threads, "session"):
            self._threads.session = session = GitHubSession(min(self._timeout_s, 10), self._timeout_s)
            session.headers["Accept"] = "application/vnd.github+json"
            session.headers["X-GitHub-Api-Version"] = models.API_VERSION
        return self._threads.session


class _Bearer(TokenAuth):  # type: ignore[misc]
    header_format_str = "Bearer {}"


def _json(response: Response) -> Any:
    try:
        return None if response.status_code == 204 else response.json()
    except ValueError:
        raise Transient(f"the reply to {response.request.path_url} is not JSON") from None
