"""One card's history, for `gate report --card`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from heapq import nlargest
from typing import Literal

from gate.engine.history.entries import ConfigKey, Entry, History, by_revision, on_line
from gate.engine.history.status import (
    CodeVersion,
    ConfigStatus,
    FailureSpan,
    at_revision,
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
    """One test's failure in one configuration, from its first bad commit to its fix."""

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
    """The period in which a card ran one stack."""

    stack: Stack
    source: str
    first_run_at: datetime
    last_run_at: datetime
    runs: int
    failing_runs: int
    changes: list[str]  # from the backend's stack before it


class CardReport(Record):
    card: str
    project: str  # the local repository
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
    tested = {config: entries for config, entries in history.configs.items() if config.kind != "compiled"}
    for card in sorted({config.card for config in tested}):
        of_card = replace(history, configs={key: tested[key] for key in tested if key.card == card})
        if rows := list(statuses(of_card, commit)):
            yield _report(of_card, rows, commit)


def _report(history: History, rows: list[ConfigStatus], commit: str | None) -> CardReport:
    ranks = {row.code.rank for row in rows} if commit else set()
    spans = list(_spans(history, {"", *(row.code.line for row in rows)}, ranks))
    unmerged = [(config, span) for config, span in spans if span.last.revision.line]
    on_main = [(config, span) for config, span in spans if not span.last.revision.line]
    fixed = [(config, span) for config, span in on_main if span.fixed]
    shown = nlargest(MAX_FIXED, fixed, key=lambda pair: pair[1].last.revision.rank)
    groups = [
        (config, group)
        for config, entries in history.configs.items()
        for group in by_revision(entries)
        if not commit or group[0].revision.rank in ranks
    ]
    newest = nlargest(MAX_COMMITS, groups, key=lambda pair: pair[1][0].revision.rank)
    return CardReport(
        card=rows[0].card,
        project=history.project,
        drivers=rows,
        open_failures=_failures(history, [(config, span) for config, span in on_main if not span.fixed]),
        fixed_failures=_failures(history, shown),
        unmerged_failures=_failures(history, unmerged),
        stacks=_stacks([entry for entries in history.configs.values() for entry in entries]),
        commits=[at_revision(history, config, group) for config, group in newest],
        benchmarks=trends(history, until=max(ranks, default=None)),
        older_fixed_failures=len(fixed) - len(shown),
        older_commits=len(groups) - len(newest),
    )


def _spans(history: History, lines: set[str], ranks: set[int]) -> Iterator[tuple[ConfigKey, FailureSpan]]:
    """With `ranks`, only the spans of the tests that failed at those revisions."""
    for config, entries in history.configs.items():
        there = [entry for entry in entries if entry.revision.rank in ranks]
        for line in sorted(lines):
            for span in failure_spans(on_line(entries, line), history.details):
                first, last = span.first.revision.rank, span.last.revision.rank
                spanned = (entry for entry in there if first <= entry.revision.rank <= last)
                if not ranks or any(span.test in entry.summary.failing for entry in spanned):
                    yield config, span


def _failures(history: History, spans: Sequence[tuple[ConfigKey, FailureSpan]]) -> list[CardFailure]:
    results = history.details.failures(span.last for _, span in spans)
    ordered = sorted(spans, key=lambda pair: (-pair[1].last.revision.rank, pair[1].test, pair[0]))
    return [_failure(history, config, span, results[span.last.device, span.test]) for config, span in ordered]


def _failure(history: History, config: ConfigKey, span: FailureSpan, result: Result) -> CardFailure:
    good = last_good(span, history.configs[config], history.details)
    return CardFailure(
        **config._asdict(),
        stack=span.last.setup.stack,
        state="fixed" if span.fixed else "no longer runs" if span.dropped else "open",
        last_good=version_of(good.revision) if good else None,
        first_bad=version_of(span.first.revision),
        last_bad=version_of(span.last.revision),
        fixed_in=version_of(span.fixed.revision) if span.fixed else None,
        passes_only=list(workarounds(span, config, history)),
        run=span.last.run,
        result=result,
    )


def _stacks(entries: Sequence[Entry]) -> list[StackSpan]:
    setups = {id(entry.setup): entry.setup for entry in entries}
    # Entries share their setups, so this hashes each stack once.
    keys = {key: (setup.stack.backend, setup.source, setup.stack.digest) for key, setup in setups.items()}
    groups: dict[tuple[str, str, str], list[Entry]] = {}
    for entry in sorted(entries, key=lambda e: (e.started_s, e.revision.rank, len(e.setup.stack.env), e.run)):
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
