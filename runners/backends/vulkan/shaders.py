"""Loading a shader: compiling it if it is GLSL, and reading what its SPIR-V asks for."""

import shutil
import struct
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from gate.engine.errors import InfrastructureError
from gate.runners.backends.base import KernelFault
from gate.runners.backends.compile_cache import build_id, cached, fingerprint
from gate.runners.backends.vulkan.capabilities import need_of
from gate.runners.system.text import read_source

MAGIC = 0x07230203
OP_ENTRY_POINT, OP_CAPABILITY, OP_TYPE_POINTER, OP_DECORATE = 15, 17, 32, 71
OP_TYPE_INT, OP_TYPE_FLOAT, OP_TYPE_STRUCT, OP_MEMBER_DECORATE = 21, 22, 30, 72
OP_EXECUTION_MODE, OP_EXECUTION_MODE_ID = 16, 331
OP_CONSTANT, OP_CONSTANT_COMPOSITE, OP_SPEC_CONSTANT, OP_SPEC_CONSTANT_COMPOSITE = 43, 44, 50, 51
SPEC_ID, BLOCK, BUILT_IN, BINDING, DESCRIPTOR_SET, OFFSET = 1, 2, 11, 33, 34, 35  # decorations
LOCAL_SIZE, LOCAL_SIZE_ID = 17, 38  # execution modes
WORKGROUP_SIZE = 25  # a built-in
UNIFORM, PUSH_CONSTANT = 2, 9  # storage classes


@dataclass(frozen=True)
class LocalSize:
    """The size of a workgroup along one axis."""

    default: int | None = None  # None if the shader computes it
    constant_id: int | None = None  # the specialisation constant that sets it


@dataclass(frozen=True)
class Shader:
    code: bytes
    entries: dict[str, tuple[LocalSize, ...]]  # each entry point's workgroup size
    needs: tuple[str, ...]
    bindings: int  # one more than the highest that it uses
    constants: frozenset[int]  # the ids of its specialisation constants
    pushed_floats: dict[int, bool]  # by its offset, whether each 32-bit push constant is a float

    @property
    def needs_full_subgroups(self) -> bool:
        """Cooperative matrices do. From SPIR-V 1.6 that goes without saying (VUID 10770)."""
        return "cooperativeMatrix" in self.needs and int.from_bytes(self.code[4:8], "little") < 0x10600


def instructions(code: bytes) -> Iterator[tuple[int, tuple[int, ...]]]:
    words = struct.unpack_from(f"<{len(code) // 4}I", code)
    if len(code) % 4 or len(words) < 5 or words[0] != MAGIC:
        raise ValueError("this is not a SPIR-V module")
    at = 5
    while at < len(words):
        length, opcode = words[at] >> 16, words[at] & 0xFFFF
        if not length or at + length > len(words):
            raise ValueError("the SPIR-V module is cut short")
        yield opcode, words[at + 1 : at + length]
        at += length


def inspect(code: bytes) -> Shader:
    functions, constants, blocks = {}, set(), set()
    needs, bindings = [], 0
    for opcode, operands in instructions(code):
        if opcode == OP_ENTRY_POINT:
            name = struct.pack(f"<{len(operands) - 2}I", *operands[2:]).partition(b"\0")[0]
            functions[name.decode(errors="replace")] = operands[1]
        elif opcode == OP_EXECUTION_MODE_ID and operands[1] == LOCAL_SIZE_ID:
            needs.append("maintenance4")  # VUID-RuntimeSpirv-LocalSizeId-06434
        elif opcode == OP_CAPABILITY and (need := need_of(operands[0])):
            needs.append(need)
        elif opcode == OP_DECORATE and operands[1] == BINDING:
            bindings = max(bindings, operands[2] + 1)
        elif opcode == OP_DECORATE and operands[1] == SPEC_ID:
            constants.add(operands[2])
        elif opcode == OP_DECORATE and operands[1] == BLOCK:
            blocks.add(operands[0])
        elif opcode == OP_DECORATE and operands[1] == DESCRIPTOR_SET and operands[2]:
            raise ValueError(f"it uses descriptor set {operands[2]}, and gate binds set 0 only")
        elif opcode == OP_TYPE_POINTER and operands[1] == UNIFORM and operands[2] in blocks:
            raise ValueError("it has a uniform block; gate passes only storage buffers and push constants")
    entries = {entry: _local_sizes(code, function) for entry, function in functions.items()}
    return Shader(
        code, entries, tuple(dict.fromkeys(needs)), bindings, frozenset(constants), _pushed_floats(code)
    )


def _local_sizes(code: bytes, function: int) -> tuple[LocalSize, ...]:
    """glslc gives `local_size_x_id` as the WorkgroupSize built-in, or from Vulkan 1.3 as LocalSizeId.

    The built-in takes precedence over either execution mode.
    """
    values, spec_ids, composites, built_in = {}, {}, {}, -1
    sizes, by_id = [LocalSize()] * 3, None
    for opcode, operands in instructions(code):
        if opcode == OP_EXECUTION_MODE and operands[:2] == (function, LOCAL_SIZE):
            sizes = [LocalSize(size) for size in operands[2:]]
        elif opcode == OP_EXECUTION_MODE_ID and operands[:2] == (function, LOCAL_SIZE_ID):
            by_id = operands[2:]
        elif opcode == OP_DECORATE and operands[1] == SPEC_ID:
            spec_ids[operands[0]] = operands[2]
        elif opcode == OP_DECORATE and operands[1:] == (BUILT_IN, WORKGROUP_SIZE):
            built_in = operands[0]
        elif opcode in (OP_CONSTANT, OP_SPEC_CONSTANT):
            values[operands[1]] = operands[2]
        elif opcode in (OP_CONSTANT_COMPOSITE, OP_SPEC_CONSTANT_COMPOSITE):
            composites[operands[1]] = operands[2:]
    if parts := composites.get(built_in, by_id):
        sizes = [LocalSize(values.get(part), spec_ids.get(part)) for part in parts]
    x, y, z = sizes
    return x, y, z


def _pushed_floats(code: bytes) -> dict[int, bool]:
    is_float, structs, offsets, blocks, outermost = {}, {}, {}, [], set()
    for opcode, operands in instructions(code):
        if opcode in (OP_TYPE_INT, OP_TYPE_FLOAT) and operands[1] == 32:
            is_float[operands[0]] = opcode == OP_TYPE_FLOAT
        elif opcode == OP_TYPE_STRUCT:
            structs[operands[0]] = operands[1:]
        elif opcode == OP_DECORATE and operands[1] == BLOCK:
            outermost.add(operands[0])
        elif opcode == OP_MEMBER_DECORATE and operands[2] == OFFSET:
            offsets[operands[:2]] = operands[3]
        elif opcode == OP_TYPE_POINTER and operands[1] == PUSH_CONSTANT and operands[2] in outermost:
            blocks.append(operands[2])
    if len(blocks) != 1:  # each entry point may have its own
        return {}
    members = {offsets.get((blocks[0], index)): type for index, type in enumerate(structs.get(blocks[0], ()))}
    return {at: is_float[type] for at, type in members.items() if at is not None and type in is_float}


def load_shader(source: Path, defines: Sequence[tuple[str, str]], options: Sequence[str]) -> Shader:
    if not source.is_file():
        raise KernelFault("compile_error", f"{source} does not exist")
    if source.suffix.lower() == ".spv":
        code = source.read_bytes()
    else:
        settings = (_compiler_id(_glslc(source)), tuple(defines), tuple(options))
        files = partial(fingerprint, source, options, start=source.parent)
        code = cached(source, settings, files, partial(compile_glsl, source, defines, options))
    try:
        return inspect(code)
    except (ValueError, IndexError) as error:
        raise KernelFault("compile_error", f"{source.name}: {error}") from None


def _glslc(source: Path) -> str:
    if not (glslc := shutil.which("glslc")):
        raise InfrastructureError(f"{source.name} needs glslc on PATH; install it, or declare the .spv file")
    return glslc


@cache
def _compiler_id(glslc: str) -> tuple[object, ...]:
    """All that goes into every compile: the program, the libraries that it names, and this module's flags."""
    return (
        build_id(glslc),
        subprocess.run([glslc, "--version"], capture_output=True).stdout,
        build_id(__file__),
    )


def compile_glsl(source: Path, defines: Sequence[tuple[str, str]] = (), options: Sequence[str] = ()) -> bytes:
    macros = [f"-D{name}={value}" for name, value in defines]
    flags = ["-fshader-stage=compute", "--target-env=vulkan1.2", "-I.", *macros, *options]
    command = [_glslc(source), *flags, "-", "-o", "-"]
    done = subprocess.run(command, input=read_source(source).encode(), cwd=source.parent, capture_output=True)
    if done.returncode:
        lines = done.stderr.decode(errors="replace").replace("<stdin>", source.name).strip().splitlines()
        raise KernelFault("compile_error", "\n".join(lines[:5]))
    return done.stdout
