"""Requests with the right token, over github3.py's session.

Replies stay plain JSON: the library's models refuse some that GitHub's own description allows, such as a
comment by a deleted account, and its App login neither renews a token nor allows for a clock's drift.
"""

import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any
from urllib.parse import urlsplit

import requests
from github3.session import GitHubSession, TokenAuth

from gate.engine.errors import UsageError
from gate.github import limits
from gate.github.credentials import App, Credentials
from gate.github.errors import GitHubRefused, Transient, error_of

RENEW_EARLY_S = 300


@dataclass(frozen=True)
class _InstallationToken:
    token: str = field(repr=False)
    expires_at_s: float


class Transport:
    def __init__(self, credentials: Credentials, api_url: str, timeout_s: float) -> None:
        if not api_url.startswith(("http://", "https://")):
            raise UsageError(f"GitHub's API URL is {api_url!r}; it must look like {limits.API_URL}")
        self.credentials = credentials
        self._root, self._timeout_s = api_url.rstrip("/"), timeout_s
        self._grants: dict[str, _InstallationToken] = {}
        self._renewing = threading.Lock()
        self._threads = threading.local()

    def call(self, method: str, repository: str, path: str = "", json: Any = None, **query: Any) -> Any:
        return _json(self._in_repository(method, repository, path, json=json, params=query))

    def pages(self, repository: str, path: str, *, key: str = "", **query: Any) -> Iterator[Any]:
        """Pages are asked for by number, so that the token never follows a link to another host."""
        for page in range(1, limits.MAX_PAGES + 1):
            params = {**query, "per_page": limits.PAGE_SIZE, "page": page}
            response = self._in_repository("GET", repository, path, params=params)
            yield from _json(response)[key] if key else _json(response)
            if "next" not in response.links:
                return
        raise GitHubRefused(
            f"{repository}{path} lists more than {limits.MAX_PAGES * limits.PAGE_SIZE:,} items", 0
        )

    def as_self(self, method: str, path: str, json: Any = None) -> Any:
        """As the App itself, or as the token's owner."""
        own = self.credentials
        return _json(
            self._send(method, path, own.signed_token() if isinstance(own, App) else own.token, json=json)
        )

    def _in_repository(self, method: str, repository: str, path: str, **options: Any) -> requests.Response:
        path = f"/repos/{repository}{path}"
        if not isinstance(self.credentials, App):
            return self._send(method, path, self.credentials.token, **options)
        token = self._installation_token(repository)
        try:
            return self._send(method, path, token, **options)
        except GitHubRefused as error:
            if error.status != 401:
                raise
        return self._send(method, path, self._installation_token(repository, dead=token), **options)

    def _installation_token(self, repository: str, *, dead: str = "") -> str:
        with self._renewing:
            grant = self._grants.get(repository)
            if not grant or grant.token == dead or grant.expires_at_s - RENEW_EARLY_S < time.time():
                grant = self._grants[repository] = self._new_grant(repository)
            return grant.token

    def _new_grant(self, repository: str) -> _InstallationToken:
        try:
            installation = self.as_self("GET", f"/repos/{repository}/installation")["id"]
        except GitHubRefused as error:  # never NotFound, which would read as "that file is not there"
            advice = f"check the App's id and key, and that it is installed on {repository}"
            raise GitHubRefused(f"{error}; {advice}", error.status) from None
        only = {"repositories": [repository.partition("/")[2]]}
        try:
            made = self.as_self("POST", f"/app/installations/{installation}/access_tokens", only)
        except GitHubRefused as error:
            raise GitHubRefused(str(error), error.status) from None
        return _InstallationToken(made["token"], datetime.fromisoformat(made["expires_at"]).timestamp())

    def _send(self, method: str, path: str, token: str, **options: Any) -> requests.Response:
        try:
            response: requests.Response = self._session().request(
                method, self._root + path, auth=_Bearer(token), **options
            )
        except requests.RequestException as error:
            raise Transient(
                f"no reply from {urlsplit(self._root).hostname}: {type(error).__name__}"
            ) from None
        if not response.ok:
            raise error_of(response)
        if response.request.method != method:  # requests follows a 301 with a GET, which writes nothing
            raise GitHubRefused(f"{path} has moved; use the repository's new name", 301)
        return response

    def _session(self) -> Any:
        """One for each thread, since a session is not safe to share."""
        if not hasattr(self._threads, "session"):
            self._threads.session = session = GitHubSession(min(self._timeout_s, 10), self._timeout_s)
            session.headers["Accept"] = "application/vnd.github+json"
            session.headers["X-GitHub-Api-Version"] = limits.API_VERSION
        return self._threads.session


class _Bearer(TokenAuth):  # type: ignore[misc]
    header_format_str = "Bearer {}"


def _json(response: requests.Response) -> Any:
    try:
        return None if response.status_code == 204 else response.json()
    except ValueError:
        raise Transient(f"the reply to {response.request.path_url} is not JSON") from None
