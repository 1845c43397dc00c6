"""The kinds of kernel failure, and the errors that reach the user as one message and an exit code.

Records import this module, so it must not import NumPy.
"""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Literal

FaultKind = Literal[
    "compile_error",
    "launch_error",
    "bad_result",
    "stray_write",
    "sanitizer",
    "crash",
    "timeout",
    "unsupported",
]
FindingKind = Literal["wrong_value", "unwritten", "changed_input", "mismatch"] | FaultKind

# After these there is no output to judge.
NO_OUTPUT: frozenset[FindingKind] = frozenset(
    {"compile_error", "launch_error", "bad_result", "crash", "timeout"}
)


class UsageError(Exception):
    """Bad usage, config or input."""


class InfrastructureError(Exception):
    """gate or the machine failed, so there is no answer about the kernel."""


class DeviceUnavailable(InfrastructureError):
    """The device cannot be opened, or no longer answers."""


class Interrupted(Exception):
    """The run was told to stop."""


def unknown(what: str, given: object, known: Iterable[str]) -> str:
    """Say that a name is not known, with the nearest one or the whole list."""
    names = {name.lower(): name for name in known}
    near = get_close_matches(str(given).lower(), names, n=1, cutoff=0.75)
    if near:
        return f"unknown {what} {given!r}; did you mean {names[near[0]]!r}?"
    listed = ", ".join(list(names.values())[:40])
    return f"unknown {what} {given!r}; choose from {listed}" if names else f"unknown {what} {given!r}"
