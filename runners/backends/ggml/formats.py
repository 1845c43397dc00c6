"""The types that both gate and a libggml build know, and the numbers that the build gives them."""

import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gate.reference.formats import GGUF_TYPES, Format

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
_LIST_QUANTISED = """
import ctypes, resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
ggml = ctypes.CDLL(sys.argv[1])
ggml.ggml_type_name.restype, ggml.ggml_is_quantized.restype = ctypes.c_char_p, ctypes.c_bool
for number in range(256):
    name = (ggml.ggml_type_name(number) or b"").decode()
    if name == "NONE":
        break
    if name.isidentifier() and ggml.ggml_blck_size(number) > 0 and ggml.ggml_is_quantized(number):
        print(name.upper(), flush=True)
"""
_ACTIVATIONS_ONLY = ("Q8_1", "Q8_K")  # no model is stored in these


@dataclass(frozen=True)
class Type:
    number: int
    block: int
    block_bytes: int


def find_types(library: Path, names: Sequence[str]) -> dict[str, Type]:
    """Those that the build has, in whatever letter case it spells them."""
    spellings = {name.upper(): name for name in names}
    command = [sys.executable, "-I", "-S", "-c", _LIST_TYPES, str(library), *spellings]
    lines = subprocess.run(command, capture_output=True, text=True, check=False).stdout.splitlines()
    return {spellings[name]: Type(*map(int, numbers)) for name, *numbers in map(str.split, lines)}


def unknown_types(library: Path, env: Mapping[str, str]) -> list[str]:
    """The build's quantised types that gate has no format for."""
    command = [sys.executable, "-I", "-S", "-c", _LIST_QUANTISED, str(library)]
    quiet = {**env, "GGML_NO_BACKTRACE": "1"}
    names = subprocess.run(command, capture_output=True, text=True, env=quiet, check=False).stdout.split()
    return [name for name in names if name not in (*map(str.upper, GGUF_TYPES), *_ACTIVATIONS_ONLY)]


def mismatch(ours: Format, theirs: Type) -> str | None:
    """Say so if the build gives a format's name to other blocks."""
    if (theirs.block, theirs.block_bytes) == (ours.block, ours.block_bytes):
        return None
    return (
        f"this libggml packs {theirs.block} {ours.name} values in {theirs.block_bytes} bytes, "
        f"where {'GGUF' if ours.name in GGUF_TYPES else 'the suite'} packs {ours.block} in {ours.block_bytes}"
    )
