"""Every file that compiling a CUDA or GLSL source could read.

NVRTC does not say which files it read, so this follows every `#include`, whatever `#if` it stands under,
into every folder where it might be found. Finding too many only costs a compile, while missing one would
test stale code.
"""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

MAX_FILES = 5000

_GAP = rb"(?:[ \t\f\v]|/\*(?s:.*?)\*/)*+"
_NAMED = re.compile(
    rb"(?:(?:#|%:|\?\?=)" + _GAP + rb"(?:include(?:_next)?|import|embed)\b"
    rb"|__has_(?:include(?:_next)?|embed)" + _GAP + rb"\()" + _GAP + rb'(?:"([^"\n]*)"|<([^>\n]*)>)?'
)
_CHANGING = re.compile(rb"__DATE__|__TIME(?:STAMP)?__")
_SEARCHED = re.compile(r"(?:-I\s*=?|--include-path[= ])\s*(\S.*)")
# Macros and switches such as -O, --use_fast_math or --std=c++17, which name no file.
_HARMLESS = re.compile(r"(?!.*(?:include|pch|file|dir|path))-[\w+=,.-]*|-[DU]\w+(?:=.*)?", re.I)


class Untraceable(Exception):
    """What the compiler reads cannot be told from the text, as when a macro names a header."""


def fingerprint(source: Path, options: Sequence[str], *, start: Path, toolkit: Sequence[Path] = ()) -> str:
    """A digest of the source and all that it may include, wherever the project lies.

    Folders in `options` are relative to `start`. `toolkit` has the compiler's own folders of headers.
    """
    searched = [start / folder for folder in _searched(options)]
    if not all(map(os.path.isdir, searched)):  # the compiler may read that option in another way
        raise Untraceable
    toolkit = [folder.resolve() for folder in toolkit]
    folders = [source.parent, start, *searched, *toolkit]
    digest, pending = hashlib.sha256(), [_placed(source)]
    numbers = {pending[0]: 0}
    for path in pending:
        content, names = _toolkit_file(path) if any(map(path.is_relative_to, toolkit)) else _own_file(path)
        digest.update(content)
        # Compilers differ on whether a link's neighbours count, or its target's.
        places = [path.parent, path.resolve().parent, *folders]
        for candidate in (folder / name for name in names for folder in places):
            found = _placed(candidate) if os.path.isfile(candidate) else None  # noqa: PTH113 (never raises)
            if found and found not in numbers:
                numbers[found] = len(pending)
                pending.append(found)
            digest.update(b"%d," % (numbers[found] if found else -1))
        if len(pending) > MAX_FILES:
            raise Untraceable
    return digest.hexdigest()


def _placed(path: Path) -> Path:
    return path.parent.resolve() / path.name


def _searched(options: Sequence[str]) -> Iterator[str]:
    for before, option in zip(["", *options], options, strict=False):
        if before == "-I":
            yield option
        elif option != "-I" and (folder := _SEARCHED.fullmatch(option)):
            yield folder[1]
        elif not _HARMLESS.fullmatch(option):
            raise Untraceable


def _read(path: Path) -> tuple[bytes, bytes]:
    """A file's digest, and its text with continued lines joined."""
    content = path.read_bytes()
    return hashlib.sha256(content).digest(), re.sub(rb"\\[ \t]*(?:\r\n?|\n)", b"", content)


def _own_file(path: Path) -> tuple[bytes, list[str]]:
    digest, text = _read(path)
    names = [quoted or bracketed for quoted, bracketed in _NAMED.findall(text)]
    # A zero byte means UTF-16, and a backslash a path that compilers read in different ways.
    if not all(names) or b"\\" in b"".join(names) or b"\0" in text or _CHANGING.search(text):
        raise Untraceable
    return digest, list(map(os.fsdecode, names))


@cache
def _toolkit_file(path: Path) -> tuple[bytes, list[str]]:
    """Its macros name only the toolkit's own headers, which change together."""
    digest, text = _read(path)
    return digest, [os.fsdecode(name) for pair in _NAMED.findall(text) for name in pair if name]
