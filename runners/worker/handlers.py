"""Importing a suite.

What a worker can be asked.
"""

import hashlib
import importlib
import os
import re
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from gate.engine.api.declaration import Kernel
from gate.engine.api.kernel import Suite, collecting
from gate.engine.api.launch import Buffer, calling
from gate.engine.api.program import Program
from gate.engine.case import Case, Profile
from gate.engine.cases.generate import plan
from gate.engine.cases.guarded_buffers import build_frame
from gate.engine.cases.vectors import LocalReferences, VectorFactory
from gate.engine.errors import DeviceUnavailable, InfrastructureError, UsageError
from gate.reference.floats import Array
from gate.reference.precision import Precision
from gate.runners import backends
from gate.runners.backends.base import NO_BYTES, Call, Executor, KernelFault, describe
from gate.runners.backends.sampling import sample
from gate.runners.system.isolation import refuse_outside
from gate.runners.system.startup.sitecustomize import INSTALLED, was_refused
from gate.runners.system.text import read_source
from gate.runners.worker import wire
from gate.runners.worker.wire import Message, pack, unpack, with_tuples

_OURS = Path(backends.__file__).parents[2]  # gate declares the bundled and libggml kernels


def load_suite(name: str) -> Suite:
    """Load a file by its absolute path, or an installed module by its name.

    "module:argument" calls that module's `declare(argument)`, as for a libggml build.
    """
    try:
        with collecting() as suite:
            if Path(name).is_absolute():
                _run_file(Path(name))
            else:
                module, _, argument = name.partition(":")
                imported = importlib.import_module(module)
                if argument:
                    imported.declare(argument)
    except BaseException as error:  # a suite may even call sys.exit()
        raise (InfrastructureError if was_refused(error) else UsageError)(describe(error)) from None
    # A module declares its kernels when it is imported, and a project may import the bundled ones again.
    for module in [module for module in sys.modules if module.startswith("gate.kernels")]:
        del sys.modules[module]
    for declared in suite.kernels.values():
        backends.check(declared.kernel)
        _check_match(declared.kernel, suite)
    check_isolation(suite)
    return suite


def _check_match(kernel: Kernel, suite: Suite) -> None:
    for type in kernel.types if kernel.matches else ():
        if f"{kernel.matches}[{type}]" not in suite.kernels or kernel.matches == kernel.id:
            other = f"{kernel.matches}[{type}]"
            raise UsageError(f"{kernel.declared_at}: it matches {other}, which is no other kernel here")


def _run_file(path: Path) -> None:
    # Python's bytecode cache can miss an edit made within a second, and would dirty the checkout.
    sys.dont_write_bytecode = True
    sys.path[:0] = dict.fromkeys([str(path.parent), str(Path.cwd())])
    module = types.ModuleType(path.stem if path.stem not in sys.modules else f"{path.stem}_suite")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(read_source(path), path, "exec"), module.__dict__)


def loaded_files(suite: Suite, root: Path) -> dict[str, str]:
    """The SHA-256 of each module, kernel source, program and shared library that came from the project."""
    modules = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
    paths = {Path(name) for name in modules if isinstance(name, str)} | _libraries() | _programs(suite)
    paths = {path for path in paths if path.is_relative_to(root) and not INSTALLED & set(path.parts)}
    return {
        path.relative_to(root).as_posix() if path.is_relative_to(root) else f"../{path.name}": _sha256(path)
        for path in sorted(paths | _sources(suite))
        if os.path.isfile(path)  # noqa: PTH113
    }


def check_isolation(suite: Suite) -> None:
    """In a checkout, imports are redirected. This covers whatever the project loads by its path."""
    if "GATE_CHECKOUT" in os.environ:
        programs = {path for path in _programs(suite) if os.path.isfile(path)}  # noqa: PTH113
        sources = {path for path in _sources(suite) if not path.is_relative_to(_OURS)}
        libraries = {path for path in _libraries() if ".so" in path.suffixes}
        refuse_outside(libraries | programs | sources, dict(os.environ))


def _libraries() -> set[Path]:
    with suppress(OSError):  # macOS does not list a process's libraries
        return set(map(Path, set(re.findall(r" (/.*)", os.fsdecode(Path("/proc/self/maps").read_bytes())))))
    return set()


def _programs(suite: Suite) -> set[Path]:
    routes = {declared.kernel.route for declared in suite.kernels.values()}
    programs = [Program.of(route.target) for route in routes if route.module == "program"]
    return {Path(os.path.normpath(Path(one.folder, word))) for one in programs for word in one.command}


def _sources(suite: Suite) -> set[Path]:
    kernels = [declared.kernel for declared in suite.kernels.values()]
    return {
        Path(name) for one in kernels for name in (one.source, one.declared_at.rpartition(":")[0]) if name
    }


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def one_blas_thread() -> None:
    """References are small, and idle BLAS threads would spin on the cores that kernels need."""
    threadpool_limits(1)


def _reported(fault: KernelFault) -> Message:
    return {"fault": fault.kind, "message": str(fault), "fatal": fault.fatal}


class Requests:
    def __init__(self, send: Callable[[Message], None]) -> None:
        self._send = send
        self._suite = Suite()
        self._executor: Executor
        self._ran: set[str] = set()

    def answer(self, request: Message, payload: Array) -> tuple[Message, Array]:
        action = request.pop("action")
        try:
            if action in ("run", "time", "solve", "solve_slice"):
                reply: tuple[Message, Array] = getattr(self, action)(payload, **request)
                return reply
            return getattr(self, action)(**request), NO_BYTES
        except UsageError as error:
            return {"usage_error": str(error)}, NO_BYTES
        except InfrastructureError as error:
            return {"outage": str(error)}, NO_BYTES
        except Exception as error:
            return {"outage": f"gate failed inside its worker: {describe(error)}"}, NO_BYTES

    def devices(self, module: str, target: list[str]) -> Message:
        try:
            return {"devices": [asdict(device) for device in backends.load(module).devices(target)]}
        except DeviceUnavailable as error:
            return {"devices": [], "reason": str(error)}

    def open(self, module: str, target: list[str], backend: str, index: int, sanitizer: str) -> Message:
        self._executor = backends.load(module).open_device(target, backend, index, sanitizer=sanitizer)
        return {"device": asdict(self._executor.device)}

    def load(self, suite: str) -> Message:
        self._suite = load_suite(suite)
        kernels = {id(declared): asdict(declared.kernel) for declared in self._suite.kernels.values()}
        own: dict[str, list[Any]] = {"ops": self._suite.ops, "formats": self._suite.formats}
        return {"kernels": list(kernels.values())} | {key: [asdict(one) for one in own[key]] for key in own}

    def files(self) -> Message:
        return {"files": loaded_files(self._suite, Path.cwd())}

    def compile(self, test: str, architecture: str, cases: list[Message]) -> Message:
        from gate.runners.backends.cuda.nvrtc import compile_for

        return compile_for(
            architecture, self._suite.kernels[test], self._suite.catalog, [Case(**case) for case in cases]
        )

    def missing_features(self, test: str) -> Message:
        return {"missing": self._executor.missing_features(self._suite.kernels[test].kernel)}

    def run(self, data: Array, test: str, case: Message, buffers: list[Message]) -> tuple[Message, Array]:
        placed = tuple(Buffer(**with_tuples(buffer)) for buffer in buffers)
        call = Call(self._suite.kernels[test], Case(**case), placed, data, self._compiling)
        try:
            with calling(self._executor.device) as variants:
                self._executor.run(call)
        except KernelFault as fault:
            return _reported(fault), NO_BYTES
        if test not in self._ran:  # a kernel may load its library when it is first called
            check_isolation(self._suite)
            self._ran.add(test)
        return {"variants": sorted(set(variants))}, data

    def time(
        self,
        data: Array,
        test: str,
        case: Message,
        buffers: list[Message],
        inputs: list[Any],
        graphs: bool,
        effort: dict[str, float],
    ) -> tuple[Message, Array]:
        """Only the case's sample of inputs arrives, since a model's whole matrix would be slow to send."""
        placed = tuple(Buffer(**with_tuples(buffer)) for buffer in buffers)
        frame = build_frame(placed, unpack(inputs, data), seed=0)
        call = Call(self._suite.kernels[test], Case(**case), placed, frame.data, self._compiling)
        try:
            with calling(self._executor.device), self._executor.ring(call, graphs=graphs) as ring:
                return {"samples": sample(ring, **effort), "method": ring.method}, NO_BYTES
        except KernelFault as fault:
            return _reported(fault), NO_BYTES

    def solve(
        self, data: Array, case: Message, precisions: list[Message], inputs: list[Any] | None
    ) -> tuple[Message, Array]:
        wanted = [Precision(**with_tuples(given)) for given in precisions]
        one_blas_thread()
        try:
            made, intervals = LocalReferences(self._suite.catalog)(
                Case(**case), wanted, unpack(inputs, data) if inputs else None
            )
        except Exception as error:
            raise UsageError(describe(error)) from None
        described, payload = pack(wire.as_arrays({} if inputs else made, intervals))
        return {"arrays": described}, payload

    def plan(self, op: str, type: str, profile: Message, seed: int) -> Message:
        catalog = self._suite.catalog
        planned = plan(catalog.op(op), catalog.format(type), Profile(**profile), seed)
        return {"planned": [[vars(one.case), one.repeats] for one in planned]}

    def solve_slice(self, _: Array, kernels: list[Message], cases: list[Message]) -> tuple[Message, Array]:
        from pydantic import TypeAdapter

        one_blas_thread()
        vectors = VectorFactory(self._suite.catalog, cases[0]["op"], cases[0]["type"])
        wanted = TypeAdapter(list[Kernel]).validate_python(kernels)
        return wire.packed(vectors.solve_for(wanted, [Case(**case) for case in cases]))

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        self._send({"phase": "compiling"})
        yield
        self._send({"phase": "running"})
