"""The types that both gate and a libggml build know, and the numbers that the build gives them."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from gate.engine.errors import UsageError
from gate.reference.formats import GGUF_TYPES, gguf_format

INDEX_TYPES = ("I32", "I64")

# libggml does not say how many types it has, and asking past the last aborts or reads wild memory.
# So a process of its own asks, until it has found every name or dies.
_LIST_TYPES = """
import ctypes, sys
ggml, wanted = ctypes.CDLL(sys.argv[1]), set(sys.argv[2:])
ggml.ggml_type_name.restype = ctypes.c_char_p
for number in range(256):
    name = (ggml.ggml_type_name(number) or b"").decode().upper()
    if name in wanted:
        wanted.remove(name)
        print(name, number, ggml.ggml_blck_size(number), ggml.ggml_type_size(number), flush=True)
    if not wanted:
        break
"""


@dataclass(frozen=True)
class Type:
    number: int
    block: int
    block_bytes: int


def known_types(library: Path) -> dict[str, Type]:
    """By gate's names for them."""
    command = [sys.executable, "-I", "-S", "-c", _LIST_TYPES, str(library), *GGUF_TYPES, *INDEX_TYPES]
    lines = subprocess.run(command, capture_output=True, text=True, check=False).stdout.splitlines()
    types = {name: Type(*map(int, numbers)) for name, *numbers in map(str.split, lines)}
    if "F32" not in types:
        raise UsageError(f"{library.name} does not list ggml's types, so it is not a libggml that gate knows")
    return types


def mismatch(name: str, theirs: Type) -> str | None:
    """Say so if a fork has given one of GGUF's names to other blocks."""
    ours = gguf_format(name)
    if (theirs.block, theirs.block_bytes) == (ours.block, ours.block_bytes):
        return None
    return (
        f"this libggml packs {theirs.block} {name} values in {theirs.block_bytes} bytes, "
        f"where GGUF packs {ours.block} in {ours.block_bytes}"
    )
