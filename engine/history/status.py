"""When each test began to fail in one place, and when it stopped.

The status of one place, with its reason.
"""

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
    by_point,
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
STATUSES: tuple[ConfigState, ...] = get_args(ConfigState)  # where several meet, the first speaks for them
DECIDED = STATUSES[:4]
MAX_NAMED = 4


@dataclass(slots=True)
class FailureSpan:
    test: str
    first: Entry
    last: Entry
    fixed: Entry | None = None
    dropped: Entry | None = None  # from here on, whole runs of its suite no longer judge the test

    @property
    def outcome(self) -> Outcome:
        return self.last.summary.failing[self.test]

    @property
    def counts(self) -> bool:
        """Whether it makes the place's status `fail`."""
        return not (self.fixed or self.dropped) and self.outcome in FAILING


def unfixed_spans(entries: Sequence[Entry], details: Details) -> list[FailureSpan]:
    """This is quicker than following every test: the newest whole run has passed most that ever failed."""
    newest = next((e for e in reversed(entries) if e.is_whole and e.summary.outcomes), entries[-1])
    suspects: set[str] = set()
    for entry in entries:
        if failing := entry.summary.failing:
            judged = details.judged(newest) if newest.supersedes(entry) else ()
            suspects.update(test for test in failing if test not in judged)
    return [episode for episode in failure_spans(entries, details, only=suspects) if not episode.fixed]


def failure_spans(
    entries: Sequence[Entry], details: Details, *, only: Container[str] | None = None
) -> list[FailureSpan]:
    """`entries` are those of one place and line, oldest first."""
    found: list[FailureSpan] = []
    unfixed: dict[str, FailureSpan] = {}
    for group in by_point(entries):
        failing = _failing(group, only)
        for test in unfixed.keys() - failing.keys():
            _follow(unfixed[test], group, details)
            if unfixed[test].fixed:
                del unfixed[test]
        for test, entry in failing.items():
            if episode := unfixed.get(test):
                episode.last, episode.dropped = entry, None
            else:
                unfixed[test] = FailureSpan(test, entry, entry)
                found.append(unfixed[test])
    return found


def _failing(group: Sequence[Entry], only: Container[str] | None) -> dict[str, Entry]:
    """For each test, the newest of the entries whose failure stands."""
    return decisive(
        (test, outcome, entry)
        for entry in reversed(group)
        for test, outcome in entry.summary.failing.items()
        if only is None or test in only
    )


def _follow(episode: FailureSpan, group: Sequence[Entry], details: Details) -> None:
    for entry in group:
        built = episode.test == BUILD and "pass" in entry.summary.outcomes
        passes = built or episode.test in details.judged(entry)
        if not (passes or (not episode.dropped and _repeats(entry, episode.last))):
            continue
        if entry.supersedes(episode.last) and entry.supersedes(episode.first):
            episode.fixed, episode.dropped = (entry, None) if passes else (None, entry)
        if episode.fixed:
            return


def _repeats(entry: Entry, earlier: Entry) -> bool:
    """Whether it would have judged the earlier one's tests, had they still been there to run."""
    setup, outcomes = entry.setup, entry.summary.outcomes
    same_suite = (setup.suite, setup.via) == (earlier.setup.suite, earlier.setup.via)
    ran = bool(outcomes) and "skipped" not in outcomes
    return same_suite and ran and entry.is_whole and setup.source == "measured"  # a paste may be an excerpt


def last_good(episode: FailureSpan, entries: Sequence[Entry], details: Details) -> Entry | None:
    first = episode.first.point
    before = entries[: bisect_left(entries, first.rank, key=lambda entry: entry.point.rank)]
    earlier = (e for e in reversed(before) if e.point.line in ("", first.line) and first.follows(e.point))
    passes = (passed(episode.test, group, details) for group in by_point(earlier))
    return next(filter(None, passes), None)


def workarounds(episode: FailureSpan, place: ConfigKey, history: History) -> Iterator[str]:
    """Other settings under which the failing code passed, such as "with X=1"."""
    first, last = episode.first.point, episode.last.point
    for other in history.places:
        if other.setting == place.setting or other._replace(setting=place.setting) != place:
            continue
        # Newer code counts too, unless it has also run here.
        end = inf if on_line(history.places[place], last.line)[-1].point is last else last.rank
        during = [e for e in on_line(history.places[other], last.line) if first.rank <= e.point.rank <= end]
        if passed(episode.test, during, history.details):
            added = [part for part in other.setting if part not in place.setting]
            removed = [part for part in place.setting if part not in other.setting]
            yield f"with {' '.join(added)}" if added else f"without {' '.join(removed)}"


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
