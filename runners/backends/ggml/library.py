"""A libggml build, loaded into this process: its functions, version, types and backends."""

import ctypes
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache, cached_property
from itertools import product
from pathlib import Path
from typing import Any

import psutil

from gate.engine.errors import DeviceUnavailable, InfrastructureError, UsageError
from gate.reference.block_formats import GGUF_TYPES, Format
from gate.runners.backends.emulation import SVE_CPUS, ArmCpu, needs_emulation
from gate.runners.backends.ggml.build import RPC, Build, backend_name, find_build, is_ggml_library
from gate.runners.backends.ggml.emulator import CONTEXT_BYTES, Emulator, ThisProcess
from gate.runners.backends.ggml.listings import GgmlType, find_types, mismatch
from gate.runners.system.text import read_source

Handle = int  # a pointer to any of ggml's structs

INDEX_TYPES = ("I32", "I64")


class InitParams(ctypes.Structure):
    _fields_ = [("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool)]


class GgmlTensor(ctypes.Structure):
    """ggml's struct, as it has been since late 2024. `Library.check_layout` holds a build to it."""

    _fields_ = [
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int),
        ("op_params", ctypes.c_int32 * 16),
        ("flags", ctypes.c_int32),
        ("src", c_void_p * 10),
        ("view_src", c_void_p),
        ("view_offs", c_size_t),
        ("data", c_void_p),
        ("name", ctypes.c_char * 64),  # a build may make it longer
    ]

    @property
    def _as_parameter_(self) -> Handle:
        return ctypes.addressof(self)

    @property
    def shape(self) -> tuple[int, ...]:
        """In NumPy's order, which reads backwards from `ne`."""
        return tuple(self.ne)[::-1]

    @property
    def root(self) -> "GgmlTensor":
        """The tensor that owns its bytes."""
        return GgmlTensor.from_address(self.view_src) if self.view_src else self


_P = c_void_p
# name without "ggml_": (result, *arguments)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "version": (c_char_p,),
    "commit": (c_char_p,),
    "init": (_P, InitParams),
    "free": (None, _P),
    "new_tensor_4d": (_P, _P, c_int, *[c_int64] * 4),
    "nbytes": (c_size_t, _P),
    "new_graph": (_P, _P),
    "build_forward_expand": (None, _P, _P),
    "get_first_tensor": (_P, _P),
    "get_next_tensor": (_P, _P, _P),
    "set_output": (None, _P),
    "get_name": (c_void_p, _P),
    "type_name": (c_char_p, c_int),
    "op_desc": (c_char_p, _P),
    "prec_set_acc": (None, _P, c_int),
    "soft_max_add_sinks": (None, _P, _P),
    "flash_attn_ext_add_sinks": (None, _P, _P),
    "rope_set_offset": (None, _P, c_int),
    "rope_set_truncate": (None, _P, c_bool),
    "backend_load": (_P, c_char_p),
    "backend_reg_count": (c_size_t,),
    "backend_reg_get": (_P, c_size_t),
    "backend_reg_name": (c_char_p, _P),
    "backend_reg_dev_count": (c_size_t, _P),
    "backend_reg_dev_get": (_P, _P, c_size_t),
    "backend_reg_get_proc_address": (_P, _P, c_char_p),
    "backend_dev_description": (c_char_p, _P),
    "backend_dev_type": (c_int, _P),
    "backend_dev_memory": (None, _P, _P, _P),
    "backend_dev_init": (_P, _P, c_char_p),
    "backend_buffer_free": (None, _P),
    "backend_buffer_reset": (None, _P),
    "backend_buffer_get_base": (_P, _P),
    "backend_buffer_is_host": (c_bool, _P),
    "backend_dev_buffer_type": (_P, _P),
    "backend_dev_supports_op": (c_bool, _P, _P),
    "backend_buft_alloc_buffer": (_P, _P, c_size_t),
    "backend_buft_get_alloc_size": (c_size_t, _P, _P),
    "backend_tensor_alloc": (None, _P, _P, _P),  # this and the next return a status only in later versions
    "backend_view_init": (None, _P),
    "backend_tensor_copy": (None, _P, _P),
    "backend_tensor_set": (None, _P, _P, c_size_t, c_size_t),
    "backend_tensor_get": (None, _P, _P, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, _P, _P),
    "backend_graph_compute_async": (c_int, _P, _P),
    "backend_tensor_copy_async": (None, _P, _P, _P, _P),
    "backend_synchronize": (None, _P),
    "backend_tensor_get_async": (None, _P, _P, _P, c_size_t, c_size_t),
    "backend_dev_host_buffer_type": (_P, _P),
    "backend_event_new": (_P, _P),
    "backend_event_record": (None, _P, _P),
    "backend_event_synchronize": (None, _P),
}
_FORMER_NAMES = {"prec_set_acc": "flash_attn_ext_set_prec"}  # gate calls it only for attention


class MissingSymbol(Exception):
    """This version or fork of libggml lacks a function."""


class Api:
    """`api.mul_mat` is `ggml_mul_mat`, from the first library that has it."""

    def __init__(self, libraries: Sequence[ctypes.CDLL]) -> None:
        self._libraries = libraries
        self._ops: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = self.find(name)
        function.restype, *arguments = _SIGNATURES[name]
        function.argtypes = arguments
        setattr(self, name, function)
        return function  # type: ignore[no-any-return]

    def find(self, name: str) -> Any:
        for spelling, library in product((name, _FORMER_NAMES.get(name, name)), self._libraries):
            with suppress(AttributeError):
                return library[f"ggml_{spelling}"]
        raise MissingSymbol(f"this libggml has no ggml_{name}")

    def apply(self, name: str, context: Handle, *arguments: Any) -> GgmlTensor:
        """Add a node, such as "mul_mat". Each argument's C type follows from its Python type."""
        if name not in self._ops:
            self._ops[name] = self.find(name)
            self._ops[name].restype = c_void_p
        return GgmlTensor.from_address(self._ops[name](c_void_p(context), *map(_c_argument, arguments)))


class EmulatedApi(Api):
    """The calls that take this process's memory go through that which it shares with the emulator."""

    def __init__(self, libraries: Sequence[ctypes.CDLL], emulator: Emulator) -> None:
        super().__init__(libraries)
        self._emulator, self._direct = emulator, Api(libraries)
        self._memory: dict[Handle, int] = {}  # of each context

    def init(self, params: InitParams) -> Handle:
        memory = self._emulator.free_contexts.pop()
        context: Handle = self._direct.init(InitParams(min(params.mem_size, CONTEXT_BYTES), memory, True))
        self._memory[context] = memory
        return context

    def free(self, context: Handle) -> None:
        self._emulator.free_contexts.append(self._memory.pop(context))
        self._direct.free(context)

    def backend_tensor_set(self, *arguments: Any) -> None:
        self._emulator.send(self._direct.backend_tensor_set, *arguments)

    def backend_tensor_get(self, *arguments: Any) -> None:
        self._emulator.receive(self._direct.backend_tensor_get, *arguments)


def _c_argument(value: Any) -> Any:
    """On 64-bit Linux every integer argument fills a register or a stack slot, whatever its width."""
    if isinstance(value, GgmlTensor):
        return ctypes.byref(value)
    if isinstance(value, list):
        return (c_int * len(value))(*value)
    return c_float(value) if isinstance(value, float) else c_int64(value or 0)


def text(characters: bytes | None) -> str:
    return (characters or b"").decode(errors="replace").strip()


def load(folder: str, cpu: ArmCpu = SVE_CPUS[0]) -> "Library":
    """`cpu` is what to emulate, if the build is for Arm."""
    return _load(folder, cpu)  # a cache tells a default from the same value given, and would start qemu twice


@cache
def _load(folder: str, cpu: ArmCpu) -> "Library":
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")  # an assertion would otherwise start a debugger
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # idle threads would spin while gate judges
    build = find_build(Path(folder))
    return Library(build, Emulator(cpu) if needs_emulation(build.base) else ThisProcess())


class Library:
    def __init__(self, build: Build, process: ThisProcess | Emulator) -> None:
        self.build, self.process = build, process
        self._errors: dict[Path, str] = {}
        # Each part is opened by its path before libggml asks for it by name. The loader would otherwise
        # follow LD_LIBRARY_PATH, or the run path of a build that was copied, into another build.
        parts = [build.base, *(path for paths in build.backends.values() for path in paths), build.main]
        self._opened = {path: opened for path in parts if (opened := self._open(path))}
        if build.base not in self._opened:
            raise UsageError(f"{build.base.name} does not load: {self._errors[build.base]}")
        libraries = [self._opened[path] for path in (build.base, build.main) if path in self._opened]
        self.api = EmulatedApi(libraries, process) if isinstance(process, Emulator) else Api(libraries)

    def procedure(self, registry: Handle, name: str, restype: Any, *argtypes: Any) -> Any:
        """A function that only some backends have, or None."""
        address = self.api.backend_reg_get_proc_address(registry, f"ggml_backend_{name}".encode())
        return self.process.function_at(address, restype, *argtypes) if address else None

    def pointers_at(self, address: Handle | None) -> Iterator[Handle]:
        """An array that a null pointer ends."""
        while address and (pointer := self.process.pointer_at(address)):
            yield pointer
            address += ctypes.sizeof(c_void_p)

    def _open(self, path: Path) -> Any:
        try:
            return self.process.open(path)
        except OSError as error:
            self._errors[path] = str(error).replace(f"{path}: ", "")
            return None

    @cached_property
    def version(self) -> str:
        """Such as "0.12.0", or nothing in builds that do not say."""
        with suppress(MissingSymbol):
            return text(self.api.version())
        return ""

    @cached_property
    def version_numbers(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.version)))

    @property
    def description(self) -> str:
        with suppress(MissingSymbol):
            if (commit := text(self.api.commit())) not in ("", "unknown"):
                return f"ggml {self.version} ({commit})"
        return f"ggml {self.version}".strip()

    @cached_property
    def types(self) -> dict[str, GgmlType]:
        """The types that both gate and the build know, by gate's names for them."""
        types = find_types(self.build.base, [*GGUF_TYPES, *INDEX_TYPES])
        if "F32" not in types:
            name = self.build.base.name
            raise UsageError(f"{name} does not list ggml's types, so it is not a libggml that gate knows")
        return types

    def check_layout(self) -> None:
        context = self.api.init(InitParams(1 << 12, None, True))
        try:
            tensor = self.api.new_tensor_4d(context, self.types["F32"].number, 2, 3, 4, 5)
            view = self.api.apply("transpose", context, GgmlTensor.from_address(tensor))
            found = view.shape, view.view_src, self.api.get_name(view) - ctypes.addressof(view)
        finally:
            self.api.free(context)
        if found != ((5, 4, 2, 3), tensor, GgmlTensor.name.offset):
            raise UsageError("this libggml lays out its tensors in a way that gate does not know")

    def constant(self, name: str) -> int | None:
        """A number that the build's ggml.h gives a name to, if the header is here."""
        match = re.search(rf"\b{name}\s*=?\s*(\d+)\b", self._header)
        return int(match[1]) if match else None

    @cached_property
    def _header(self) -> str:
        header = self.build.header("ggml.h")
        return re.sub("//.*", "", read_source(header)) if header else ""

    @cached_property
    def type_names(self) -> dict[int, str]:
        return {type.number: name for name, type in self.types.items()}

    def add_types(self, formats: Sequence[Format]) -> None:
        """Add a suite's own formats, each of which the build must have."""
        types = find_types(self.build.base, [fmt.name for fmt in formats]) if formats else {}
        for fmt in formats:
            if fmt.name not in types:
                raise UsageError(f"this libggml has no type that ggml_type_name calls {fmt.name}")
            if reason := mismatch(fmt, types[fmt.name], "the suite"):
                raise UsageError(reason)
        self.types.update(types)

    def backends(self) -> list[str]:
        """Every backend in the build, whether or not it loads here."""
        names = set(self.build.backends)
        with suppress(DeviceUnavailable):
            names.update(self._registries)
        return sorted(names - {RPC})

    def registry(self, backend: str) -> Handle:
        """Raises DeviceUnavailable if the backend does not start."""
        if backend in self._registries:
            return self._registries[backend]
        for path in self.build.backends.get(backend, []):
            if path in self._errors:
                raise DeviceUnavailable(f"{path.name} does not load: {self._errors[path]}")
        raise DeviceUnavailable("it found no device, or libggml could not start it")

    @cached_property
    def _registries(self) -> dict[str, Handle]:
        """Reading this starts the backends, which then no longer look at the environment."""
        api, main = self.api, self.build.main
        if main in self._errors:
            raise DeviceUnavailable(f"{main.name} does not load: {self._errors[main]}")
        try:
            linked = [api.backend_reg_get(index) for index in range(api.backend_reg_count())]
            registries = {backend_name(text(api.backend_reg_name(handle))): handle for handle in linked}
            for backend, paths in self.build.backends.items():
                if backend not in (*registries, RPC) and (handle := self._load_best(paths)):
                    registries[backend] = handle
        except MissingSymbol as missing:
            raise UsageError(
                f"{missing}. gate needs ggml's backend registry, which came in late 2024. If your fork lacks "
                "it, as ik_llama.cpp does, use its own test-backend-ops as a [[test]] in gate.toml"
            ) from None
        self.check_layout()
        self._refuse_other_builds()
        return registries

    def _load_best(self, paths: list[Path]) -> Handle | None:
        """Choose as llama.cpp does: the variant that scores itself highest, else one that has no score."""
        modules = {path: self._opened.get(path) for path in paths}
        scores = {
            path: module.ggml_backend_score() if hasattr(module, "ggml_backend_score") else 0.5
            for path, module in modules.items()
            if module and hasattr(module, "ggml_backend_init")
        }
        best = max(scores, key=scores.__getitem__, default=None)
        return self.api.backend_load(os.fsencode(best)) if best and scores[best] > 0 else None

    def _refuse_other_builds(self) -> None:
        with suppress(AttributeError, psutil.Error):  # macOS does not list a process's libraries
            for mapped in psutil.Process(self.process.pid).memory_maps():
                path = Path(mapped.path)
                if is_ggml_library(path) and path not in self._opened:
                    raise InfrastructureError(f"this build loads {path}, which is not part of it")
