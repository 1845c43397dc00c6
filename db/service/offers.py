"""The cards that runners offer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, delete, insert, select, update

from gate.db.service.jobs import rig_columns
from gate.db.service.sql import Now, insert_new
from gate.db.service.tables import runners, slots, tokens
from gate.engine.leases import Offer
from gate.engine.rigs import HardwareConfig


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


def listing(connection: Connection, *, within_s: float) -> list[OfferedSlot]:
    columns = (slots.c.runner, tokens.c.name, *slots.c["name", "rig", "stacks"])
    query = select(*columns, runners.c.repositories, runners.c.takes_forks, Now() - runners.c.seen_s)
    query = query.select_from(slots.join(runners).join(tokens)).order_by(slots.c.runner, slots.c.name)
    query = query.where(slots.c.present, tokens.c.revoked_s.is_(None), runners.c.seen_s > Now() - within_s)
    return [OfferedSlot(*tuple(row)) for row in connection.execute(query)]


def rigs(offered: Sequence[OfferedSlot], repository: str, *, fork: bool) -> list[HardwareConfig]:
    stacks = {one.rig: one.stacks for one in offered if one.serves(repository, fork=fork)}
    return [HardwareConfig.of(one) for one in stacks.values()]


def greet(connection: Connection, runner: int) -> str | None:
    """Note that the runner is up. Returns the digest of its last offer."""
    row = update(runners).where(runners.c.token == runner).values(seen_s=Now())
    digest: str | None = connection.scalar(row.returning(runners.c.digest))
    return digest


def record(connection: Connection, runner: int, offer: Offer) -> list[str]:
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
