"""What `gate drift` adds to a run file."""

from typing import Literal

from gate.engine.records.base import Gap, Note, Record
from gate.engine.records.benchmark import Range

DriftCause = Literal[
    "one_commit",  # one commit accounts for at least two thirds of the loss
    "many_commits",  # no single commit does
    "unknown",  # noise, or commits that cannot be timed, leave it open
]
DRIFT_ID = "drift-"  # begins the id of such a run, by which a database finds it


class DriftPart(Record):
    """A stretch of the main branch, and what a benchmark lost over it."""

    against: str  # the commit before the stretch
    commit: str  # its last commit
    commits: int  # how many it has, along first parents
    subject: str = ""  # of its last commit
    loss: float  # 0.03 takes 3% longer
    interval: Range  # the 95% confidence interval of `loss`


class Drift(Record):
    """The run's commit against an older one. Each benchmark's baseline is its value there."""

    anchor: str  # the older commit
    anchor_name: str  # how it was chosen, such as a tag's name
    commits: int  # since the anchor, along first parents
    bisected: str = ""  # the worst of the benchmarks that are slower
    cause: DriftCause | None = None  # of its loss
    parts: list[DriftPart] = []  # where that loss lies, oldest first
    notes: list[Note] = []
    gaps: list[Gap] = []
