"""The ways in which a kernel can fail. Records name them, and load without NumPy."""

from typing import Literal

FaultKind = Literal[
    "compile_error", "launch_error", "stray_write", "sanitizer", "crash", "timeout", "unsupported"
]
FindingKind = Literal["wrong_value", "unwritten", "changed_input", "mismatch"] | FaultKind

# After these there is no output to judge.
NO_OUTPUT: frozenset[FindingKind] = frozenset({"compile_error", "launch_error", "crash", "timeout"})
