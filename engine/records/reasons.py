"""Why a run has no answer, and what else its reader should know. Code reads `kind`, people read `message`."""

from typing import Literal

from gate.engine.records.base import Record

GapKind = Literal[
    # The run as a whole
    "incomplete",  # it was interrupted
    "missing_results",  # the file holds fewer results than the run produced
    "unexplained",  # a result differs from the baseline, and the comparison does not say how
    "nothing_tested",
    "placeholder",  # only the kernel that `gate init` writes was tested
    "policy_unreadable",
    "no_baseline",  # the base could not be tested
    # Tests
    "errors",
    "backend_failed",  # it was asked for by name, or looking for its devices failed
    "backend_untested",  # the project declares it, and nothing was judged there
    "nothing_passes",
    "undecided_test",
    "nothing_compiled",
    # Benchmarks
    "bad_sweep",
    "timings_discarded",
    "not_timed",
    "undecided_benchmark",
    # What a commit's check adds
    "partial",  # -k or a named suite left part of the project out
    "other_policy",  # it ran under other settings than the base branch has now
    "runs_not_kept",
    "stopped",  # the commit's jobs were cancelled
    # Run file 1 stored only the sentence.
    "unclassified",
]
NoteKind = Literal[
    "commits",
    "uncommitted",
    "baseline",
    "coverage",
    "policy",
    "compile_check",
    "timing",
    "calibration",
    "unclassified",
]


class Gap(Record):
    """Evidence that a pass needs and the run lacks."""

    kind: GapKind
    message: str
    # What it is about. Without a device, it counts against every device of the run.
    device: str = ""
    backend: str = ""
    test: str = ""  # or a benchmark


class Note(Record):
    """A remark that changes no verdict."""

    kind: NoteKind
    message: str
