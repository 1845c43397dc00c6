"""Access tokens, and the cards that runners offer."""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from sqlalchemy import Connection, delete, insert, select, update

from gate.db.server.jobs import hardware_columns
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
    repositories: list[str]  # an empty list means all
    created_s: float
    revoked_s: float | None

    def covers(self, repository: str) -> bool:
        return not self.repositories or repository.lower() in map(str.lower, self.repositories)


@dataclass(frozen=True)
class OfferedSlot:
    """One slot of a runner whose token is valid."""

    runner: int
    runner_name: str
    slot: str
    rig: str  # HardwareConfig.key
    stacks: list[dict[str, Any]]
    repositories: list[str]
    takes_forks: bool
    silent_s: float

    def serves(self, repository: str, *, fork: bool) -> bool:
        return repository in self.repositories and (self.takes_forks or not fork)


def create_token(connection: Connection, name: str, role: Role, repositories: Sequence[str] = ()) -> str:
    """Returns the secret, which cannot be recovered later."""
    if connection.execute(_TOKENS.where(tokens.c.name == name, _VALID)).first():
        raise UsageError(f"there is a token named {name} already; revoke it, or choose another name")
    secret = f"gate_{secrets.token_hex(32)}"
    row = {"name": name, "role": role, "digest": _digest(secret), "repositories": list(repositories)}
    connection.execute(insert(tokens).values(**row, created_s=Now()))
    return secret


def find_token(connection: Connection, secret: str) -> Token | None:
    """None for an unknown or a revoked token."""
    row = connection.execute(_TOKENS.where(tokens.c.digest == _digest(secret), _VALID)).first()
    return Token(*row) if row else None


def all_tokens(connection: Connection) -> list[Token]:
    return [Token(*row) for row in connection.execute(_TOKENS.order_by(tokens.c.number))]


def revoke_token(connection: Connection, name: str) -> None:
    revoke = update(tokens).where(tokens.c.name == name, _VALID).values(revoked_s=Now())
    if not connection.execute(revoke).rowcount:
        raise UsageError(unknown("token", name, connection.scalars(select(tokens.c.name).where(_VALID))))


def offered_slots(connection: Connection, *, within_s: float) -> list[OfferedSlot]:
    columns = (slots.c.runner, tokens.c.name, *slots.c["name", "rig", "stacks"])
    query = select(*columns, runners.c.repositories, runners.c.takes_forks, Now() - runners.c.seen_s)
    query = query.select_from(slots.join(runners).join(tokens)).order_by(slots.c.runner, slots.c.name)
    query = query.where(slots.c.present, tokens.c.revoked_s.is_(None), runners.c.seen_s > Now() - within_s)
    return [OfferedSlot(*tuple(row)) for row in connection.execute(query)]


def hardware_configs(offered: Sequence[OfferedSlot], repository: str, *, fork: bool) -> list[HardwareConfig]:
    stacks_by_key = {slot.rig: slot.stacks for slot in offered if slot.serves(repository, fork=fork)}
    return [HardwareConfig.of(stacks) for stacks in stacks_by_key.values()]


def record_contact(connection: Connection, runner: int) -> str | None:
    """Record that the runner is up. Returns the digest of its last offer."""
    row = update(runners).where(runners.c.token == runner).values(seen_s=Now())
    digest: str | None = connection.scalar(row.returning(runners.c.digest))
    return digest


def record_offer(connection: Connection, runner: int, offer: Offer) -> list[str]:
    """Returns the slots whose stacks have changed. A missing slot keeps its row, since it may come back."""
    values = offer.model_dump(include={"gate_version", "repositories", "takes_forks"})
    values["digest"] = offer.digest
    if not insert_new(connection, runners, token=runner, seen_s=Now(), **values):
        connection.execute(update(runners).where(runners.c.token == runner).values(values))
    of_runner = slots.c.runner == runner
    before = {row.name: row.stacks for row in connection.execute(select(slots).where(of_runner))}
    now = {slot.name: hardware_columns(HardwareConfig(tuple(slot.stacks))) for slot in offer.slots}
    connection.execute(update(slots).where(of_runner).values(present=False))
    connection.execute(delete(slots).where(of_runner, slots.c.name.in_(now)))
    for name, new in now.items():
        row = {"runner": runner, "name": name, "rig": new["rig"], "stacks": new["stacks"], "present": True}
        connection.execute(insert(slots).values(row))
    return [name for name, new in now.items() if name in before and before[name] != new["stacks"]]


def _digest(secret: str) -> str:
    """Only this hash is stored. A token is random enough to need no salt."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
