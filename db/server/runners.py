"""Tokens. Only a hash is stored, and a token is random enough for a plain one.

The cards that runners offer.
"""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from sqlalchemy import Connection, delete, insert, select, update

from gate.db.server.jobs import rig_columns
from gate.db.server.tables import Now, insert_new, runners, slots, tokens
from gate.engine.errors import UsageError, unknown
from gate.engine.gating.jobs import HardwareConfig, Offer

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


def create_token(connection: Connection, name: str, role: Role, repositories: Sequence[str] = ()) -> str:
    """Returns the secret, which cannot be found again."""
    if connection.execute(_TOKENS.where(tokens.c.name == name, _VALID)).first():
        raise UsageError(f"there is a token named {name} already; revoke it, or choose another name")
    secret = f"gate_{secrets.token_hex(32)}"
    row = {"name": name, "role": role, "digest": _digest(secret), "repositories": list(repositories)}
    connection.execute(insert(tokens).values(**row, created_s=Now()))
    return secret


def find_token(connection: Connection, secret: str) -> Token | None:
    """Unless it is revoked."""
    row = connection.execute(_TOKENS.where(tokens.c.digest == _digest(secret), _VALID)).first()
    return Token(*row) if row else None


def all_tokens(connection: Connection) -> list[Token]:
    return [Token(*row) for row in connection.execute(_TOKENS.order_by(tokens.c.number))]


def revoke_token(connection: Connection, name: str) -> None:
    if not connection.execute(
        update(tokens).where(tokens.c.name == name, _VALID).values(revoked_s=Now())
    ).rowcount:
        raise UsageError(unknown("token", name, connection.scalars(select(tokens.c.name).where(_VALID))))


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


@dataclass(frozen=True)
class OfferedSlot:
    """One slot of a runner whose token holds."""

    runner: int
    runner_name: str
    slot: str
    rig: str
    stacks: list[dict[str, Any]]
    repositories: list[str]
    takes_forks: bool
    silent_s: float

    def serves(self, repository: str, *, fork: bool) -> bool:
        return repository in self.repositories and (self.takes_forks or not fork)


def offered_slots(connection: Connection, *, within_s: float) -> list[OfferedSlot]:
    columns = (slots.c.runner, tokens.c.name, *slots.c["name", "rig", "stacks"])
    query = select(*columns, runners.c.repositories, runners.c.takes_forks, Now() - runners.c.seen_s)
    query = query.select_from(slots.join(runners).join(tokens)).order_by(slots.c.runner, slots.c.name)
    query = query.where(slots.c.present, tokens.c.revoked_s.is_(None), runners.c.seen_s > Now() - within_s)
    return [OfferedSlot(*tuple(row)) for row in connection.execute(query)]


def hardware_configs(offered: Sequence[OfferedSlot], repository: str, *, fork: bool) -> list[HardwareConfig]:
    stacks = {one.rig: one.stacks for one in offered if one.serves(repository, fork=fork)}
    return [HardwareConfig.of(one) for one in stacks.values()]


def greet(connection: Connection, runner: int) -> str | None:
    """Note that the runner is up. Returns the digest of its last offer."""
    row = update(runners).where(runners.c.token == runner).values(seen_s=Now())
    digest: str | None = connection.scalar(row.returning(runners.c.digest))
    return digest


def record_offer(connection: Connection, runner: int, offer: Offer) -> list[str]:
    """Returns the slots whose stacks have changed. One that is gone is remembered, since it may come back."""
    values = offer.model_dump(include={"gate_version", "repositories", "takes_forks"}) | {
        "digest": offer.digest
    }
    if not insert_new(connection, runners, token=runner, seen_s=Now(), **values):
        connection.execute(update(runners).where(runners.c.token == runner).values(values))
    own = slots.c.runner == runner
    before = {row.name: row.stacks for row in connection.execute(select(slots).where(own))}
    now = {slot.name: rig_columns(HardwareConfig(tuple(slot.stacks))) for slot in offer.slots}
    connection.execute(update(slots).where(own).values(present=False))
    connection.execute(delete(slots).where(own, slots.c.name.in_(now)))
    for name, rig in now.items():
        row = {"runner": runner, "name": name, "rig": rig["rig"], "stacks": rig["stacks"], "present": True}
        connection.execute(insert(slots).values(row))
    return [name for name, rig in now.items() if before.get(name, rig["stacks"]) != rig["stacks"]]
