"""The recorded runs as reports see them: for each configuration, what ran there, oldest code first."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Literal, NamedTuple, Protocol

from gate.engine.hardware import cards
from gate.engine.hardware.devices import UNIDENTIFIED
from gate.engine.history.summary import OutcomeSummary, SetupSummary
from gate.engine.history.timeline import Revision, SeenCode
from gate.engine.records import BUILD, Result
from gate.engine.records.base import GapKind
from gate.engine.records.benchmark import Benchmark
from gate.engine.records.status import decisive

# Mesa makes an AMD card's UUID from its PCI slot, so other cards in other machines share it.
_SLOT = re.compile(r"0{8}(?:[0-9a-f]{2}0{6}){0,3}0*")

# "unplaced" is a build, or a command that left no evidence of its device.
EntryKind = Literal["gpu", "software", "cpu", "unplaced", "compiled"]


class CardNames:
    """A card keeps its first unambiguous name, and the first architecture that each backend gave it."""

    def __init__(self, setups: Iterable[tuple[SetupSummary, float]]) -> None:
        """Each setup comes with the time of its first run."""
        setups = list(setups)
        names = sorted(
            (not cards.resolve(setup.stack.card).resolved, first_run_s, setup.stack.card, setup.uuid)
            for setup, first_run_s in setups
            if _has_own_uuid(setup)
        )
        self._by_uuid = {uuid: name for _, _, name, uuid in reversed(names)}
        architectures = sorted(
            (first_run_s, setup.stack.architecture, self.of(setup), setup.stack.backend)
            for setup, first_run_s in setups
            if setup.stack.architecture and (_has_own_uuid(setup) or cards.resolve(setup.stack.card).resolved)
        )
        self._architectures = {(name, backend): arch for _, arch, name, backend in reversed(architectures)}

    def of(self, setup: SetupSummary) -> str:
        return self._by_uuid[setup.uuid] if _has_own_uuid(setup) else setup.stack.card

    def architecture(self, setup: SetupSummary) -> str:
        return self._architectures.get((self.of(setup), setup.stack.backend), setup.stack.architecture)


def _has_own_uuid(setup: SetupSummary) -> bool:
    real = setup.stack.kind == "gpu" and setup.stack.card != UNIDENTIFIED
    return real and bool(setup.uuid) and not _SLOT.fullmatch(setup.uuid.replace("-", "").lower())


class Entry(NamedTuple):
    """One device in one run."""

    revision: Revision
    started_s: float
    run: str
    setup: SetupSummary
    summary: OutcomeSummary
    cases: int
    judged_tests: int  # these two are keys for Details
    device: int | None

    def supersedes(self, earlier: "Entry") -> bool:
        """Whether a pass here closes a failure there, in the same configuration."""
        named = self.revision.commit is not None or earlier.revision.commit is None
        as_full = earlier.setup.profile != "full" or self.setup.profile == "full"
        return named and as_full and self.revision.follows(earlier.revision)

    @property
    def is_complete(self) -> bool:
        return not self.summary.gaps

    def has_gap(self, *kinds: GapKind) -> bool:
        return any(gap.kind in kinds for gap in self.summary.gaps)


class ConfigKey(NamedTuple):
    """A configuration. Results are compared only within one, though the rest of a stack may change."""

    bundled: bool
    project: str
    kind: EntryKind
    card: str
    backend: str
    driver: str
    source: str
    setting: tuple[str, ...]  # variables, and a sanitizer
    build: str  # a software driver's name holds its vector width


def config_key_of(setup: SetupSummary, card: str, revision: Revision) -> ConfigKey:
    stack = setup.stack
    backend = BUILD if setup.via == BUILD else stack.backend
    unplaced = backend == BUILD or card == UNIDENTIFIED
    kind: EntryKind = "compiled" if setup.compiled else "unplaced" if unplaced else stack.kind
    setting = [f"{name}={value}" for name, value in sorted(stack.env.items())]
    if setup.sanitizer:
        setting.append(f"--sanitizer {setup.sanitizer}")
    driver = stack.compiler if setup.compiled else stack.driver
    build = stack.reported_name if kind == "software" else ""
    bundled, project = bool(revision.bundled), revision.project
    return ConfigKey(bundled, project, kind, card, backend, driver, setup.source, tuple(setting), build)


class Details(Protocol):
    """What is too large to hold for every entry."""

    def judged(self, entry: Entry) -> Mapping[str, list[str]]:
        """Each test that passed or failed, with the variants that ran."""

    def failures(self, entries: Iterable[Entry]) -> Mapping[tuple[int | None, str], Result]:
        """By the entry's device and the test."""

    def benchmarks(
        self, entries: Iterable[Entry], name: str | None = None
    ) -> Mapping[int | None, list[Benchmark]]:
        """By the entry's device, and without their samples. With `name`, only that benchmark."""

    def base_commits(self, entries: Iterable[Entry]) -> Mapping[str, str]:
        """By the entry's run, if that is a comparison."""


@dataclass(frozen=True)
class History:
    project: str  # the local repository
    configs: dict[ConfigKey, list[Entry]]
    details: Details
    names: CardNames
    codes: Sequence[tuple[SeenCode, Revision]] = ()  # all that was tested, on any card

    def newest_on_main(self) -> Revision | None:
        on_main = (r for _, r in self.codes if r.project == self.project and not (r.line or r.bundled))
        return max(on_main, key=attrgetter("rank"), default=None)


def on_line(entries: Iterable[Entry], line: str = "") -> list[Entry]:
    """The entries of one pull request or branch: by default, the main branch."""
    return [entry for entry in entries if entry.revision.line == line]


def by_revision(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    return (list(group) for _, group in groupby(entries, attrgetter("revision")))


def in_order(entries: Iterable[Entry]) -> list[Entry]:
    return sorted(entries, key=attrgetter("revision.rank", "started_s", "run", "setup.via"))


def passed(test: str, entries: Sequence[Entry], details: Details) -> Entry | None:
    """An entry in which the test passed, unless it failed in any of them."""
    judged = (entry for entry in entries if test in details.judged(entry))
    entry = decisive((test, e.summary.failing.get(test, "pass"), e) for e in judged).get(test)
    return None if entry is None or test in entry.summary.failing else entry
