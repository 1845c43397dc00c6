"""What every record shares: outcomes, gaps and notes. Code reads a `kind`, and people read a `message`."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, field_validator

from gate.engine.text import masked_within

Outcome = Literal[
    "pass",  # every case that was judged is correct
    "fail",  # a wrong result, or another fault that repeats
    "crash",  # the kernel or the command crashed
    "timeout",  # it did not finish within its time limit
    "flaky",  # it failed, but not every time
    "known_failure",  # it failed as a `[[known_failure]]` in gate.toml expects
    "unsupported",  # the device lacks something that the test needs
    "skipped",  # it did not run
    "error",  # it could not be judged, which is neither a pass nor a failure
]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
FAILING: frozenset[Outcome] = frozenset({"fail", "crash", "timeout", "flaky"})
JUDGED: frozenset[Outcome] = FAILING | {"pass", "known_failure"}  # the test ran, and has a result
BUILD = "build"  # the test, or the backend, under which a project's build is filed

GapKind = Literal[
    "incomplete",  # the run was interrupted
    "missing_results",  # the file holds fewer results than the run produced
    "unexplained",  # a result differs from the baseline, and the comparison does not say how
    "nothing_tested",  # no test was judged, and no benchmark got a verdict
    "placeholder",  # only the kernel that `gate init` writes was tested
    "policy_unreadable",  # the base branch's gate.toml cannot be read
    "no_baseline",  # the base could not be tested
    "errors",  # a test or a compile check ended in an `error`
    "backend_failed",  # a backend could not run: it was asked for by name, or looking for its devices failed
    "backend_untested",  # the project declares a backend, and nothing was judged on it
    "nothing_passes",  # no test passes on a device
    "mostly_failing",  # most of a command's tests fail on both the base and the head
    "undecided_test",  # the comparison could not tell whether a failure is new
    "nothing_compiled",  # `gate compile` found nothing to compile
    "bad_sweep",  # a `[[sweep]]` selects nothing that can be timed
    "timings_discarded",  # a control benchmark was unstable, so the timings cannot be trusted
    "not_timed",  # a benchmark or a ratio has no value
    "undecided_benchmark",  # a benchmark or a ratio lacks the verdict that a pass needs
    "partial",  # `-k` or a named suite left part of the project out (in checks and reports only)
    "other_policy",  # the run used other settings than the base branch has now (in checks only)
    "runs_not_kept",  # the commit's runs could not be stored (in checks only)
    "stopped",  # the commit's jobs were cancelled (in checks only)
    "unclassified",  # from a run file of format 1, which stored only the message
]
NoteKind = Literal[
    "commits",
    "uncommitted",
    "baseline",
    "coverage",
    "policy",
    "compile_check",
    "spill",
    "timing",
    "calibration",
    "unclassified",
]


class Record(BaseModel):
    """An immutable model. Passwords in URLs are masked in its text, also when it is read from storage."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    _masked = field_validator("*")(masked_within)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Mask the update too, since pydantic runs no validator on it."""
        return super().model_copy(update=masked_within(dict(update or {})), deep=deep)

    @property
    def digest(self) -> str:
        """A hash of the content. Fields at their default are left out, so adding one changes no hash."""
        content = self.model_dump(mode="json", exclude_defaults=True)
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


class Gap(Record):
    """Evidence that a pass needs and the run lacks. A run with a gap and no failure exits 3."""

    kind: GapKind
    message: str  # for people, and may be reworded: scripts should read `kind`
    device: str = ""  # the id of the device that it is about; if empty, it counts against every device
    backend: str = ""  # the backend that it is about, if any
    test: str = ""  # the test or benchmark that it is about, if any


class Note(Record):
    """A remark that changes no verdict."""

    kind: NoteKind  # what it is about
    message: str  # for people, and may be reworded
