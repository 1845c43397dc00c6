"""Queries: history for reports, acceptances and margins, and results for `gate bisect drivers`."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime, timedelta
from threading import Lock
from typing import TypeVar

from cachetools import LRUCache, cached
from sqlalchemy import (
    Column,
    ColumnElement,
    Connection,
    Select,
    Text,
    bindparam,
    case,
    cast,
    func,
    select,
    true,
)

from gate.db.connection import Database
from gate.db.rows import load_in
from gate.db.server import commits, repositories
from gate.db.tables import benchmarks, entries, facts, results, run_devices, runs, stacks
from gate.engine.bisect.attributes import UNKNOWN, Observation
from gate.engine.history.entries import CardNames, ConfigKey, Entry, History, config_key_of, in_order
from gate.engine.history.summary import WRONG, CodeSummary, JudgedTests, OutcomeSummary, SetupSummary, code_of
from gate.engine.history.timeline import Ancestry, Revision, SeenCode, order_revisions
from gate.engine.records import BUILD, JUDGED, Record, Result, Run, Stack
from gate.engine.records.benchmark import Benchmark
from gate.engine.records.comparison import CALIBRATION_ID
from gate.engine.records.drift import DRIFT_ID
from gate.engine.records.status import decisive
from gate.engine.selection import Matcher
from gate.engine.text import masked

MAX_TESTS = 50
MAX_CACHED_FACTS = 10_000
MAX_DRIFT_RUNS = 100
DRIFT_ROUND = timedelta(days=6)  # a card that was not checked in it has probably gone

Fact = TypeVar("Fact", bound=Record)
Git = Callable[[Collection[str]], Ancestry]  # what a repository knows, given the recorded commits


def recorded_cards(database: Database) -> list[str]:
    with database.reading() as connection:
        return cards_in(connection)


def cards_in(connection: Connection, repository: str | None = None) -> list[str]:
    numbers = select(entries.c.setup).where(_scope(connection, repository)).distinct()
    setups = _facts(connection, SetupSummary, numbers).values()
    return sorted({setup.stack.card for setup in setups if not setup.compiled})


@contextmanager
def history(
    database: Database,
    git: Git = lambda _: Ancestry(),
    *,
    cards: Collection[str] | None = None,
    repository: str | None = None,
) -> Iterator[History]:
    with database.reading() as connection:
        yield history_in(connection, git, cards=cards, repository=repository)


def history_in(
    connection: Connection, git: Git, *, cards: Collection[str] | None = None, repository: str | None = None
) -> History:
    """All that is recorded, or that of the cards which have had one of these names.

    With `repository`, no other repository's run is read.
    """
    scope = _scope(connection, repository)
    spans = _spans(connection, entries.c.setup, SetupSummary, scope)
    names = CardNames((setup, first_s) for setup, first_s, _ in spans.values())
    setups = {number: setup for number, (setup, _, _) in spans.items()}
    wanted: ColumnElement[bool] = true()
    if cards is not None:
        chosen = {names.of(setup) for setup in setups.values() if setup.stack.card in cards}
        wanted = _among(entries.c.setup, (n for n, setup in setups.items() if names.of(setup) in chosen))
    seen = {
        n: SeenCode(*span) for n, span in _spans(connection, entries.c.revision, CodeSummary, scope).items()
    }
    project, revisions = _ordered(connection, git, seen)
    configs: dict[ConfigKey, list[Entry]] = {}
    for group in _entries(connection, wanted & scope, setups, revisions):
        setup = group[0].setup
        configs.setdefault(config_key_of(setup, names.of(setup), group[0].revision), []).extend(group)
    ordered = {config: in_order(configs[config]) for config in sorted(configs)}
    codes = [(seen[number], revisions[number]) for number in sorted(seen)]
    return History(project, ordered, _StoredDetails(connection), names, codes)


def repositories_in(connection: Connection) -> list[str]:
    """Those that have runs, and then those that are served."""
    named = connection.scalars(select(runs.c.repository).distinct().order_by(runs.c.repository))
    return [*named, *(row.name for row in repositories.all_repositories(connection))]


def of_repository(name: str) -> ColumnElement[bool]:
    """Selects a repository's runs. GitHub ignores letter case in names, and so do people's remotes."""
    return func.lower(runs.c.repository) == name.lower()


def _scope(connection: Connection, repository: str | None) -> ColumnElement[bool]:
    """Selects a repository's entries."""
    if repository is None:
        return true()
    codes = _facts(connection, CodeSummary, select(entries.c.revision).distinct())
    others = [number for number, code in codes.items() if code.repository.lower() != repository.lower()]
    return _among(entries.c.revision, codes.keys() - others) if others else true()


def _ordered(connection: Connection, git: Git, seen: dict[int, SeenCode]) -> tuple[str, dict[int, Revision]]:
    """The project at hand, and the revision of each code.

    A served repository is ordered by what the server knows, even in a clone, so that reports and pages agree.
    """
    codes = [each.code for each in seen.values()]
    clone = git({code.commit for code in codes if code.commit})
    named = {
        code.repository.lower(): code.repository for code in codes if code.repository and not code.bundled
    }
    served = repositories.all_repositories(connection)
    named = {row.name: row.name for row in served} or named
    project = clone.repository or (named.popitem()[1] if len(named) == 1 else "")
    revisions: dict[int, Revision] = {}
    rest_of: tuple[Ancestry, str] = clone, project
    for row in served:
        own = {
            n: s
            for n, s in seen.items()
            if s.code.repository.lower() == row.name.lower() and not s.code.bundled
        }
        if own:
            stored = commits.ancestry(connection, row)
            revisions |= order_revisions(own, stored, row.name, first_rank=len(revisions))
        is_cloned = all(other.name.lower() != project.lower() for other in served) and any(
            each.code.commit in clone.commits for each in own.values()
        )
        if row.name.lower() == project.lower() or is_cloned:
            project, rest_of = row.name, (Ancestry(), "")
    rest = {number: seen[number] for number in seen.keys() - revisions.keys()}
    return project, revisions | order_revisions(rest, *rest_of, first_rank=len(revisions))


def _entries(
    connection: Connection,
    wanted: ColumnElement[bool],
    setups: dict[int, SetupSummary],
    revisions: dict[int, Revision],
) -> Iterable[list[Entry]]:
    """The entries, in groups that share a configuration."""
    summaries = _facts(connection, OutcomeSummary, select(entries.c.summary).where(wanted))
    columns = entries.c["revision", "started_s", "run", "setup", "summary", "cases", "roster", "run_device"]
    groups: dict[object, list[Entry]] = {}
    rows = connection.execute(select(*columns).where(wanted)).all()
    for code, started_s, run, setup, summary, cases, judged, device in rows:
        revision = revisions[code]
        entry = Entry(revision, started_s, run, setups[setup], summaries[summary], cases, judged, device)
        groups.setdefault((setup, revision.project, not revision.bundled), []).append(entry)
    return groups.values()


def _facts(connection: Connection, kind: type[Fact], numbers: Select[int]) -> dict[int, Fact]:
    rows = connection.execute(select(facts.c.number, facts.c.record).where(facts.c.number.in_(numbers)))
    return {number: _parsed(kind, record) for number, record in rows.all()}


@cached(LRUCache(MAX_CACHED_FACTS), lock=Lock())
def _parsed(kind: type[Fact], text: str) -> Fact:
    """A server reads the same facts for every page, and a record never changes."""
    return kind.model_validate_json(text)


@cached(LRUCache(MAX_CACHED_FACTS), lock=Lock())
def _judged_tests(text: str) -> Mapping[str, list[str]]:
    """Masking each of its names takes ten times as long as reading them, and is rarely needed."""
    if masked(text) != text:
        return JudgedTests.model_validate_json(text).judged
    tests: dict[str, list[str]] = json.loads(text).get("judged", {})
    return tests


def _spans(
    connection: Connection, column: Column[int], kind: type[Fact], scope: ColumnElement[bool]
) -> dict[int, tuple[Fact, float, float]]:
    """Each fact of one kind, with the times of its first and last runs."""
    first = func.min(entries.c.started_s).label("first_s")
    last = func.max(entries.c.started_s).label("last_s")
    spans = select(column.label("fact"), first, last).where(scope).group_by(column).subquery()
    rows = connection.execute(select(facts.c.record, spans).join(spans, spans.c.fact == facts.c.number))
    return {number: (_parsed(kind, text), start, end) for text, number, start, end in rows.all()}


def _among(column: Column[int], numbers: Iterable[int | None]) -> ColumnElement[bool]:
    """The numbers are written into the statement, since databases limit its parameters."""
    listed = sorted({number for number in numbers if number is not None})
    return column.in_(bindparam(None, listed, expanding=True, literal_execute=True))


class _StoredDetails:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._judged: dict[int, Mapping[str, list[str]]] = {}

    def judged(self, entry: Entry) -> Mapping[str, list[str]]:
        number = entry.judged_tests
        if number not in self._judged:
            record = self._connection.execute(select(facts.c.record).where(facts.c.number == number))
            self._judged[number] = _judged_tests(record.scalar_one())
        return self._judged[number]

    def failures(self, entries: Iterable[Entry]) -> Mapping[tuple[int | None, str], Result]:
        wanted = _among(results.c.run_device, (entry.device for entry in entries))
        query = select(results.c.run_device, results.c.record).where(wanted, results.c.outcome.in_(WRONG))
        rows = self._connection.execute(query.order_by(results.c.position))
        failures = ((device, Result.model_validate(record)) for device, record in rows)
        return {(device, result.test): result for device, result in failures}

    def benchmarks(
        self, entries: Iterable[Entry], name: str | None = None
    ) -> Mapping[int | None, list[Benchmark]]:
        by_device: dict[int | None, list[Benchmark]] = {entry.device: [] for entry in entries}
        query = select(benchmarks.c.run_device, cast(benchmarks.c.record, Text))
        query = query.where(_among(benchmarks.c.run_device, by_device)).order_by(benchmarks.c.position)
        if name is not None:
            query = query.where(benchmarks.c.name == name)
        for device, record in self._connection.execute(query).all():
            by_device[device].append(Benchmark.model_validate_json(record))
        return by_device

    def base_commits(self, entries: Iterable[Entry]) -> Mapping[str, str]:
        numbers = select(run_devices.c.run).where(_among(run_devices.c.number, (e.device for e in entries)))
        records = self._connection.scalars(select(runs.c.record).where(runs.c.number.in_(numbers)))
        return {run["id"]: run["comparison"]["base_commit"] for run in records if run.get("comparison")}


def accepted(database: Database, repository: str, commit: str) -> list[str]:
    """The -k expressions that earlier comparisons accepted for this commit."""
    query = select(runs.c.record).where(runs.c.commit == commit, runs.c.repository == repository)
    with database.reading() as connection:
        comparisons = [r.get("comparison") or {} for r in connection.scalars(query) if _is_own(r, repository)]
    return sorted({expression for c in comparisons for expression in c.get("accepted", ())})


def _is_own(record: Mapping[str, object], repository: str) -> bool:
    """A fork's run may be filed under the project, but it grants nothing there."""
    return record.get("repository", "") == repository


def margins(database: Database, repository: str) -> dict[tuple[str, str], float]:
    """The margins by card and benchmark, from the newest calibration of each."""
    # As text, since PostgreSQL cannot take a field out of JSON that holds a NUL.
    calibrations = select(runs.c.number, runs.c.record).where(
        runs.c.repository == repository, runs.c.id.startswith(CALIBRATION_ID)
    )
    query = select(stacks.c.card, benchmarks.c.record).select_from(benchmarks.join(run_devices).join(stacks))
    with database.reading() as connection:
        return {
            (card, bench["name"]): bench["margin"]
            for number, run in connection.execute(calibrations.order_by(runs.c.started_at)).all()
            if (run.get("comparison") or {}).get("calibration") and _is_own(run, repository)
            for card, bench in connection.execute(query.where(run_devices.c.run == number))
            if bench.get("verdict") == "same" and bench.get("margin")
        }


def drift_runs(
    connection: Connection, scope: ColumnElement[bool], *, limit: int
) -> list[tuple[str, datetime, frozenset[str]]]:
    """The id, the time and the cards of each of the newest runs of `gate drift`."""
    query = select(runs.c.id, runs.c.record).where(scope, runs.c.id.startswith(DRIFT_ID))
    rows = connection.execute(query.order_by(runs.c.started_at.desc(), runs.c.number.desc()).limit(limit))
    return [
        (
            run_id,
            datetime.fromisoformat(run["started_at"]),
            frozenset(d["stack"]["card"] for d in run["devices"]),
        )
        for run_id, run in rows
        if run.get("drift")
    ]


def latest_drifts(connection: Connection, scope: ColumnElement[bool]) -> list[Run]:
    """Each card's newest run of `gate drift`, within the last round of them. The worst come first."""
    listed = drift_runs(connection, scope, limit=MAX_DRIFT_RUNS)
    newest = {cards: run_id for run_id, at, cards in reversed(listed) if listed[0][1] - at < DRIFT_ROUND}
    loaded = [run for run_id in newest.values() if (run := load_in(connection, run_id, samples=False))]
    return sorted(loaded, key=lambda run: (not run.failed, not run.gaps))


def recorded_stacks(database: Database) -> dict[str, Stack]:
    with database.reading() as connection:
        rows = connection.execute(select(stacks.c.digest, stacks.c.record))
        return {digest: Stack.model_validate(record) for digest, record in rows}


def failing_tests(
    database: Database, selected: Matcher, run_ids: Collection[str] | None = None, *, commit: str = ""
) -> list[str]:
    """The selected tests that have ever failed, the most recent first."""
    query = select(results.c.test).select_from(results.join(run_devices).join(runs))
    query = query.where(results.c.outcome.in_(WRONG), _among_runs(run_ids))
    if commit:
        query = query.where(runs.c.commit.startswith(commit, autoescape=True))
    with database.reading() as connection:
        tests = connection.scalars(query.order_by(results.c.run_device.desc()))
        return list(filter(selected, dict.fromkeys(tests)))


def observations(
    database: Database, tests: list[str], known: Mapping[str, Stack], run_ids: Collection[str] | None = None
) -> dict[str, list[Observation]]:
    """Every pass and failure of these tests, in the order that they were stored."""
    failed = results.c.outcome.in_(WRONG)
    # Records are read whole: PostgreSQL cannot take a field out of JSON that holds a NUL.
    record = case((failed, results.c.record))
    query = select(results.c.test, results.c.run_device, results.c.outcome, record)
    query = query.where(results.c.test.in_(tests), results.c.outcome.in_(JUDGED))
    with database.reading() as connection:
        passes, built = _passes(connection, known, run_ids)
        rows = connection.execute(query)
        failures = decisive(((test, number), outcome, fails) for test, number, outcome, fails in rows)
    by_test: dict[str, dict[int, Observation]] = {test: {} for test in tests}
    for (test, number), fails in failures.items():
        if seen := passes.get(number):
            by_test[test][number] = replace(seen, failed=True, reason=fails["reason"]) if fails else seen
    if BUILD in by_test:  # a run records a build only when it fails
        by_test[BUILD] = {number: passes[number] for number in built} | by_test[BUILD]
    return {test: [seen[number] for number in sorted(seen)] for test, seen in by_test.items()}


def _passes(
    connection: Connection, known: Mapping[str, Stack], run_ids: Collection[str] | None
) -> tuple[dict[int, Observation], list[int]]:
    """What a pass on each device of each run would be, and the devices on which a project's code has run."""
    device = run_devices.c
    query = select(device.number, device.stack, device.uuid, device.outcomes, runs.c.record)
    query = query.select_from(run_devices.join(runs)).where(_among_runs(run_ids))
    passes, built = {}, []
    for number, stack, uuid, outcomes, record in connection.execute(query):
        if stack in known:  # unless it was stored a moment ago
            run = Run.model_validate(record | {"results": [], "devices": [], "comparison": None})
            passes[number] = Observation(
                stack=known[stack],
                failed=False,
                code=code_of(run).identity or UNKNOWN,
                committed_at=(None if run.bundled else run.committed_at) or run.started_at,
                started_at=run.started_at,
                uuid=uuid,
                reported=run.source == "reported",
            )
            if "pass" in outcomes and not run.bundled:
                built.append(number)
    return passes, built


def _among_runs(run_ids: Collection[str] | None) -> ColumnElement[bool]:
    return true() if run_ids is None else runs.c.id.in_(run_ids)
