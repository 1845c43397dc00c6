"""Describing an exception or a crash in a line or two: the user's file and line, and the cause."""

import re
import signal
import sysconfig
import traceback
from pathlib import Path

import gate.engine
import gate.runners
from gate.engine.errors import UsageError

_NOT_THE_USERS = (
    "<",
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *(str(Path(package.__file__ or "").parent) for package in (gate.engine, gate.runners)),
    gate.__file__,
    str(Path(gate.__file__).with_name("ggml.py")),
)
_GDB_OUTPUT = re.compile(r"^\[(?:New LWP|Thread debugging) ", re.M)


def describe(error: BaseException) -> str:
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        return f"{error.filename}:{error.lineno}: {type(error).__name__}: {error.msg}"
    frames = traceback.extract_tb(error.__traceback__)
    users_frames = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
    if isinstance(error, UsageError):  # gate's own line would not help the user
        return f"{_location(users_frames)}{error}"
    return f"{_location(users_frames or frames)}{type(error).__name__}: {error}".removesuffix(": ")


def _location(frames: list[traceback.FrameSummary]) -> str:
    return f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""


def ending(status: int) -> str:
    """How a process ended, given its return code."""
    if status >= 0:
        return f"exited with status {status}"
    name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
    return f"died of {name}"


def crash_details(log: str) -> str:
    """The user's line from Python's crash dump, and the last lines that were printed before it."""
    printed, _, dump = log.partition("Fatal Python error")
    # An older ggml has gdb print its stack after the assertion.
    printed = _GDB_OUTPUT.split(printed, maxsplit=1)[0].strip() or printed
    frames = re.findall(r'File "(.*)", line (\d+)', dump)
    places = [f" at {file}:{line}" for file, line in frames if not file.startswith(_NOT_THE_USERS)]
    return "".join(places[:1] + [f"\n{line[:300]}" for line in printed.strip().splitlines()[-3:]])
