"""The status of one place, with its reason."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Literal, get_args

from gate.engine.history.entries import ConfigKey, Entry, EntryKind, History, by_point, on_line
from gate.engine.history.facts import shortened
from gate.engine.history.failures import FailureSpan, failure_spans, unfixed_spans, workarounds
from gate.engine.history.timeline import Revision
from gate.engine.records import BUILD, FAILING, JUDGED, Outcome, Record, Stack
from gate.engine.records.status import CUT_SHORT, precedence
from gate.engine.words import counted, listed

ConfigState = Literal[
    "fail", "known_failure", "pass", "unsupported", "error", "incomplete", "partial", "untested"
]
STATUSES: tuple[ConfigState, ...] = get_args(ConfigState)  # where several meet, the first speaks for them
DECIDED = STATUSES[:4]
MAX_NAMED = 4


class CodeVersion(Record):
    """The code that a row is about."""

    label: str
    commit: str | None
    line: str  # empty for the main branch; else such as "PR 27"
    made_at: datetime  # its first run, where git does not say
    rank: int
    depth: int | None


class ConfigStatus(Record):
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
    benchmarks_only: bool  # a whole run timed the project here, and had no test to run
    outcomes: dict[Outcome, int]  # these three are of the most telling run
    cases: int
    variants: dict[str, int]  # how many tests took each code path
    runs: list[str]
    last_run_at: datetime


def version_of(point: Revision) -> CodeVersion:
    commit = point.commit
    is_hash = commit and len(commit) in (40, 64)
    label = f"gate {point.bundled}" if point.bundled else commit[:7] if commit and is_hash else commit
    return CodeVersion(
        label=(label or "no commit") + (f" ({point.line})" if point.line else ""),
        commit=commit,
        line=point.line,
        made_at=moment(point.time_s),
        rank=point.rank,
        depth=point.depth,
    )


def moment(time_s: float) -> datetime:
    return datetime.fromtimestamp(time_s, UTC)


def status(entries: Sequence[Entry]) -> ConfigState:
    """One word for the runs of one state of the code in one place."""
    seen = {outcome for entry in entries for outcome in entry.summary.outcomes}
    worst = max(seen, key=precedence, default=None)
    if worst in FAILING:
        return "fail"
    of_whole_runs = outcomes_of(_of_whole_runs(entries)).keys()
    if of_whole_runs & JUDGED:
        return "known_failure" if worst == "known_failure" else "pass"
    if "unsupported" in of_whole_runs:
        return "unsupported"
    if any(entry.has_gap("errors") for entry in entries):
        return "error"
    if any(entry.has_gap(*CUT_SHORT) for entry in entries):
        return "incomplete"
    return "partial" if seen - {"skipped"} else "untested"


def _of_whole_runs(entries: Sequence[Entry]) -> list[Entry]:
    flawed = {entry.run for entry in entries if not entry.is_whole}
    return [entry for entry in entries if entry.run not in flawed]


def latest(history: History, place: ConfigKey, line: str = "") -> ConfigStatus | None:
    """An open failure decides, else the newest whole run, else the newest run."""
    entries = on_line(history.places[place], line)
    if not entries:
        return None
    unfixed = unfixed_spans(entries, history.details)
    # A kernel that does not compile for an architecture is rightly mended by declaring what it needs.
    notes = _dropped([episode for episode in unfixed if episode.dropped and place.kind != "compiled"])
    if failing := [episode for episode in unfixed if episode.counts]:
        point = max((episode.last.point for episode in failing), key=lambda point: point.rank)
        return _standing(history, place, [e for e in entries if e.point is point], failing, notes)
    tested = [entry for entry in entries if entry.summary.outcomes or entry.has_gap(*CUT_SHORT)] or entries
    newest = next(by_point(reversed(tested)))
    whole = next((group for group in by_point(reversed(tested)) if status(group) in DECIDED), newest)
    if status(whole) == "fail":  # each of its failures has passed since, but in no whole run
        whole = newest
    if whole[0].point is not newest[0].point:
        notes.append(f"the newer run at {version_of(newest[0].point).label} is {status(newest)}")
    return _standing(history, place, whole[::-1], [], notes)


def at_point(history: History, place: ConfigKey, group: Sequence[Entry]) -> ConfigStatus:
    """What the runs of one state of the code say by themselves."""
    failing = [episode for episode in failure_spans(group, history.details) if episode.counts]
    return _standing(history, place, group, failing, [])


def statuses(history: History, commit: str | None = None) -> Iterator[ConfigStatus]:
    """Each place at one commit. Without one: its latest on main, and newer work that is not there."""
    for place, entries in history.places.items():
        if commit:
            groups = by_point(entry for entry in entries if entry.point.is_at(commit))
            yield from (at_point(history, place, group) for group in groups)
        else:
            lines = dict.fromkeys(["", entries[-1].point.line])
            yield from filter(None, (latest(history, place, line) for line in lines))


def representative(group: Sequence[Entry]) -> list[Entry]:
    """The entries of the one run that best shows the group's status."""
    runs: dict[str, list[Entry]] = {}
    for entry in reversed(group):
        runs.setdefault(entry.run, []).append(entry)
    overall = status(group)
    return max(runs.values(), key=lambda run: (status(run) == overall, outcomes_of(run).total()))


def outcomes_of(entries: Sequence[Entry]) -> Counter[Outcome]:
    return sum((Counter(entry.summary.outcomes) for entry in entries), Counter())


def _standing(
    history: History,
    place: ConfigKey,
    group: Sequence[Entry],
    failing: Sequence[FailureSpan],
    notes: list[str],
) -> ConfigStatus:
    word, run = status(group), representative(group)
    outcomes = outcomes_of(run)
    unbuilt = [episode.test for episode in failing] == [BUILD] and "pass" not in outcomes
    variants = Counter(v for entry in run for names in history.details.judged(entry).values() for v in names)
    reasons = _failures(history, place, failing) if failing else _reasons(run, outcomes)
    return ConfigStatus(
        **place._asdict(),
        stack=run[0].setup.stack,
        architecture=history.names.architecture(run[0].setup),
        code=version_of(run[0].point),
        status=word,
        reason="; ".join([*reasons, *notes]),
        can_run=not unbuilt and word != "unsupported",
        whole=any(entry.summary.outcomes for entry in _of_whole_runs(group)),
        benchmarks_only=not outcomes and any(entry.summary.timed for entry in _of_whole_runs(group)),
        outcomes=dict(sorted(outcomes.items())),
        cases=sum(entry.cases for entry in run),
        variants=dict(sorted(variants.items())),
        runs=list(dict.fromkeys(entry.run for entry in group)),
        last_run_at=moment(run[0].started_s),
    )


def _failures(history: History, place: ConfigKey, failing: Sequence[FailureSpan]) -> list[str]:
    failing = sorted(failing, key=lambda episode: episode.test)
    first = failing[0]
    result = history.details.failures([first.last]).get((first.last.device, first.test))
    why = shortened(result.reason or "") if result else first.last.summary.reasons.get("fail", [""])[0]
    if [episode.test for episode in failing] == [BUILD]:
        return [f"the build fails: {why}"]
    shared = set(workarounds(first, place, history))
    for episode in failing[1:] if shared else ():
        shared &= set(workarounds(episode, place, history))
    more = f" and {len(failing) - 1} more" if len(failing) > 1 else ""
    return [f"{first.test} ({why}){more}", *(f"passes only {how}" for how in sorted(shared))]


def _reasons(run: Sequence[Entry], outcomes: Counter[Outcome]) -> list[str]:
    """What a run without an open failure did not show."""
    gaps = (gap for entry in run for gap in entry.summary.gaps)
    # Its own errors are given below, with their causes.
    found = list(dict.fromkeys(gap.message for gap in gaps if gap.kind != "errors" or not outcomes["error"]))
    if not outcomes and any(entry.summary.timed for entry in run):
        found.append("benchmarks only")
    if known := sorted(test for entry in run for test in entry.summary.failing):
        found.append(f"known to fail: {listed(known, most=MAX_NAMED)}")
    for outcome in ("error", "unsupported", "skipped"):
        if reasons := sorted({why for entry in run for why in entry.summary.reasons.get(outcome, ())}):
            share = "" if len(outcomes) == 1 else f"{outcomes[outcome]} {outcome}: "
            found.append(share + ", ".join(reasons))
    if left_out := sum(entry.summary.left_out for entry in run):
        found.append(f"{counted(left_out, 'case')} too large for its memory")
    return found


def _dropped(dropped: Sequence[FailureSpan]) -> list[str]:
    if not (tests := sorted(episode.test for episode in dropped)):
        return []
    return [f"{counted(len(tests), 'test')} stopped running while failing: {listed(tests, most=MAX_NAMED)}"]
