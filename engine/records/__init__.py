"""The run file: what one run found. Every report renders these records, and none of them changes."""

from gate.engine.records.base import BUILD, FAILING, OUTCOMES, Outcome, Record
from gate.engine.records.runs import (
    Code,
    Compilation,
    ExitCode,
    Failure,
    Result,
    Run,
    Stack,
    TestedDevice,
    Untested,
)

__all__ = [
    "BUILD",
    "FAILING",
    "OUTCOMES",
    "Code",
    "Compilation",
    "ExitCode",
    "Failure",
    "Outcome",
    "Record",
    "Result",
    "Run",
    "Stack",
    "TestedDevice",
    "Untested",
]
