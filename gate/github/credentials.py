"""The three ways to log in. Each can write something different: see `checks`."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import jwt

from gate.engine.errors import UsageError
from gate.runners.text import read_source

_PERSONAL_PREFIXES = ("ghp_", "gho_", "ghu_", "github_pat_")


@dataclass(frozen=True)
class App:
    app_id: str
    private_key: str = field(repr=False)  # PEM

    def signed_token(self) -> str:
        """Dated a minute back, and short of the ten minutes allowed, since clocks differ."""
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
    app_id, key, personal, own = (environ.get(name, "").strip() for name in names)
    if bool(app_id) != bool(key):
        raise UsageError("a GitHub App needs both GATE_GITHUB_APP_ID and GATE_GITHUB_APP_KEY")
    if app_id:
        app = App(app_id, _key(key))
        app.signed_token()
        return app
    if not (token := personal or own):
        return None
    if not (token.isascii() and token.isprintable()):
        raise UsageError("the GitHub token holds a line break or another character that no token has")
    return PersonalToken(token) if personal or token.startswith(_PERSONAL_PREFIXES) else ActionsToken(token)


def _key(given: str) -> str:
    if "PRIVATE KEY" in given:
        return given.replace("\\n", "\n")
    try:
        return read_source(Path(given))
    except OSError as error:  # the value is not shown, since it may be part of a key
        raise UsageError(f"GATE_GITHUB_APP_KEY is neither a PEM key nor its file: {error.strerror}") from None
