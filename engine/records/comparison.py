"""What `gate compare` adds to the head's run file."""

from typing import Literal

from gate.engine.records.base import Gap, Note, Record
from gate.engine.records.benchmark import Conditions, Ratio, Sweep

ChangeKind = Literal[
    "new_failure",  # it fails on the head, and not in that way on the base; this always blocks
    "fixed",  # it fails on the base and passes on the head
    "already_failing",  # the base has the same failure
    "undecided",  # gate cannot tell whether the failure is new, so the comparison has no answer
    "vanished",  # lost coverage: the head has no test of that name
    "unsupported",  # lost coverage: it ran on the base, and is now unsupported or skipped
    "loosened",  # lost coverage: it is judged less strictly, as with a coarser precision
    "narrowed",  # lost coverage: it takes fewer cases, or runs on fewer devices
    "less_accurate",  # it passes, but with clearly larger errors than on the base
]
LOST_COVERAGE: frozenset[ChangeKind] = frozenset({"vanished", "unsupported", "loosened", "narrowed"})
ACCEPTABLE: frozenset[ChangeKind] = LOST_COVERAGE | {"less_accurate"}  # these block until accepted
CALIBRATION_ID = "calibration-"  # begins the id of a calibration run, by which a database finds it


class Change(Record):
    """How one test, or one benchmark that no longer runs, differs from the base."""

    test: str
    device: str  # a device's `id`; empty for lost coverage that only the declarations show
    kind: ChangeKind
    reason: str
    accepted: bool = False  # a maintainer accepted this loss for this commit

    @property
    def blocking(self) -> bool:
        return self.kind == "new_failure" or (self.kind in ACCEPTABLE and not self.accepted)


class Resources(Record):
    """A kernel whose use of registers or shared memory changed."""

    test: str
    architecture: str
    registers: tuple[int | None, int | None]  # on the base, then on the head
    spill_bytes: tuple[int | None, int | None]  # on the base, then on the head
    shared_bytes: tuple[int | None, int | None] = (None, None)
    occupancy: tuple[int | None, int | None] = (None, None)

    @property
    def starts_to_spill(self) -> bool:
        return self.spill_bytes[0] == 0 and bool(self.spill_bytes[1])


class Comparison(Record):
    """What `gate compare` found between the base and the head."""

    base_commit: str
    base_run: str = ""  # the id of the base's run, which the run file must hold as `base`
    policy_digest: str = ""  # a hash of the settings that came from the base branch; empty for the defaults
    policy_commit: str = ""  # the tip of the base branch, where that is ahead of the base
    calibration: bool = False  # both sides are builds of one commit, and the benchmarks carry margins
    affects_nothing: bool = False  # only documents changed, so nothing was built and there is no `base`
    accepted: list[str] = []  # the `-k` expressions that were accepted, for the head's commit alone
    changes: list[Change] = []  # the tests that fail, were fixed or were lost
    sweeps: list[Sweep] = []
    ratios: list[Ratio] = []
    resources: list[Resources] = []  # changes in registers and spills
    conditions: list[Conditions] = []  # clocks, temperature and other load during the timing
    notes: list[Note] = []
    gaps: list[Gap] = []  # only those that the results do not show; gate derives the rest as it reads
