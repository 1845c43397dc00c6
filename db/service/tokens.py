"""Tokens. Only a hash is stored, and a token is random enough for a plain one."""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from sqlalchemy import Connection, insert, select, update

from gate.db.service.sql import Now
from gate.db.service.tables import tokens
from gate.engine.errors import UsageError, unknown

Role = Literal["runner", "reader", "admin"]
ROLES: tuple[Role, ...] = get_args(Role)
_TOKENS = select(*tokens.c["number", "name", "role", "repositories", "created_s", "revoked_s"])
_VALID = tokens.c.revoked_s.is_(None)


@dataclass(frozen=True)
class Token:
    number: int
    name: str
    role: Role
    repositories: list[str]  # none stands for all
    created_s: float
    revoked_s: float | None

    def covers(self, repository: str) -> bool:
        return not self.repositories or repository.lower() in map(str.lower, self.repositories)


def create(connection: Connection, name: str, role: Role, repositories: Sequence[str] = ()) -> str:
    """Returns the secret, which cannot be found again."""
    if connection.execute(_TOKENS.where(tokens.c.name == name, _VALID)).first():
        raise UsageError(f"there is a token named {name} already; revoke it, or choose another name")
    secret = f"gate_{secrets.token_hex(32)}"
    row = {"name": name, "role": role, "digest": _digest(secret), "repositories": list(repositories)}
    connection.execute(insert(tokens).values(**row, created_s=Now()))
    return secret


def find(connection: Connection, secret: str) -> Token | None:
    """Unless it is revoked."""
    row = connection.execute(_TOKENS.where(tokens.c.digest == _digest(secret), _VALID)).first()
    return Token(*row) if row else None


def listing(connection: Connection) -> list[Token]:
    return [Token(*row) for row in connection.execute(_TOKENS.order_by(tokens.c.number))]


def revoke(connection: Connection, name: str) -> None:
    if not connection.execute(
        update(tokens).where(tokens.c.name == name, _VALID).values(revoked_s=Now())
    ).rowcount:
        raise UsageError(unknown("token", name, connection.scalars(select(tokens.c.name).where(_VALID))))


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
