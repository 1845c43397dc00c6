"""The cache of compiled kernels, by the content of their sources, their settings and the compiler."""

import hashlib
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from gate.runners.backends.includes import Untraceable

CACHE_VARIABLE = "GATE_CACHE_DIR"  # "off" keeps nothing from one command to the next
FOLDER_VARIABLE = "GATE_COMPILED"  # for one temporary checkout, whose files are sure not to change
MAX_BYTES = 512 << 20
_DIGEST_BYTES = 32


def kept(
    source: Path,
    settings: tuple[object, ...],
    fingerprint: Callable[[], str],
    compile_it: Callable[[], bytes],
) -> bytes:
    """`settings` names the compiler too, and `fingerprint` covers every file that it may read."""
    files = _traced(fingerprint)
    lasting = _entry(cache_folder(), source.name, files, settings) if files else None
    temporary = _entry(os.environ.get(FOLDER_VARIABLE), source, source.read_bytes(), settings)
    for path in filter(None, (lasting, temporary)):
        if content := _read(path):
            return content
    content = compile_it()
    # A file that was saved during the compile would put new code under the old name.
    if not (lasting and files == _traced(fingerprint) and _write(lasting, content)) and temporary:
        _write(temporary, content)
    return content


def cache_folder() -> Path | None:
    if named := os.environ.get(CACHE_VARIABLE):
        return None if named.lower() == "off" else Path(named, "compiled")
    with suppress(RuntimeError):  # there is no home folder
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpu-kernel-gate", "compiled")
    return None


def stamp(program: str) -> tuple[int, str]:
    """Tells builds of a compiler apart that report one version. A binary's start holds its build id."""
    with Path(program).open("rb") as file:
        return os.fstat(file.fileno()).st_size, hashlib.sha256(file.read(1 << 20)).hexdigest()


def _traced(fingerprint: Callable[[], str]) -> str | None:
    with suppress(Untraceable, OSError):
        return fingerprint()
    return None


def _entry(folder: Path | str | None, *key: object) -> Path | None:
    return Path(folder, hashlib.sha256(repr(key).encode()).hexdigest()) if folder else None


def _seal(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _read(path: Path) -> bytes | None:
    """None for a damaged entry too."""
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == _seal(path, content := stored[_DIGEST_BYTES:]):
            with suppress(OSError):
                os.utime(path)
            return content
    return None


def _write(path: Path, content: bytes) -> bool:
    with suppress(OSError):
        _make_room(path.parent)
        (partial := path.with_suffix(f".{uuid.uuid4().hex}")).write_bytes(_seal(path, content) + content)
        partial.replace(path)
        return True
    return False


@cache  # once in each process
def _make_room(folder: Path) -> None:
    """Remove the entries that were used longest ago."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(FileNotFoundError):  # another process is doing the same
        entries = [(path.stat(), path) for path in folder.glob("[0-9a-f]" * 64 + "*")]
        total = 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            if (total := total + status.st_size) > MAX_BYTES:
                path.unlink()
