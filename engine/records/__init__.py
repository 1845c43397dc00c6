"""The models of the run file. Every report renders these records, and a record never changes."""

from gate.engine.records.base import BUILD, FAILING, JUDGED, OUTCOMES, Gap, Note, Outcome, Record
from gate.engine.records.run import (
    FORMAT,
    Accuracy,
    Code,
    Compilation,
    DeclaredPart,
    Excused,
    ExitCode,
    Failure,
    OpCoverage,
    Result,
    Run,
    Stack,
    TestedDevice,
    Untested,
)

__all__ = [
    "BUILD",
    "FAILING",
    "FORMAT",
    "JUDGED",
    "OUTCOMES",
    "Accuracy",
    "Code",
    "Compilation",
    "DeclaredPart",
    "Excused",
    "ExitCode",
    "Failure",
    "Gap",
    "Note",
    "OpCoverage",
    "Outcome",
    "Record",
    "Result",
    "Run",
    "Stack",
    "TestedDevice",
    "Untested",
]
