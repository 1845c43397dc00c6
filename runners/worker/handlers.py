"""The requests that a worker answers, and loading a suite for them."""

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
from itertools import chain, islice
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from gate.engine.api.declaration import Kernel
from gate.engine.api.kernel import Suite, collecting
from gate.engine.api.launch import Buffer, calling
from gate.engine.api.program import Program
from gate.engine.case import Case
from gate.engine.cases.guarded_buffers import build_frame
from gate.engine.cases.vectors import LocalReferences
from gate.engine.errors import DeviceUnavailable, InfrastructureError, UsageError
from gate.reference.floats import Array
from gate.reference.precision import Precision
from gate.runners import backends
from gate.runners.backends.base import NO_BYTES, Call, Executor, KernelFault, ModelExecutor
from gate.runners.backends.compiling import CompileCheck
from gate.runners.backends.sampling import sample, warm_batches
from gate.runners.backends.tracebacks import describe
from gate.runners.system.isolation import refuse_outside
from gate.runners.system.startup.sitecustomize import INSTALLED, was_refused
from gate.runners.system.text import read_source
from gate.runners.worker import wire
from gate.runners.worker.wire import Message, pack, unpack, with_tuples

# gate itself declares the bundled kernels and libggml's.
_GATE_FOLDERS = {Path(backends.__file__).parents[2] / name for name in ("kernels", "runners")}


class RequestHandler:
    """Each request's "action" names one of these methods, and its other keys are the arguments."""

    def __init__(self, send: Callable[[Message], None]) -> None:
        self._send = send
        self._suite = Suite()
        self._executor: Executor
        self._turns: Iterator[Message] = iter(())
        self._ran: set[str] = set()
        self._model: Iterator[list[tuple[Message, dict[str, Array]]]] | None = None

    def answer(self, request: Message, payload: Array) -> tuple[Message, Array]:
        action = request.pop("action")
        try:
            if action not in ("run", "time", "time_turn", "solve", "model_nodes"):
                return getattr(self, action)(**request), NO_BYTES
            try:
                reply: tuple[Message, Array] = getattr(self, action)(payload, **request)
            except KernelFault as fault:
                return {"fault": fault.kind, "message": str(fault), "fatal": fault.fatal}, NO_BYTES
            return reply
        except UsageError as error:
            return {"usage_error": str(error)}, NO_BYTES
        except InfrastructureError as error:
            return {"infrastructure_error": str(error)}, NO_BYTES
        except Exception as error:
            return {"infrastructure_error": f"gate failed inside its worker: {describe(error)}"}, NO_BYTES

    def devices(self, module: str, target: list[str]) -> Message:
        try:
            return {"devices": [asdict(device) for device in backends.load(module).devices(target)]}
        except DeviceUnavailable as error:
            return {"devices": [], "reason": str(error)}

    def open(self, module: str, target: list[str], index: int, sanitized: bool) -> Message:
        self._executor = backends.load(module).open_device(target, index, sanitized=sanitized)
        return {"device": asdict(self._executor.device)}

    def load(self, suite: str) -> Message:
        self._suite = load_suite(suite)
        return {}

    def declarations(self) -> Message:
        suite = self._suite
        for name, op in list(suite.ops.items()):
            try:
                suite.probe(name)
            except Exception as error:
                cause = str(error) if isinstance(error, UsageError) else describe(error)
                if isinstance(error, TypeError | AttributeError) and not op.uses_torch:
                    cause += '\nIt was given NumPy arrays. For PyTorch tensors, add arrays="torch".'
                raise UsageError(f"{op.declared_at}: the reference {op.name}: {cause}") from None
        kernels = {id(declared): asdict(declared.kernel) for declared in suite.kernels.values()}
        ops, formats = [asdict(op.description) for op in suite.ops.values()], list(map(asdict, suite.formats))
        return {"kernels": list(kernels.values()), "ops": ops, "formats": formats}

    def files(self) -> Message:
        return {"files": loaded_files(self._suite, Path.cwd())}

    def compile(self, test: str, architecture: str, cases: list[Message], on_card: bool = False) -> Message:
        """With `on_card`, the device that is open compiles it."""
        declared = self._suite.kernels[test]
        spec = backends.spec_of(declared.kernel.route.module)
        if on_card:
            compiler = spec.card_compiler(self._executor.device)
        else:
            compiler = spec.offline_compiler(declared.kernel, architecture)
        assert compiler, "the supervisor asks only where there is one"
        self._suite.probe(declared.kernel.op)
        return compiler(CompileCheck(architecture, declared, self._suite.catalog, [Case(**c) for c in cases]))

    def missing_features(self, test: str) -> Message:
        return {"missing": self._executor.missing_features(self._suite.kernels[test].kernel)}

    def run(self, data: Array, test: str, case: Message, buffers: list[Message]) -> tuple[Message, Array]:
        placed = tuple(Buffer(**with_tuples(buffer)) for buffer in buffers)
        call = Call(self._suite.kernels[test], Case(**case), placed, data, self._compiling)
        with calling(self._executor.device) as variants:
            self._executor.run(call)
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
        turns: int,
    ) -> tuple[Message, Array]:
        """Time a case. Only a sample of its inputs arrives, since a whole matrix would be slow to send.

        With `turns`, it takes one sample, and so many requests for `time_turn` follow for one more each.
        """
        placed = tuple(Buffer(**with_tuples(buffer)) for buffer in buffers)
        frame = build_frame(placed, unpack(inputs, data), seed=0)
        call = Call(self._suite.kernels[test], Case(**case), placed, frame.data, self._compiling)
        self._turns = self._timed(call, graphs, effort, turns)
        return self.time_turn(NO_BYTES)

    def time_turn(self, _: Array) -> tuple[Message, Array]:
        return next(self._turns), NO_BYTES

    def _timed(self, call: Call, graphs: bool, effort: dict[str, float], turns: int) -> Iterator[Message]:
        with calling(self._executor.device), self._executor.timer(call, graphs=graphs) as timer:
            if turns:
                for batch in islice(batches := warm_batches(timer, **effort), turns):
                    yield {"samples": [timer.seconds([batch])[0] / len(batch)], "method": timer.method}
                samples = [timer.seconds([batch := next(batches)])[0] / len(batch)]
            else:
                samples = sample(timer, **effort)
        yield {"samples": samples, "method": timer.method}  # the last comes once the timer is closed

    def model_nodes(self, _: Array, path: str) -> tuple[Message, Array]:
        """The next nodes of the model, or none at its end."""
        assert isinstance(self._executor, ModelExecutor)
        self._model = self._model or self._executor.model_nodes(path)
        with self._compiling():
            batch = next(self._model, [])
        described, payload = wire.pack_groups([arrays for _, arrays in batch])
        return {"nodes": [node for node, _ in batch], "arrays": described}, payload

    def solve(
        self, data: Array, case: Message, precisions: list[Message], inputs: list[Any] | None
    ) -> tuple[Message, Array]:
        wanted = [Precision(**with_tuples(fields)) for fields in precisions]
        _use_one_blas_thread()
        try:
            self._suite.probe(case["op"])
            given = unpack(inputs, data) if inputs else None
            generated, intervals = LocalReferences(self._suite.catalog)(Case(**case), wanted, given)
        except Exception as error:
            raise UsageError(describe(error)) from None
        described, payload = pack(wire.as_arrays({} if inputs else generated, intervals))
        return {"arrays": described}, payload

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        self._send({"phase": "compiling"})
        yield
        self._send({"phase": "running"})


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
        other = kernel.matched_test(type)
        if other not in suite.kernels or kernel.matches == kernel.id:
            raise UsageError(f"{kernel.declared_at}: matches= names {other}, but no other kernel has that id")
        ops = (suite.catalog.op(key) for key in (kernel.op, suite.kernels[other].kernel.op))
        if len({repr((op.inputs, op.params)) for op in ops}) > 1:
            raise UsageError(
                f"{kernel.declared_at}: matches= names {other}, which has other inputs or params"
            )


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
    paths |= {path for path in _sources(suite) if path.is_relative_to(root) or not _is_part_of_gate(path)}
    return {
        path.relative_to(root).as_posix() if path.is_relative_to(root) else f"../{path.name}": _sha256(path)
        for path in sorted(paths | _ggml_libraries(suite))
        if os.path.isfile(path)  # noqa: PTH113
    }


def check_isolation(suite: Suite) -> None:
    """Refuse files that a checkout loads by path from outside itself. Imports are redirected anyway."""
    if "GATE_CHECKOUT" in os.environ:
        programs = {path for path in _programs(suite) if os.path.isfile(path)}  # noqa: PTH113
        sources = {path for path in _sources(suite) if not _is_part_of_gate(path)}
        libraries = {path for path in _libraries() if ".so" in path.suffixes}
        refuse_outside(libraries | programs | sources, dict(os.environ))


def _libraries() -> set[Path]:
    with suppress(OSError):  # macOS does not list a process's libraries
        return set(map(Path, set(re.findall(r" (/.*)", os.fsdecode(Path("/proc/self/maps").read_bytes())))))
    return set()


def _ggml_libraries(suite: Suite) -> set[Path]:
    """They are the code under test, even where they lie outside the project."""
    if not (folders := backends.ggml_folders(declared.kernel for declared in suite.kernels.values())):
        return set()
    from gate.runners.backends.ggml.build import find_build  # its package is slow to import

    builds = [find_build(Path(folder)) for folder in folders]
    return {path for build in builds for path in chain([build.main, build.base], *build.backends.values())}


def _programs(suite: Suite) -> set[Path]:
    routes = {declared.kernel.route for declared in suite.kernels.values()}
    programs = [Program.of(route.target) for route in routes if route.module == "program"]
    return {Path(os.path.normpath(Path(p.folder, word))) for p in programs for word in p.command}


def _sources(suite: Suite) -> set[Path]:
    kernels = [declared.kernel for declared in suite.kernels.values()]
    names = [name for kernel in kernels for name in (kernel.source, kernel.declared_at.rpartition(":")[0])]
    return {Path(name) for name in names if name}


def _is_part_of_gate(path: Path) -> bool:
    return not _GATE_FOLDERS.isdisjoint(path.parents)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def _use_one_blas_thread() -> None:
    """References are small, and idle BLAS threads would spin on the cores that kernels need."""
    threadpool_limits(1)
