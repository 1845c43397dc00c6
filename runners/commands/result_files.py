"""The files into which a command writes its results. One left by an earlier run is never read."""

import stat
from contextlib import suppress
from pathlib import Path

from gate.runners.commands.formats import READERS
from gate.runners.commands.formats.logs import Log
from gate.runners.commands.shell import LARGEST_OUTPUT_BYTES
from gate.runners.text import read_source

Stamps = dict[Path, tuple[int, int, int]]  # inode, time of the last write, size


def stamps(root: Path, pattern: str) -> Stamps:
    found = {}
    with suppress(OSError):
        for path in sorted({root / pattern, *root.glob(pattern)}):
            with suppress(OSError):
                if stat.S_ISREG((status := path.stat()).st_mode):
                    found[path] = (status.st_ino, status.st_mtime_ns, status.st_size)
    return found


def read_fresh(root: Path, pattern: str, before: Stamps, *, format: str, stderr: str = "") -> Log:
    """`stderr` goes in front of each file's text."""
    now = stamps(root, pattern)
    fresh = [path for path in now if now[path] != before.get(path)]
    if not fresh:
        return Log(gap=f"it did not write {pattern}" + "; what is there is from an earlier run" * bool(now))
    if sum(now[path][2] for path in fresh) > LARGEST_OUTPUT_BYTES:
        return Log(gap=f"{pattern} is larger than {LARGEST_OUTPUT_BYTES >> 20} MiB")
    log = Log()
    for path in fresh:
        try:
            text = read_source(path)
        except OSError as error:
            log += Log(gap=f"{path.relative_to(root)} cannot be read ({error.strerror})")
        else:
            log += READERS[format](stderr + text) + Log(printed="" if format == "junit" else text)
    return log
