"""The status of a configuration, and when each of its tests began and ceased to fail."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from math import inf
from typing import Literal, get_args

from gate.engine.history.entries import (
    ConfigKey,
    Details,
    Entry,
    EntryKind,
    History,
    by_revision,
    on_line,
    passed,
)
from gate.engine.history.summary import shortened
from gate.engine.history.timeline import Revision
from gate.engine.records import BUILD, FAILING, JUDGED, Outcome, Record, Stack
from gate.engine.records.status import CUT_SHORT, decisive, precedence
from gate.engine.text import counted, listed

ConfigState = Literal[
    "fail", "known_failure", "pass", "unsupported", "error", "incomplete", "partial", "untested"
]
STATUSES: tuple[ConfigState, ...] = get_args(ConfigState)  # of several, a report shows the first
DECIDED = STATUSES[:4]
MAX_NAMED = 4


@dataclass(slots=True)
class FailureSpan:
    """An unbroken stretch of failures of one test."""

    test: str
    first: Entry
    last: Entry
    fixed: Entry | None = None
    dropped: Entry | None = None  # from here on, complete runs of its suite no longer judge the test

    @property
    def outcome(self) -> Outcome:
        return self.last.summary.failing[self.test]

    @property
    def counts(self) -> bool:
        """Whether it makes the configuration's status `fail`."""
        return not (self.fixed or self.dropped) and self.outcome in FAILING


def unfixed_spans(entries: Sequence[Entry], details: Details) -> list[FailureSpan]:
    """The spans that are not fixed. For speed, this skips the tests that the newest complete run passed."""
    newest = next((e for e in reversed(entries) if e.is_complete and e.summary.outcomes), entries[-1])
    suspects: set[str] = set()
    for entry in entries:
        if failing := entry.summary.failing:
            judged = details.judged(newest) if newest.supersedes(entry) else ()
            suspects.update(test for test in failing if test not in judged)
    return [span for span in failure_spans(entries, details, only=suspects) if not span.fixed]


def failure_spans(
    entries: Sequence[Entry], details: Details, *, only: Container[str] | None = None
) -> list[FailureSpan]:
    """`entries` are those of one configuration and branch, oldest first."""
    spans: list[FailureSpan] = []
    unfixed: dict[str, FailureSpan] = {}
    for group in by_revision(entries):
        failing = _failing(group, only)
        for test in unfixed.keys() - failing.keys():
            _follow(unfixed[test], group, details)
            if unfixed[test].fixed:
                del unfixed[test]
        for test, entry in failing.items():
            if span := unfixed.get(test):
                span.last, span.dropped = entry, None
            else:
                unfixed[test] = FailureSpan(test, entry, entry)
                spans.append(unfixed[test])
    return spans


def _failing(group: Sequence[Entry], only: Container[str] | None) -> dict[str, Entry]:
    """For each test, the newest of the entries whose failure counts."""
    return decisive(
        (test, outcome, entry)
        for entry in reversed(group)
        for test, outcome in entry.summary.failing.items()
        if only is None or test in only
    )


def _follow(span: FailureSpan, group: Sequence[Entry], details: Details) -> None:
    """Mark the span as fixed or dropped, if these newer runs show that."""
    for entry in group:
        built = span.test == BUILD and "pass" in entry.summary.outcomes
        passes = built or span.test in details.judged(entry)
        is_gone = not passes and not span.dropped and _repeats(entry, span.last)
        if (passes or is_gone) and entry.supersedes(span.last) and entry.supersedes(span.first):
            if passes:
                span.fixed, span.dropped = entry, None
                return
            span.dropped = entry


def _repeats(entry: Entry, earlier: Entry) -> bool:
    """Whether it would have judged the earlier one's tests, had they still been there to run."""
    setup, outcomes = entry.setup, entry.summary.outcomes
    same_suite = (setup.suite, setup.via) == (earlier.setup.suite, earlier.setup.via)
    ran = bool(outcomes) and "skipped" not in outcomes
    # Imported output may be an excerpt.
    return same_suite and ran and entry.is_complete and setup.source == "measured"


def last_good(span: FailureSpan, entries: Sequence[Entry], details: Details) -> Entry | None:
    first = span.first.revision
    before = entries[: bisect_left(entries, first.rank, key=lambda entry: entry.revision.rank)]
    lines = ("", first.line)
    earlier = (e for e in reversed(before) if e.revision.line in lines and first.follows(e.revision))
    passes = (passed(span.test, group, details) for group in by_revision(earlier))
    return next(filter(None, passes), None)


def workarounds(span: FailureSpan, config: ConfigKey, history: History) -> Iterator[str]:
    """Other settings under which the failing code passed, such as "with X=1"."""
    first, last = span.first.revision, span.last.revision
    for other, entries in history.configs.items():
        if other.setting == config.setting or other._replace(setting=config.setting) != config:
            continue
        # Newer code counts too, unless it has also run here.
        end = inf if on_line(history.configs[config], last.line)[-1].revision is last else last.rank
        during = [e for e in on_line(entries, last.line) if first.rank <= e.revision.rank <= end]
        if passed(span.test, during, history.details):
            added = [part for part in other.setting if part not in config.setting]
            removed = [part for part in config.setting if part not in other.setting]
            yield f"with {' '.join(added)}" if added else f"without {' '.join(removed)}"


class CodeVersion(Record):
    """A revision, as reports show it."""

    label: str
    commit: str | None
    line: str  # empty for the main branch; else such as "PR 27"
    made_at: datetime  # its first run, where git does not say
    rank: int
    depth: int | None


class ConfigStatus(Record):
    """The status of one configuration at one revision: a row of `gate report`."""

    bundled: bool
    project: str
    kind: EntryKind
    card: str
    backend: str
    driver: str
    source: str
    setting: list[str]
    stack: Stack
    architecture: str  # the card's first, which may not be the stack's
    code: CodeVersion
    status: ConfigState
    reason: str
    can_run: bool  # false if nothing is supported, or the project does not build
    whole: bool  # a run of this code left none of the project's tests out here
    benchmarks_only: bool  # a complete run timed the project here, and had no test to run
    outcomes: dict[Outcome, int]  # these three are of the representative run
    cases: int
    variants: dict[str, int]  # how many tests took each code path
    runs: list[str]
    last_run_at: datetime


def version_of(revision: Revision) -> CodeVersion:
    commit = revision.commit
    label = commit[:7] if commit and len(commit) in (40, 64) else commit
    if revision.bundled:
        label = f"gate {revision.bundled}"
    return CodeVersion(
        label=(label or "no commit") + (f" ({revision.line})" if revision.line else ""),
        commit=commit,
        line=revision.line,
        made_at=moment(revision.time_s),
        rank=revision.rank,
        depth=revision.depth,
    )


def moment(time_s: float) -> datetime:
    return datetime.fromtimestamp(time_s, UTC)


def status(entries: Sequence[Entry]) -> ConfigState:
    """The status that the runs of one revision give one configuration."""
    seen = {outcome for entry in entries for outcome in entry.summary.outcomes}
    worst = max(seen, key=precedence, default=None)
    if worst in FAILING:
        return "fail"
    of_complete_runs = outcomes_of(_of_complete_runs(entries)).keys()
    if of_complete_runs & JUDGED:
        return "known_failure" if worst == "known_failure" else "pass"
    if "unsupported" in of_complete_runs:
        return "unsupported"
    if any(entry.has_gap("errors") for entry in entries):
        return "error"
    if any(entry.has_gap(*CUT_SHORT) for entry in entries):
        return "incomplete"
    return "partial" if seen - {"skipped"} else "untested"


def _of_complete_runs(entries: Sequence[Entry]) -> list[Entry]:
    flawed = {entry.run for entry in entries if not entry.is_complete}
    return [entry for entry in entries if entry.run not in flawed]


def latest(history: History, config: ConfigKey, line: str = "") -> ConfigStatus | None:
    """The current status. It comes from the open failures if there are any.

    Otherwise it comes from the newest complete run, or failing that from the newest run.
    """
    entries = on_line(history.configs[config], line)
    if not entries:
        return None
    unfixed = unfixed_spans(entries, history.details)
    notes = []
    # A kernel that does not compile for an architecture is properly fixed by declaring what it needs.
    if config.kind != "compiled" and (dropped := sorted(span.test for span in unfixed if span.dropped)):
        tests = listed(dropped, most=MAX_NAMED)
        notes.append(f"{counted(len(dropped), 'test')} stopped running while failing: {tests}")
    if failing := [span for span in unfixed if span.counts]:
        revision = max((span.last.revision for span in failing), key=lambda revision: revision.rank)
        return _config_status(history, config, [e for e in entries if e.revision is revision], failing, notes)
    tested = [entry for entry in entries if entry.summary.outcomes or entry.has_gap(*CUT_SHORT)] or entries
    newest = next(by_revision(reversed(tested)))
    complete = next((group for group in by_revision(reversed(tested)) if status(group) in DECIDED), newest)
    if status(complete) == "fail":  # each of its failures has passed since, but in no complete run
        complete = newest
    if complete[0].revision is not newest[0].revision:
        notes.append(f"the newer run at {version_of(newest[0].revision).label} is {status(newest)}")
    return _config_status(history, config, complete[::-1], [], notes)


def at_revision(history: History, config: ConfigKey, group: Sequence[Entry]) -> ConfigStatus:
    """The status from the runs of one revision alone."""
    failing = [span for span in failure_spans(group, history.details) if span.counts]
    return _config_status(history, config, group, failing, [])


def statuses(history: History, commit: str | None = None) -> Iterator[ConfigStatus]:
    """Each configuration at one commit. By default, its latest on main and any newer unmerged work."""
    for config, entries in history.configs.items():
        if commit:
            groups = by_revision(entry for entry in entries if entry.revision.is_at(commit))
            yield from (at_revision(history, config, group) for group in groups)
        else:
            lines = dict.fromkeys(["", entries[-1].revision.line])
            yield from filter(None, (latest(history, config, line) for line in lines))


def representative(group: Sequence[Entry]) -> list[Entry]:
    """The entries of the one run that best shows the group's status."""
    runs: dict[str, list[Entry]] = {}
    for entry in reversed(group):
        runs.setdefault(entry.run, []).append(entry)
    overall = status(group)
    return max(runs.values(), key=lambda run: (status(run) == overall, outcomes_of(run).total()))


def outcomes_of(entries: Sequence[Entry]) -> Counter[Outcome]:
    return sum((Counter(entry.summary.outcomes) for entry in entries), Counter())


def _config_status(
    history: History, config: ConfigKey, group: Sequence[Entry], failing: list[FailureSpan], notes: list[str]
) -> ConfigStatus:
    state, run = status(group), representative(group)
    outcomes = outcomes_of(run)
    unbuilt = [span.test for span in failing] == [BUILD] and "pass" not in outcomes
    variants = Counter(v for entry in run for names in history.details.judged(entry).values() for v in names)
    reasons = _failures(history, config, failing) if failing else _reasons(run, outcomes)
    return ConfigStatus(
        **config._asdict(),
        stack=run[0].setup.stack,
        architecture=history.names.architecture(run[0].setup),
        code=version_of(run[0].revision),
        status=state,
        reason="; ".join([*reasons, *notes]),
        can_run=not unbuilt and state != "unsupported",
        whole=any(entry.summary.outcomes for entry in _of_complete_runs(group)),
        benchmarks_only=not outcomes and any(entry.summary.timed for entry in _of_complete_runs(group)),
        outcomes=dict(sorted(outcomes.items())),
        cases=sum(entry.cases for entry in run),
        variants=dict(sorted(variants.items())),
        runs=list(dict.fromkeys(entry.run for entry in group)),
        last_run_at=moment(run[0].started_s),
    )


def _failures(history: History, config: ConfigKey, failing: Sequence[FailureSpan]) -> list[str]:
    failing = sorted(failing, key=lambda span: span.test)
    first = failing[0]
    result = history.details.failures([first.last]).get((first.last.device, first.test))
    why = shortened(result.reason or "") if result else first.last.summary.reasons.get("fail", [""])[0]
    if [span.test for span in failing] == [BUILD]:
        return [f"the build fails: {why}"]
    shared = set(workarounds(first, config, history))
    if shared:
        shared.intersection_update(*(workarounds(span, config, history) for span in failing[1:]))
    more = f" and {len(failing) - 1} more" if len(failing) > 1 else ""
    return [f"{first.test} ({why}){more}", *(f"passes only {how}" for how in sorted(shared))]


def _reasons(run: Sequence[Entry], outcomes: Counter[Outcome]) -> list[str]:
    """What to say of a run that has no open failure: its gaps, and the tests that it did not judge."""
    gaps = (gap for entry in run for gap in entry.summary.gaps)
    # Its own errors are given below, with their causes.
    reasons = list(dict.fromkeys(g.message for g in gaps if g.kind != "errors" or not outcomes["error"]))
    if not outcomes and any(entry.summary.timed for entry in run):
        reasons.append("benchmarks only")
    if known := sorted(test for entry in run for test in entry.summary.failing):
        reasons.append(f"known to fail: {listed(known, most=MAX_NAMED)}")
    for outcome in ("error", "unsupported", "skipped"):
        if causes := sorted({why for entry in run for why in entry.summary.reasons.get(outcome, ())}):
            share = "" if len(outcomes) == 1 else f"{outcomes[outcome]} {outcome}: "
            reasons.append(share + ", or ".join(causes))  # a cause may have commas of its own
    if left_out := sum(entry.summary.left_out for entry in run):
        reasons.append(f"{counted(left_out, 'case')} too large for its memory")
    return reasons
