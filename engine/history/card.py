"""All that the record says of one card."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from heapq import nlargest
from typing import Literal

from gate.engine.history.entries import ConfigKey, Entry, History, by_point, on_line
from gate.engine.history.status import (
    CodeVersion,
    ConfigStatus,
    FailureSpan,
    at_point,
    failure_spans,
    last_good,
    moment,
    statuses,
    version_of,
    workarounds,
)
from gate.engine.history.trends import Trend, differences, trends
from gate.engine.records import FAILING, Record, Result, Stack

MAX_COMMITS = 30
MAX_FIXED = 50


class CardFailure(Record):
    bundled: bool
    project: str
    source: str
    stack: Stack
    setting: list[str]
    state: Literal["open", "fixed", "no longer runs"]
    last_good: CodeVersion | None
    first_bad: CodeVersion
    last_bad: CodeVersion
    fixed_in: CodeVersion | None
    passes_only: list[str]  # such as "with X=1"
    run: str
    result: Result  # at last_bad


class StackSpan(Record):
    stack: Stack
    source: str
    first_run_at: datetime
    last_run_at: datetime
    runs: int
    failing_runs: int
    changes: list[str]  # from the backend's stack before it


class CardReport(Record):
    card: str
    project: str  # the repository here
    drivers: list[ConfigStatus]  # the status of each backend, driver and setting
    open_failures: list[CardFailure]  # on the main branch
    fixed_failures: list[CardFailure]  # the newest
    unmerged_failures: list[CardFailure]  # of the newest work that is not on the main branch
    stacks: list[StackSpan]  # oldest first
    commits: list[ConfigStatus]  # the newest, newest first
    benchmarks: list[Trend]
    older_fixed_failures: int
    older_commits: int


def card_reports(history: History, commit: str | None = None) -> Iterator[CardReport]:
    tested = {place: entries for place, entries in history.places.items() if place.kind != "compiled"}
    for card in sorted({place.card for place in tested}):
        places = {place: entries for place, entries in tested.items() if place.card == card}
        own = replace(history, places=places)
        if rows := list(statuses(own, commit)):
            yield _report(own, rows, commit)


def _report(history: History, rows: list[ConfigStatus], commit: str | None) -> CardReport:
    ranks = {row.code.rank for row in rows} if commit else set()
    found = list(_episodes(history, {"", *(row.code.line for row in rows)}, ranks))
    fixed = [(place, one) for place, one in found if one.fixed and not one.last.point.line]
    shown = nlargest(MAX_FIXED, fixed, key=lambda pair: pair[1].last.point.rank)
    groups = [
        (place, group)
        for place, entries in history.places.items()
        for group in by_point(entries)
        if not commit or group[0].point.rank in ranks
    ]
    newest = nlargest(MAX_COMMITS, groups, key=lambda pair: pair[1][0].point.rank)
    return CardReport(
        card=rows[0].card,
        project=history.project,
        drivers=rows,
        open_failures=_spans(history, [(p, e) for p, e in found if not (e.fixed or e.last.point.line)]),
        fixed_failures=_spans(history, shown),
        unmerged_failures=_spans(history, [(p, e) for p, e in found if e.last.point.line]),
        stacks=_stacks([entry for entries in history.places.values() for entry in entries]),
        commits=[at_point(history, place, group) for place, group in newest],
        benchmarks=trends(history, until=max(ranks, default=None)),
        older_fixed_failures=len(fixed) - len(shown),
        older_commits=len(groups) - len(newest),
    )


def _episodes(history: History, lines: set[str], ranks: set[int]) -> Iterator[tuple[ConfigKey, FailureSpan]]:
    """With `ranks`, only of the tests that failed at that code."""
    for place, entries in history.places.items():
        there = [entry for entry in entries if entry.point.rank in ranks]
        for line in sorted(lines):
            for one in failure_spans(on_line(entries, line), history.details):
                spanned = (e for e in there if one.first.point.rank <= e.point.rank <= one.last.point.rank)
                if not ranks or any(one.test in entry.summary.failing for entry in spanned):
                    yield place, one


def _spans(history: History, found: Sequence[tuple[ConfigKey, FailureSpan]]) -> list[CardFailure]:
    results = history.details.failures(episode.last for _, episode in found)
    ordered = sorted(found, key=lambda pair: (-pair[1].last.point.rank, pair[1].test, pair[0]))
    return [_span(history, place, one, results[one.last.device, one.test]) for place, one in ordered]


def _span(history: History, place: ConfigKey, episode: FailureSpan, result: Result) -> CardFailure:
    good = last_good(episode, history.places[place], history.details)
    return CardFailure(
        **place._asdict(),
        stack=episode.last.setup.stack,
        state="fixed" if episode.fixed else "no longer runs" if episode.dropped else "open",
        last_good=version_of(good.point) if good else None,
        first_bad=version_of(episode.first.point),
        last_bad=version_of(episode.last.point),
        fixed_in=version_of(episode.fixed.point) if episode.fixed else None,
        passes_only=list(workarounds(episode, place, history)),
        run=episode.last.run,
        result=result,
    )


def _stacks(entries: Sequence[Entry]) -> list[StackSpan]:
    setups = {id(entry.setup): entry.setup for entry in entries}
    keys = {
        number: (setup.stack.backend, setup.source, setup.stack.digest) for number, setup in setups.items()
    }
    groups: dict[tuple[str, str, str], list[Entry]] = {}
    for entry in sorted(entries, key=lambda e: (e.started_s, e.point.rank, len(e.setup.stack.env), e.run)):
        groups.setdefault(keys[id(entry.setup)], []).append(entry)
    spans, previous = [], dict[tuple[str, str], Stack]()
    for (backend, source, _), group in groups.items():
        stack = group[0].setup.stack
        span = StackSpan(
            stack=stack,
            source=source,
            first_run_at=moment(group[0].started_s),
            last_run_at=moment(group[-1].started_s),
            runs=len({entry.run for entry in group}),
            failing_runs=len({entry.run for entry in group if FAILING & entry.summary.outcomes.keys()}),
            changes=differences(previous.get((backend, source), stack), stack),
        )
        spans.append(span)
        previous[backend, source] = stack
    return spans
