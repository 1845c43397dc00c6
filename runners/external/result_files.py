"""The files into which a command writes its results. One left by an earlier run is never read."""

import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gate.runners.external.shell import MAX_OUTPUT_BYTES
from gate.runners.parsers.logs import Log
from gate.runners.parsers.registry import TEST_READERS
from gate.runners.system.text import read_source

Stamps = dict[Path, tuple[int, int, int]]  # inode, time of the last write, size


def stamps(root: Path, pattern: str) -> Stamps:
    found = {}
    with suppress(OSError):
        for path in sorted({root / pattern, *root.glob(pattern)}):
            with suppress(OSError):
                if stat.S_ISREG((status := path.stat()).st_mode):
                    found[path] = (status.st_ino, status.st_mtime_ns, status.st_size)
    return found


class MissingResultFile(Exception):
    """Why there is no result to read."""


def fresh_texts(root: Path, pattern: str, before: Stamps) -> Iterator[str]:
    """Raises Missing, but only after all that can be read."""
    now = stamps(root, pattern)
    fresh = [path for path in now if now[path] != before.get(path)]
    if not fresh:
        raise MissingResultFile(
            f"it did not write {pattern}" + "; what is there is from an earlier run" * bool(now)
        )
    if sum(now[path][2] for path in fresh) > MAX_OUTPUT_BYTES:
        raise MissingResultFile(f"{pattern} is larger than {MAX_OUTPUT_BYTES >> 20} MiB")
    unreadable = []
    for path in fresh:
        try:
            yield read_source(path)
        except OSError as error:
            unreadable.append(f"{path.relative_to(root)} cannot be read ({error.strerror})")
    if unreadable:
        raise MissingResultFile(unreadable[0])


def read_fresh(root: Path, pattern: str, before: Stamps, *, format: str, stderr: str = "") -> Log:
    """`stderr` goes in front of each file's text."""
    log = Log()
    try:
        for text in fresh_texts(root, pattern, before):
            log += TEST_READERS[format](stderr + text) + Log(printed="" if format == "junit" else text)
    except MissingResultFile as missing:
        log += Log(gap=str(missing))
    return log
