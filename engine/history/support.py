"""Which cards a project supports: one row for each card, backend and source, from the main branch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta

from gate.engine.hardware import cards
from gate.engine.hardware.devices import parse_version
from gate.engine.history.entries import EntryKind, History
from gate.engine.history.status import DECIDED, STATUSES, CodeVersion, ConfigState, ConfigStatus, latest
from gate.engine.records import BUILD, Record


@dataclass(frozen=True)
class Staleness:
    days: int
    commits: int | None = None

    def applies(self, code: CodeVersion, newest: CodeVersion) -> bool:
        behind = 0 if code.depth is None or newest.depth is None else newest.depth - code.depth
        too_many = self.commits is not None and behind > self.commits
        return too_many or (newest.made_at - code.made_at) / timedelta(days=1) > self.days


class SupportRow(Record):
    card: str
    kind: EntryKind
    backend: str
    architecture: str
    drivers: list[str]  # compilers, for an architecture that was only compiled for
    status: ConfigState
    reason: str
    commit: str
    date: str
    source: str
    can_run: bool
    benchmarks_only: bool
    stale: bool


class WantedCard(Record):
    card: str
    reason: str
    command: str


class Support(Record):
    project: str
    rows: list[SupportRow]
    hardware_checks: list[SupportRow]  # of gate's bundled kernels
    wanted: list[WantedCard]
    broken_build: str = ""  # the newest commit that was tried, if it does not build


def support(
    history: History, project: str, wanted: Sequence[str], staleness: Staleness, *, timed: bool = False
) -> Support:
    """With `timed`, volunteers are asked for benchmarks as well as tests."""
    places = [p for p in history.places if p.kind != "unplaced" and (p.bundled or p.project == project)]
    found = [standing for place in places if (standing := latest(history, place))]
    rows, checks = (
        _rows([standing for standing in found if standing.bundled == bundled], staleness)
        for bundled in (False, True)
    )
    asked = {cards.resolve(name).name.lower(): name for name in reversed(wanted)}
    missing = (_wanted(name, rows, checks, timed=timed) for name in sorted(asked.values()))
    return Support(
        project=project,
        rows=rows,
        hardware_checks=checks,
        wanted=list(filter(None, missing)),
        broken_build=_broken_build(history, project, found),
    )


def _broken_build(history: History, project: str, tested: Sequence[ConfigStatus]) -> str:
    """A failed build reaches no card, so each card's row would go on showing the last commit that built."""
    newest = max((one.code.rank for one in tested if not one.bundled), default=-1)
    builds = (latest(history, p) for p in history.places if (p.project, p.backend) == (project, BUILD))
    broken = [one.code for one in builds if one and one.status == "fail" and one.code.rank > newest]
    return max(broken, key=lambda code: code.rank).label if broken else ""


def _rows(found: Sequence[ConfigStatus], staleness: Staleness) -> list[SupportRow]:
    newest = max((standing.code for standing in found), key=lambda code: code.rank, default=None)
    groups: dict[tuple[EntryKind, str, str, str, bool], list[ConfigStatus]] = {}
    for one in found:
        stale = staleness.applies(one.code, newest or one.code)
        groups.setdefault((one.kind, one.card, one.backend, one.source, stale), []).append(one)
    rows = {key: _row(groups[key], stale=key[-1]) for key in sorted(groups)}
    answered = {key[:-1] for key, row in rows.items() if not row.stale and row.status in DECIDED}
    ran = {
        (row.architecture, row.backend)
        for key, row in rows.items()
        if row.kind == "gpu" and key[:-1] in answered
    }
    return [
        row
        for key, row in rows.items()
        if row.status == "fail"
        or not (
            (row.stale and key[:-1] in answered)
            or (row.kind == "compiled" and (row.card, row.backend) in ran)
        )
    ]


def _row(group: Sequence[ConfigStatus], *, stale: bool) -> SupportRow:
    """The worst status speaks for the card, and the reason says where each one was seen."""
    group = sorted(
        group, key=lambda one: (parse_version(one.stack.driver_version) or (), one.driver, one.setting)
    )
    group = [one for one in group if one.status != "untested"] or group
    lead = min(group, key=lambda one: (STATUSES.index(one.status), -one.code.rank, bool(one.setting)))
    named = max(group, key=lambda one: (bool(one.architecture), one.last_run_at))
    return SupportRow(
        card=lead.card,
        kind=lead.kind,
        backend=lead.backend,
        architecture=named.architecture,
        drivers=list(dict.fromkeys(one.driver for one in group)),
        status=lead.status,
        reason=_reason(lead, group),
        commit=lead.code.label,
        date=lead.last_run_at.date().isoformat(),
        source=lead.source,
        can_run=any(one.can_run for one in group),
        benchmarks_only=any(one.benchmarks_only for one in group),
        stale=stale,
    )


def _reason(lead: ConfigStatus, group: Sequence[ConfigStatus]) -> str:
    plain = {one.driver for one in group if not one.setting}
    # A pass under a variable adds nothing to a result without it, whose own reason says if it helps.
    others = [
        one
        for one in group
        if one is not lead
        and not (one.setting and one.status == "pass" and one.driver in plain)
        and (one.status, one.code, one.setting) != (lead.status, lead.code, lead.setting)
    ]
    where = _where(lead, group) if others or lead.setting else ""
    first = ": ".join(filter(None, [where, lead.reason]))
    rest = (" ".join(filter(None, [one.status, _where(one, group), "at", one.code.label])) for one in others)
    return "; ".join(filter(None, [first, *rest]))


def _where(one: ConfigStatus, group: Iterable[ConfigStatus]) -> str:
    words = [f"on {one.driver}"] if any(other.driver != one.driver for other in group) else []
    if one.setting:
        words += ["with", *one.setting]
    return " ".join(words)


def _wanted(
    name: str, rows: Sequence[SupportRow], checks: Sequence[SupportRow], *, timed: bool
) -> WantedCard | None:
    def own(found: Sequence[SupportRow]) -> list[SupportRow]:
        names = cards.matching(name, (row.card for row in found if row.kind != "compiled"))
        return [row for row in found if row.card in names]

    decided = [row for row in own(rows) if row.status in DECIDED]
    if timed and not any(row.status in DECIDED for row in rows):  # a project may have no tests at all
        decided = [row for row in own(rows) if row.source == "measured" and row.benchmarks_only]
    if any(not row.stale for row in decided):
        return None
    if decided:
        reason = "its results are stale"
    elif own(rows):
        reason = "no whole run of the tests"
    else:
        reason = "only gate's own kernels have run" if own(checks) else "no results"
    words = "".join(c if c.isascii() and c.isalnum() else " " for c in name.lower()).split()
    command = "gate compare HEAD HEAD" if timed else "gate run"
    return WantedCard(card=name, reason=reason, command=f"{command} --json {'-'.join(words) or 'run'}.json")
