"""An exception or a crash in few words: the user's file and line, and the cause."""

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
)


def describe(error: BaseException) -> str:
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        return f"{error.filename}:{error.lineno}: {type(error).__name__}: {error.msg}"
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
    if isinstance(error, UsageError):  # gate's own line would not help the user
        return f"{_place(theirs)}{error}"
    return f"{_place(theirs or frames)}{type(error).__name__}: {error}".removesuffix(": ")


def _place(frames: list[traceback.FrameSummary]) -> str:
    return f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def last_words(log: str) -> str:
    """The user's line from Python's crash dump, and the last that the process printed before it."""
    printed, _, dump = log.partition("Fatal Python error")
    frames = re.findall(r'File "(.*)", line (\d+)', dump)
    places = [f" at {file}:{line}" for file, line in frames if not file.startswith(_NOT_THE_USERS)]
    return "".join(places[:1] + [f"\n{line[:300]}" for line in printed.strip().splitlines()[-3:]])
