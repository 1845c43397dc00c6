"""The cache of compiled kernels, keyed by their sources, their settings and the compiler.

NVRTC does not say which files it read, so `fingerprint` follows every `#include`, whatever `#if` it stands
under, into every folder where it might be found. Finding too many only costs a compile, while missing one
would test stale code.
"""

import hashlib
import os
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from gate.engine.text import possessive
from gate.runners.system.cache import cache_root

FOLDER_VARIABLE = "GATE_COMPILED"  # for one temporary checkout, whose files are sure not to change
MAX_BYTES = 512 << 20
MAX_FILES = 5000  # that one source may include
_DIGEST_BYTES = 32

_GAP = possessive(r"[ \t\f\v]|/\*(?s:.*?)\*/").encode()
_INCLUDE = re.compile(
    rb"(?:(?:#|%:|\?\?=)" + _GAP + rb"(?:include(?:_next)?|import|embed)\b"
    rb"|__has_(?:include(?:_next)?|embed)" + _GAP + rb"\()" + _GAP + rb'(?:"([^"\n]*)"|<([^>\n]*)>)?'
)
_TIME_MACRO = re.compile(rb"__DATE__|__TIME(?:STAMP)?__")
_INCLUDE_OPTION = re.compile(r"(?:-I\s*=?|--include-path[= ])\s*(\S.*)")
# Macros and switches such as -O, --use_fast_math or --std=c++17, which name no file.
_HARMLESS_OPTION = re.compile(r"(?!.*(?:include|pch|file|dir|path))-[\w+=,.-]*|-[DU]\w+(?:=.*)?", re.I)


class Untraceable(Exception):
    """What the compiler reads cannot be told from the text, as when a macro names a header."""


def cached(
    source: Path, settings: tuple[object, ...], fingerprint: Callable[[], str], build: Callable[[], bytes]
) -> bytes:
    """What `build` returns. `settings` names the compiler too, and `fingerprint` covers all that it reads."""
    files = _try_fingerprint(fingerprint)
    lasting = _entry(cache_folder(), source.name, files, settings) if files else None
    temporary = _entry(os.environ.get(FOLDER_VARIABLE), source, source.read_bytes(), settings)
    for path in (lasting, temporary):
        if path and (content := _read(path)):
            return content
    content = build()
    # A file that was saved during the compile would put new code under the old name.
    if not (lasting and files == _try_fingerprint(fingerprint) and _write(lasting, content)) and temporary:
        _write(temporary, content)
    return content


def cache_folder() -> Path | None:
    root = cache_root()
    return root and root / "compiled"


def build_id(program: str) -> tuple[int, str]:
    """A file's size and a hash of its start, to tell apart two builds that report one version."""
    with Path(program).open("rb") as file:
        return os.fstat(file.fileno()).st_size, hashlib.sha256(file.read(1 << 20)).hexdigest()


def _try_fingerprint(fingerprint: Callable[[], str]) -> str | None:
    with suppress(Untraceable, OSError):
        return fingerprint()
    return None


def _entry(folder: Path | str | None, *key: object) -> Path | None:
    return Path(folder, hashlib.sha256(repr(key).encode()).hexdigest()) if folder else None


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _read(path: Path) -> bytes | None:
    """An entry's content, or None if it is absent or damaged."""
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == _checksum(path, content := stored[_DIGEST_BYTES:]):
            with suppress(OSError):
                os.utime(path)
            return content
    return None


def _write(path: Path, content: bytes) -> bool:
    with suppress(OSError):
        _evict(path.parent)
        (partial := path.with_suffix(f".{uuid.uuid4().hex}")).write_bytes(_checksum(path, content) + content)
        partial.replace(path)
        return True
    return False


@cache  # once in each process
def _evict(folder: Path) -> None:
    """Remove the entries that were used longest ago."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(FileNotFoundError):  # another process is doing the same
        entries = [(path.stat(), path) for path in folder.glob("[0-9a-f]" * 64 + "*")]
        total = 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            if (total := total + status.st_size) > MAX_BYTES:
                path.unlink()


def fingerprint(source: Path, options: Sequence[str], *, start: Path, toolkit: Sequence[Path] = ()) -> str:
    return trace(source, options, start=start, toolkit=toolkit)[0]


def trace(
    source: Path, options: Sequence[str], *, start: Path, toolkit: Sequence[Path] = ()
) -> tuple[str, list[Path]]:
    """A digest of the source and all that it may include, wherever the project lies, and those files.

    Folders in `options` are relative to `start`. `toolkit` has the compiler's own folders of headers.
    """
    searched = [start / folder for folder in _include_folders(options)]
    if not all(map(os.path.isdir, searched)):  # the compiler may read that option in another way
        raise Untraceable
    toolkit = [folder.resolve() for folder in toolkit]
    folders = [source.parent, start, *searched, *toolkit]
    digest, pending = hashlib.sha256(), [_normalised(source)]
    numbers = {pending[0]: 0}
    for path in pending:
        scan = _toolkit_file if any(map(path.is_relative_to, toolkit)) else _project_file
        content, names = scan(path)
        digest.update(content)
        # Compilers differ on whether a link's neighbours count, or its target's.
        places = [path.parent, path.resolve().parent, *folders]
        for candidate in (folder / name for name in names for folder in places):
            header = _normalised(candidate) if os.path.isfile(candidate) else None  # noqa: PTH113 (never raises)
            if header and header not in numbers:
                numbers[header] = len(pending)
                pending.append(header)
            digest.update(b"%d," % (numbers[header] if header else -1))
        if len(pending) > MAX_FILES:
            raise Untraceable
    return digest.hexdigest(), pending


def _normalised(path: Path) -> Path:
    return path.parent.resolve() / path.name


def _include_folders(options: Sequence[str]) -> Iterator[str]:
    for before, option in zip(["", *options], options, strict=False):
        if before == "-I":
            yield option
        elif option != "-I" and (folder := _INCLUDE_OPTION.fullmatch(option)):
            yield folder[1]
        elif not _HARMLESS_OPTION.fullmatch(option):
            raise Untraceable


def _read_file(path: Path) -> tuple[bytes, bytes]:
    """A file's digest, and its text with continued lines joined."""
    content = path.read_bytes()
    return hashlib.sha256(content).digest(), re.sub(rb"\\[ \t]*(?:\r\n?|\n)", b"", content)


def _project_file(path: Path) -> tuple[bytes, list[str]]:
    digest, text = _read_file(path)
    names = [quoted or bracketed for quoted, bracketed in _INCLUDE.findall(text)]
    # A zero byte means UTF-16, and a backslash a path that compilers read in different ways.
    if not all(names) or b"\\" in b"".join(names) or b"\0" in text or _TIME_MACRO.search(text):
        raise Untraceable
    return digest, list(map(os.fsdecode, names))


@cache
def _toolkit_file(path: Path) -> tuple[bytes, list[str]]:
    """As `_project_file`, but a macro may name a header: the toolkit's all change together."""
    digest, text = _read_file(path)
    return digest, [os.fsdecode(name) for pair in _INCLUDE.findall(text) for name in pair if name]
