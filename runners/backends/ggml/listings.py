"""The types and ops that a libggml build has."""

import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gate.reference.block_formats import GGUF_TYPES, Format
from gate.runners.backends.emulation import needs_emulation
from gate.runners.backends.ggml.emulator import Emulator

# libggml does not say how many types it has, and asking past the last aborts or reads wild memory.
# So a process of its own asks, until it has found every name or dies.
_LIST_TYPES = """
import ctypes, sys
ggml, wanted = load(sys.argv[1]), set(sys.argv[2:])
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
ggml = load(sys.argv[1])
ggml.ggml_type_name.restype, ggml.ggml_is_quantized.restype = ctypes.c_char_p, ctypes.c_bool
for number in range(256):
    name = (ggml.ggml_type_name(number) or b"").decode()
    if name == "NONE":
        break
    if name.isidentifier() and ggml.ggml_blck_size(number) > 0 and ggml.ggml_is_quantized(number):
        print(name.upper(), flush=True)
"""
_LIST_OPS = """
import ctypes, re, resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
ggml = load(sys.argv[1])
names = ["ggml_op_name", "ggml_unary_op_name", "ggml_glu_op_name"]
tables = [getattr(ggml, name) for name in names if hasattr(ggml, name)]
for table in tables:
    table.restype = ctypes.c_char_p
name_of = tables[int(sys.argv[2])]
for number in range(1024):  # past its end may lie another of the tables
    name = (name_of(number) or b"").decode()
    if not re.fullmatch("[A-Z][A-Z0-9_]*", name) or (number and name.encode() in [t(0) for t in tables]):
        break
    print(name, flush=True)
"""
_EMULATED_LOAD = f"""
from {Emulator.__module__} import ArmCpu, Emulator
load = Emulator(ArmCpu(128)).open
"""
_NOT_OPS = ("NONE", "UNARY", "GLU")  # the last two stand for tables of their own
_ACTIVATIONS_ONLY = ("Q8_1", "Q8_K")  # no model is stored in these


@dataclass(frozen=True)
class GgmlType:
    number: int
    block: int
    block_bytes: int


def _python_for(script: str, library: Path) -> list[str]:
    if needs_emulation(library):
        return [sys.executable, "-P", "-c", _EMULATED_LOAD + script, str(library)]
    return [sys.executable, "-I", "-S", "-c", f"from ctypes import CDLL as load{script}", str(library)]


def find_types(library: Path, names: Sequence[str]) -> dict[str, GgmlType]:
    """The named types that the build has, in whatever letter case it spells them."""
    spellings = {name.upper(): name for name in names}
    command = [*_python_for(_LIST_TYPES, library), *spellings]
    lines = subprocess.run(command, capture_output=True, text=True, check=False).stdout.splitlines()
    return {spellings[name]: GgmlType(*map(int, numbers)) for name, *numbers in map(str.split, lines)}


def _listed(script: str, library: Path, env: Mapping[str, str], *arguments: str) -> list[str]:
    command = [*_python_for(script, library), *arguments]
    quiet = {**env, "GGML_NO_BACKTRACE": "1"}
    return subprocess.run(command, capture_output=True, text=True, env=quiet, check=False).stdout.split()


def unknown_types(library: Path, env: Mapping[str, str]) -> list[str]:
    """The build's quantised types that gate has no format for."""
    known = (*map(str.upper, GGUF_TYPES), *_ACTIVATIONS_ONLY)
    return [name for name in _listed(_LIST_QUANTISED, library, env) if name not in known]


def op_names(library: Path, env: Mapping[str, str]) -> list[str]:
    """The build's ops, as `ggml_op_desc` names them."""
    names = (name for table in "012" for name in _listed(_LIST_OPS, library, env, table))
    return [name for name in dict.fromkeys(names) if name not in _NOT_OPS]


def mismatch(expected: Format, actual: GgmlType, source: str = "GGUF") -> str | None:
    """A message, if the build's type of this name has another block size than the format."""
    if (actual.block, actual.block_bytes) == (expected.block, expected.block_bytes):
        return None
    packing = f"{actual.block} {expected.name} values in {actual.block_bytes} bytes"
    return f"this libggml packs {packing}, where {source} packs {expected.block} in {expected.block_bytes}"
