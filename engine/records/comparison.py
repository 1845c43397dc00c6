"""What `gate compare` adds to the head's run file."""

from typing import Literal

from gate.engine.records.base import Gap, Note, Record
from gate.engine.records.benchmark import Conditions, Ratio, Sweep

ChangeKind = Literal[
    "new_failure", "fixed", "already_failing", "undecided", "vanished", "unsupported", "loosened", "narrowed"
]
LOST_COVERAGE: frozenset[ChangeKind] = frozenset({"vanished", "unsupported", "loosened", "narrowed"})
CALIBRATION_ID = "calibration-"  # begins the id of such a run, by which a database finds it


class Change(Record):
    """How one test, or one benchmark that no longer runs, differs from the base."""

    test: str
    device: str
    kind: ChangeKind
    reason: str
    accepted: bool = False

    @property
    def blocking(self) -> bool:
        return self.kind == "new_failure" or (self.kind in LOST_COVERAGE and not self.accepted)


class Resources(Record):
    """A kernel whose use of registers changed. Each field holds the base's figure, then the head's."""

    test: str
    architecture: str
    registers: tuple[int | None, int | None]
    spill_bytes: tuple[int | None, int | None]


class Comparison(Record):
    base_commit: str
    base_run: str = ""  # the id of the base's run, which the head's must hold
    policy_digest: str = ""  # of the settings that came from the base branch; empty for the defaults
    policy_commit: str = ""  # the tip of the base branch, where that is ahead of the base
    calibration: bool = False  # both sides are builds of one commit, and the benchmarks carry margins
    accepted: list[str] = []  # -k expressions, for the head's commit alone
    changes: list[Change] = []
    sweeps: list[Sweep] = []
    ratios: list[Ratio] = []
    resources: list[Resources] = []
    conditions: list[Conditions] = []
    notes: list[Note] = []
    gaps: list[Gap] = []  # those that the results do not show; `Run.gaps` has them all
