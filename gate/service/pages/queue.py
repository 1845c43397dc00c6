"""The queue: jobs, and the cards that can take them."""

from collections.abc import Sequence

from sqlalchemy import Connection, func, select

from gate.db.service import jobs, offers, tables, turns
from gate.db.service.jobs import JobRow
from gate.db.service.offers import OfferedSlot
from gate.db.service.sql import now
from gate.engine.rigs import HardwareConfig
from gate.reports.documents import Section, Table
from gate.service.pages.page import Page, commit_link, duration, in_repository, minute
from gate.service.pages.runs import run_link
from gate.service.settings import ServerSettings

MAX_OPEN, MAX_FINISHED = 1000, 50
_STATES = {"leased": "running"}


def queue_page(connection: Connection, settings: ServerSettings, repositories: Sequence[str]) -> Page:
    own, state = tables.jobs.c.repository.in_(repositories), tables.jobs.c.state
    running = jobs.where(connection, own, state == "leased", most=MAX_OPEN)
    queued = jobs.where(connection, own, state == "queued", most=MAX_OPEN)
    last = select(tables.jobs.c.number).where(own, state.not_in(jobs.OPEN))
    last = last.order_by(tables.jobs.c.finished_s.desc(), tables.jobs.c.number.desc()).limit(MAX_FINISHED)
    finished = sorted(
        jobs.where(connection, tables.jobs.c.number.in_(last)), key=lambda j: -(j.finished_s or 0)
    )
    offered, now_s = serving(connection, settings, repositories), now(connection)
    totals = dict(connection.execute(select(state, func.count()).where(own).group_by(state)).all())
    groups = (("Running", running), ("Waiting", queued), ("Finished lately", finished))
    shown = [
        job_table(title + f" (the newest {MAX_OPEN:,})" * (len(listed) == MAX_OPEN), listed, now_s)
        for title, listed in groups
    ]
    notes = ["GitHub has asked us to slow down, so checks will be late."] * turns.is_paused(connection)
    facts = {
        "Running": f"{totals.get('leased', 0):,}",
        "Waiting": f"{totals.get('queued', 0):,}",
        "Cards up": f"{sum(card.silent_s < settings.lease_s for card in offered):,} of {len(offered):,}",
    }
    return Page("Queue", [Section("", notes, [*shown[:2], _cards(offered, settings), shown[2]])], facts=facts)


def job_table(title: str, listed: Sequence[JobRow], now_s: float) -> Table:
    rows = [
        [
            *(str(job.number), in_repository(job.repository, job.repository)),
            *(f"#{job.pr}" if job.pr else "", commit_link(job.repository, job.head), job.kind),
            *(job.card, job.driver, _STATES.get(job.state, job.state), _time(job, now_s)),
            job.runner_name or "",
            in_repository(job.repository, run_link(job.run), "runs", job.run) if job.run else "",
            "; ".join(filter(None, [job.error, job.reason, f"attempt {job.attempts}" * (job.attempts > 1)])),
        ]
        for job in listed
    ]
    columns = ["Job", "Repository", "PR", "Commit", "Kind", "Card", "Driver", "State", "When", "Runner"]
    return Table(title, [*columns, "Run", "Note"], rows).trimmed()


def _time(job: JobRow, now_s: float) -> str:
    if job.state not in jobs.OPEN:
        return minute(job.finished_s)
    since_s = job.started_s if job.state == "leased" and job.started_s else job.created_s
    return f"for {duration(now_s - since_s)}"


def serving(
    connection: Connection, settings: ServerSettings, repositories: Sequence[str]
) -> list[OfferedSlot]:
    """A runner that serves none of these may belong to a private repository."""
    offered = offers.listing(connection, within_s=settings.forget_s)
    return [one for one in offered if set(repositories) & set(one.repositories)]


def _cards(offered: Sequence[OfferedSlot], settings: ServerSettings) -> Table:
    rows = [
        [
            *(one.runner_name, rig.card, rig.driver, ", ".join(dict.fromkeys(s.backend for s in rig.stacks))),
            "up" if one.silent_s < settings.lease_s else f"offline for {duration(one.silent_s)}",
            "yes" if one.takes_forks else "no",
        ]
        for one in offered
        for rig in [HardwareConfig.of(one.stacks)]
    ]
    columns = ["Runner", "Card", "Driver", "Backends", "State", "Takes forks"]
    return Table("Runners", columns, rows, "None has connected yet.")
