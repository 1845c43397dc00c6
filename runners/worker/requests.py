"""What a worker can be asked."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from gate.engine.cases import Case
from gate.engine.context import calling
from gate.engine.declaration import Kernel
from gate.engine.errors import DeviceUnavailable, InfrastructureError, UsageError
from gate.engine.frames import build_frame
from gate.engine.launch import Buffer
from gate.engine.problems import LocalReferences, VectorFactory
from gate.engine.profiles import Profile
from gate.engine.search import plan
from gate.engine.suite import Suite
from gate.reference.floats import Array
from gate.reference.precision import Precision
from gate.runners import backends, solutions
from gate.runners.backends.base import Call, Executor, KernelFault
from gate.runners.backends.sampling import sample
from gate.runners.tracebacks import describe
from gate.runners.wire import NO_BYTES, Message, pack, unpack, with_tuples
from gate.runners.worker.loading import check_isolation, load_suite, loaded_files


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
        from gate.runners.backends.cuda.offline import compile_for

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
        described, payload = pack(solutions.as_arrays({} if inputs else made, intervals))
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
        return solutions.packed(vectors.solve_for(wanted, [Case(**case) for case in cases]))

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        self._send({"phase": "compiling"})
        yield
        self._send({"phase": "running"})
