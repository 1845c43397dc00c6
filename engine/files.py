"""Writing files atomically."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` on success. A full disk, kill or power cut leaves the old one."""
    target = path.resolve()
    if path.exists() and not _can_be_replaced(path, target):
        with path.open("wb") as file:
            yield file
        return
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())  # NFS reports a full disk only now
        _move(temporary, target)
    except OSError as error:
        error.filename = str(path)  # not the temporary file's
        raise
    finally:
        temporary.unlink(missing_ok=True)


def write_whole(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="surrogateescape"))


def empty(path: Path | None) -> None:
    """Truncate a file as a shell's `>` does, so that an unfinished command leaves no stale result."""
    if path and path.is_file() and not _is_a_stream(path):
        with suppress(OSError):  # the later write reports the error
            os.truncate(path, 0)


def _is_a_stream(path: Path) -> bool:
    return path.absolute().parent in map(Path, ("/dev", "/dev/fd", "/proc/self/fd"))


def _can_be_replaced(path: Path, target: Path) -> bool:
    """False for a pipe, a name for an open stream, and a file in a read-only folder."""
    return target.is_file() and not _is_a_stream(path) and os.access(target.parent, os.W_OK)


def _move(temporary: Path, target: Path) -> None:
    try:
        temporary.replace(target)
    except OSError as error:
        if error.errno not in (errno.EBUSY, errno.EPERM):
            raise
        shutil.copyfile(temporary, target)  # it is mounted into a container, or is another user's in /tmp
