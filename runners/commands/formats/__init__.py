"""Readers of other programs' test output. Each is a pure function from text to a Log."""

from collections.abc import Callable

from gate.runners.commands.formats import backend_ops, cargo, junit
from gate.runners.commands.formats.logs import Log

READERS: dict[str, Callable[[str], Log]] = {
    "cargo": cargo.read,
    "junit": junit.read,
    "test-backend-ops": backend_ops.read,
}
