"""Writing a file whole or not at all."""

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
    """The file to write into. After a full disk, a kill or a power cut, `path` is whole or as it was."""
    target = path.resolve()
    if path.exists() and not _can_be_replaced(path, target):
        with path.open("wb") as file:
            yield file
        return
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())  # NFS reports a full disk only now
        _move(draft, target)
    except OSError as error:
        error.filename = str(path)  # and not the draft
        raise
    finally:
        draft.unlink(missing_ok=True)


def write_whole(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="surrogateescape"))


def empty(path: Path | None) -> None:
    """As a shell's `>` does, so that a command that never finishes leaves no earlier result in its place."""
    if path and path.is_file() and not _is_a_stream(path):
        with suppress(OSError):  # writing it will say why
            os.truncate(path, 0)


def _is_a_stream(path: Path) -> bool:
    return path.absolute().parent in map(Path, ("/dev", "/dev/fd", "/proc/self/fd"))


def _can_be_replaced(path: Path, target: Path) -> bool:
    """Not a pipe, a name for an open stream, or a file in a folder that we may not write."""
    return target.is_file() and not _is_a_stream(path) and os.access(target.parent, os.W_OK)


def _move(draft: Path, target: Path) -> None:
    try:
        draft.replace(target)
    except OSError as error:
        if error.errno not in (errno.EBUSY, errno.EPERM):
            raise
        shutil.copyfile(draft, target)  # it is mounted into a container, or is another user's in /tmp
