"""What every record shares.

Why a run has no answer, and what else its reader should know. Code reads `kind`, people read `message`.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, field_validator

from gate.engine.text import masked_within

Outcome = Literal[
    "pass", "fail", "crash", "timeout", "flaky", "known_failure", "unsupported", "skipped", "error"
]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
FAILING: frozenset[Outcome] = frozenset({"fail", "crash", "timeout", "flaky"})
JUDGED: frozenset[Outcome] = FAILING | {"pass", "known_failure"}  # the test ran, and has a result
BUILD = "build"  # the test, or the backend, under which a project's build is filed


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
    "mostly_failing",  # most of a command's tests fail on both sides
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


class Record(BaseModel):
    """Its text holds no URL's password, even if it is read from a file or a database that does."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    _masked = field_validator("*")(masked_within)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """pydantic runs no validator on an update."""
        return super().model_copy(update=masked_within(dict(update or {})), deep=deep)

    @property
    def digest(self) -> str:
        """A hash of the content. Fields at their default are left out, so adding one changes no hash."""
        content = self.model_dump(mode="json", exclude_defaults=True)
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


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
