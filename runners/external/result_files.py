"""The files into which a command writes its results. One left by an earlier run is never read."""

import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gate.runners.external.shell import MAX_OUTPUT_BYTES
from gate.runners.system.text import read_source

Stamps = dict[Path, tuple[int, int, int]]  # inode, time of the last write, size


def stamps(root: Path, pattern: str) -> Stamps:
    by_path = {}
    with suppress(OSError):
        for path in sorted({root / pattern, *root.glob(pattern)}):
            with suppress(OSError):
                if stat.S_ISREG((status := path.stat()).st_mode):
                    by_path[path] = (status.st_ino, status.st_mtime_ns, status.st_size)
    return by_path


class MissingResultFile(Exception):
    """Why there is no result to read."""


def fresh_texts(root: Path, pattern: str, before: Stamps) -> Iterator[str]:
    """The files written since `before`. An unreadable one raises MissingResultFile after the others."""
    now = stamps(root, pattern)
    fresh = [path for path in now if now[path] != before.get(path)]
    if not fresh:
        stale = "; what is there is from an earlier run" if now else ""
        raise MissingResultFile(f"it did not write {pattern}{stale}")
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
