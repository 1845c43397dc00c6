"""When each test began to fail in one place, and when it stopped."""

from bisect import bisect_left
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from math import inf

from gate.engine.history.entries import ConfigKey, Details, Entry, History, by_point, on_line, passed
from gate.engine.records import BUILD, FAILING, Outcome
from gate.engine.records.status import decisive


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
