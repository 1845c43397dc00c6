"""What a worker can be asked."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from gate.engine.cases import Case
from gate.engine.context import calling
from gate.engine.errors import Outage, UsageError
from gate.engine.launch import Buffer
from gate.engine.suite import Suite
from gate.reference.floats import Array
from gate.runners import backends
from gate.runners.backends.base import Call, Executor, KernelFault
from gate.runners.tracebacks import describe
from gate.runners.wire import NO_BYTES, Message
from gate.runners.worker.loading import load_suite, loaded_files


class Requests:
    def __init__(self, send: Callable[[Message], None]) -> None:
        self._send = send
        self._suite = Suite()
        self._executor: Executor

    def answer(self, request: Message, payload: Array) -> tuple[Message, Array]:
        action = request.pop("action")
        try:
            if action == "run":
                return self.run(payload, **request)
            return getattr(self, action)(**request), NO_BYTES
        except UsageError as error:
            return {"usage_error": str(error)}, NO_BYTES
        except Outage as error:
            return {"outage": str(error)}, NO_BYTES
        except Exception as error:
            return {"outage": f"gate failed inside its worker: {describe(error)}"}, NO_BYTES

    def devices(self, backend: str) -> Message:
        return {"devices": [asdict(device) for device in backends.load(backend).devices()]}

    def open(self, backend: str, index: int, sanitizer: str) -> Message:
        self._executor = backends.load(backend).open_device(index, sanitizer=sanitizer)
        return {"device": asdict(self._executor.device)}

    def load(self, suite: str) -> Message:
        self._suite = load_suite(suite)
        kernels = {id(declared): asdict(declared.kernel) for declared in self._suite.kernels.values()}
        return {"kernels": list(kernels.values())}

    def files(self) -> Message:
        return {"files": loaded_files(self._suite, Path.cwd())}

    def missing_features(self, test: str) -> Message:
        return {"missing": self._executor.missing_features(self._suite.kernels[test].kernel)}

    def run(self, data: Array, test: str, case: Message, buffers: list[Message]) -> tuple[Message, Array]:
        placed = tuple(Buffer(**(buffer | {"shape": tuple(buffer["shape"])})) for buffer in buffers)
        call = Call(self._suite.kernels[test], Case(**case), placed, data, self._compiling)
        try:
            with calling(self._executor.device) as variants:
                self._executor.run(call)
        except KernelFault as fault:
            return {"fault": fault.kind, "message": str(fault), "fatal": fault.fatal}, NO_BYTES
        return {"variants": sorted(set(variants))}, data

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        self._send({"phase": "compiling"})
        yield
        self._send({"phase": "running"})
