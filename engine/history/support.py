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
    """How far a result's code may be behind the newest before the result is stale."""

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
    """The contents of SUPPORTED_GPUS.md. Users' templates read these fields, and those of the rows."""

    project: str
    rows: list[SupportRow]
    hardware_checks: list[SupportRow]  # of gate's bundled kernels
    wanted: list[WantedCard]
    broken_build: str = ""  # the newest commit that was tried, if it does not build
    site_url: str = ""  # where the project's pages are published


def support(
    history: History, project: str, wanted: Sequence[str], staleness: Staleness, *, timed: bool = False
) -> Support:
    """With `timed`, volunteers are asked for benchmarks as well as tests."""
    configs = [c for c in history.configs if c.kind != "unplaced" and (c.bundled or c.project == project)]
    statuses = [status for config in configs if (status := latest(history, config))]
    rows = _rows([status for status in statuses if not status.bundled], staleness)
    checks = _rows([status for status in statuses if status.bundled], staleness)
    asked = {cards.resolve(name).name.lower(): name for name in reversed(wanted)}
    missing = [card for name in sorted(asked.values()) if (card := _wanted(name, rows, checks, timed=timed))]
    broken = _broken_build(history, project, statuses)
    return Support(project=project, rows=rows, hardware_checks=checks, wanted=missing, broken_build=broken)


def _broken_build(history: History, project: str, tested: Sequence[ConfigStatus]) -> str:
    """A failed build reaches no card, so each card's row would go on showing the last commit that built."""
    newest = max((status.code.rank for status in tested if not status.bundled), default=-1)
    builds = (latest(history, c) for c in history.configs if (c.project, c.backend) == (project, BUILD))
    broken = [build.code for build in builds if build and build.status == "fail" and build.code.rank > newest]
    return max(broken, key=lambda code: code.rank).label if broken else ""


def _rows(statuses: Sequence[ConfigStatus], staleness: Staleness) -> list[SupportRow]:
    newest = max((status.code for status in statuses), key=lambda code: code.rank, default=None)
    groups: dict[tuple[EntryKind, str, str, str, bool], list[ConfigStatus]] = {}
    for status in statuses:
        stale = staleness.applies(status.code, newest or status.code)
        groups.setdefault((status.kind, status.card, status.backend, status.source, stale), []).append(status)
    rows = {key: _row(groups[key], stale=key[-1]) for key in sorted(groups)}
    answered = {key[:-1] for key, row in rows.items() if not row.stale and row.status in DECIDED}
    ran = {(r.architecture, r.backend) for key, r in rows.items() if r.kind == "gpu" and key[:-1] in answered}
    # A stale row gives way to a fresh one, and a compile check to a test on a card. A failure always stays.
    replaced = {key for key, row in rows.items() if row.stale and key[:-1] in answered}
    replaced |= {key for key, r in rows.items() if r.kind == "compiled" and (r.card, r.backend) in ran}
    return [row for key, row in rows.items() if row.status == "fail" or key not in replaced]


def _row(group: Sequence[ConfigStatus], *, stale: bool) -> SupportRow:
    """The row shows the worst status of the card's drivers, and its reason says where each was seen."""
    group = sorted(group, key=lambda s: (parse_version(s.stack.driver_version) or (), s.driver, s.setting))
    group = [s for s in group if s.status != "untested"] or group
    worst = min(group, key=lambda s: (STATUSES.index(s.status), -s.code.rank, bool(s.setting)))
    named = max(group, key=lambda s: (bool(s.architecture), s.last_run_at))
    return SupportRow(
        card=worst.card,
        kind=worst.kind,
        backend=worst.backend,
        architecture=named.architecture,
        drivers=list(dict.fromkeys(s.driver for s in group)),
        status=worst.status,
        reason=_reason(worst, group),
        commit=worst.code.label,
        date=worst.last_run_at.date().isoformat(),
        source=worst.source,
        can_run=any(s.can_run for s in group),
        benchmarks_only=any(s.benchmarks_only for s in group),
        stale=stale,
    )


def _reason(worst: ConfigStatus, group: Sequence[ConfigStatus]) -> str:
    plain_drivers = {config.driver for config in group if not config.setting}
    others = []
    for config in group:
        # A pass under a variable adds nothing to a result without it, whose own reason says if it helps.
        if config.setting and config.status == "pass" and config.driver in plain_drivers:
            continue
        if (config.status, config.code, config.setting) != (worst.status, worst.code, worst.setting):
            others.append(" ".join([config.status, *_where(config, group), "at", config.code.label]))
    where = " ".join(_where(worst, group)) if others or worst.setting else ""
    first = f"{where}: {worst.reason}" if where and worst.reason else where or worst.reason
    return "; ".join([first, *others] if first else others)


def _where(config: ConfigStatus, group: Iterable[ConfigStatus]) -> list[str]:
    """The words that tell a configuration from the others of its card."""
    words = ["on", config.driver] if any(other.driver != config.driver for other in group) else []
    return [*words, "with", *config.setting] if config.setting else words


def _wanted(
    name: str, rows: Sequence[SupportRow], checks: Sequence[SupportRow], *, timed: bool
) -> WantedCard | None:
    def of_card(candidates: Sequence[SupportRow]) -> list[SupportRow]:
        names = cards.matching(name, (row.card for row in candidates if row.kind != "compiled"))
        return [row for row in candidates if row.card in names]

    decided = [row for row in of_card(rows) if row.status in DECIDED]
    if timed and not any(row.status in DECIDED for row in rows):  # a project may have no tests at all
        decided = [row for row in of_card(rows) if row.source == "measured" and row.benchmarks_only]
    if any(not row.stale for row in decided):
        return None
    if decided:
        reason = "its results are stale"
    elif of_card(rows):
        reason = "no complete test run"
    else:
        reason = "only gate's own kernels have run" if of_card(checks) else "no results"
    words = "".join(c if c.isascii() and c.isalnum() else " " for c in name.lower()).split()
    command = "gate compare HEAD HEAD" if timed else "gate run"
    return WantedCard(card=name, reason=reason, command=f"{command} --json {'-'.join(words) or 'run'}.json")
