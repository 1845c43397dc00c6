"""What reports ask of the database."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from sqlalchemy import Column, ColumnElement, Connection, Select, Text, bindparam, cast, func, select, true

from gate.db.connection import Database
from gate.db.tables import benchmarks, entries, facts, results, runs
from gate.engine.history.entries import ConfigKey, Entry, History, config_key_of, in_order
from gate.engine.history.facts import WRONG, CodeSummary, JudgedTests, OutcomeSummary, SetupSummary
from gate.engine.history.names import CardNames
from gate.engine.history.timeline import Ancestry, Revision, Seen, place_in_time
from gate.engine.records import Record, Result
from gate.engine.records.timings import Benchmark

Fact = TypeVar("Fact", bound=Record)
Git = Callable[[Collection[str]], Ancestry]  # what a repository knows, given the recorded commits


def recorded_cards(database: Database) -> list[str]:
    with database.reading() as connection:
        setups = _facts(connection, SetupSummary, select(entries.c.setup)).values()
    return sorted({setup.stack.card for setup in setups if not setup.compiled})


@contextmanager
def history(
    database: Database,
    git: Git = lambda _: Ancestry(),
    *,
    cards: Collection[str] | None = None,
    repository: str | None = None,
) -> Iterator[History]:
    """All that is recorded, or that of the cards which have had one of these names.

    With `repository`, no other repository's run is read.
    """
    own = (
        true()
        if repository is None
        else entries.c.run.in_(select(runs.c.id).where(of_repository(repository)))
    )
    with database.reading() as connection:
        spans = _spans(connection, entries.c.setup, SetupSummary, own)
        names = CardNames((setup, first_s) for setup, first_s, _ in spans.values())
        setups = {number: setup for number, (setup, _, _) in spans.items()}
        wanted: ColumnElement[bool] = true()
        if cards is not None:
            chosen = {names.of(setup) for setup in setups.values() if setup.stack.card in cards}
            wanted = _among(entries.c.setup, (n for n, setup in setups.items() if names.of(setup) in chosen))
        project, points = _timeline(connection, git, own)
        places: dict[ConfigKey, list[Entry]] = {}
        for group in _entries(connection, wanted & own, setups, points):
            setup = group[0].setup
            places.setdefault(config_key_of(setup, names.of(setup), group[0].point), []).extend(group)
        ordered = {place: in_order(places[place]) for place in sorted(places)}
        yield History(project, ordered, _StoredDetails(connection), names)


def of_repository(name: str) -> ColumnElement[bool]:
    """Selects its runs. GitHub ignores letter case in names, and so do people's remotes."""
    return func.lower(runs.c.repository) == name.lower()


def _timeline(connection: Connection, git: Git, own: ColumnElement[bool]) -> tuple[str, dict[int, Revision]]:
    spans = _spans(connection, entries.c.revision, CodeSummary, own)
    seen = {number: Seen(*span) for number, span in spans.items()}
    revisions = [one.revision for one in seen.values()]
    ancestry = git({revision.commit for revision in revisions if revision.commit})
    named = {revision.repository for revision in revisions if revision.repository and not revision.bundled}
    project = ancestry.repository or (named.pop() if len(named) == 1 else "")
    return project, place_in_time(seen, ancestry, project)


def _entries(
    connection: Connection,
    wanted: ColumnElement[bool],
    setups: dict[int, SetupSummary],
    points: dict[int, Revision],
) -> Iterable[list[Entry]]:
    """In groups that share a place."""
    summaries = _facts(connection, OutcomeSummary, select(entries.c.summary).where(wanted))
    columns = entries.c["revision", "started_s", "run", "setup", "summary", "cases", "roster", "run_device"]
    groups: dict[object, list[Entry]] = {}
    rows = connection.execute(select(*columns).where(wanted)).all()
    for revision, started_s, run, setup, summary, cases, roster, device in rows:
        point = points[revision]
        entry = Entry(point, started_s, run, setups[setup], summaries[summary], cases, roster, device)
        groups.setdefault((setup, point.project, not point.bundled), []).append(entry)
    return groups.values()


def _facts(connection: Connection, kind: type[Fact], numbers: Select[int]) -> dict[int, Fact]:
    rows = connection.execute(select(facts.c.number, facts.c.record).where(facts.c.number.in_(numbers)))
    return {number: kind.model_validate_json(record) for number, record in rows.all()}


def _spans(
    connection: Connection, column: Column[int], kind: type[Fact], own: ColumnElement[bool]
) -> dict[int, tuple[Fact, float, float]]:
    """Each fact of one kind, with the times of its first and last runs."""
    first, last = (
        func.min(entries.c.started_s).label("first_s"),
        func.max(entries.c.started_s).label("last_s"),
    )
    spans = select(column.label("fact"), first, last).where(own).group_by(column).subquery()
    rows = connection.execute(select(facts.c.record, spans).join(spans, spans.c.fact == facts.c.number))
    return {
        number: (kind.model_validate_json(record), start, end) for record, number, start, end in rows.all()
    }


def _among(column: Column[int], numbers: Iterable[int | None]) -> ColumnElement[bool]:
    """The numbers are written into the statement, since databases limit its parameters."""
    listed = sorted({number for number in numbers if number is not None})
    return column.in_(bindparam(None, listed, expanding=True, literal_execute=True))


class _StoredDetails:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._rosters: dict[int, JudgedTests] = {}

    def judged(self, entry: Entry) -> Mapping[str, list[str]]:
        if entry.roster not in self._rosters:
            record = self._connection.execute(select(facts.c.record).where(facts.c.number == entry.roster))
            self._rosters[entry.roster] = JudgedTests.model_validate_json(record.scalar_one())
        return self._rosters[entry.roster].judged

    def failures(self, entries: Iterable[Entry]) -> Mapping[tuple[int | None, str], Result]:
        wanted = _among(results.c.run_device, (entry.device for entry in entries))
        query = select(results.c.run_device, results.c.record).where(wanted, results.c.outcome.in_(WRONG))
        rows = self._connection.execute(query.order_by(results.c.position))
        found = ((device, Result.model_validate(record)) for device, record in rows)
        return {(device, result.test): result for device, result in found}

    def benchmarks(self, entries: Iterable[Entry]) -> Mapping[int | None, list[Benchmark]]:
        cells: dict[int | None, list[Benchmark]] = {entry.device: [] for entry in entries}
        query = select(benchmarks.c.run_device, cast(benchmarks.c.record, Text))
        query = query.where(_among(benchmarks.c.run_device, cells)).order_by(benchmarks.c.position)
        for device, record in self._connection.execute(query).all():
            cells[device].append(Benchmark.model_validate_json(record))
        return cells
