"""A device as the engine sees it: the Backend protocol, served by a worker that can be replaced."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import get_args

from gate.engine.api.declaration import Kernel, Route
from gate.engine.api.launch import Buffer
from gate.engine.case import Case
from gate.engine.cases.guarded_buffers import Frame, lay_out
from gate.engine.cases.vectors import TestVector, VectorFactory
from gate.engine.errors import DeviceUnavailable, FaultKind, InfrastructureError, UsageError
from gate.engine.hardware.devices import Device
from gate.engine.judging.judge import judge
from gate.engine.judging.kernel_under_test import Fault, Output, SlowCompile
from gate.engine.ops.registry import Catalog
from gate.reference.floats import Array
from gate.reference.precision import Precision
from gate.runners.backends import sanitizer_for, spec_of
from gate.runners.backends.base import NO_BYTES, Sanitizer
from gate.runners.config.project import BUNDLED
from gate.runners.system import locks
from gate.runners.system.environment import WorkerContext
from gate.runners.worker import wire
from gate.runners.worker.client import Worker, WorkerDied, WorkerTimedOut
from gate.runners.worker.discovery import LOAD_TIMEOUT_S

CANARY_CASE = Case("silu", "F32", {"rows": 3, "cols": 257})
MAX_VARIANTS = 20
MAX_MODEL_BYTES = 1 << 30  # of one batch of a model's nodes
SANITIZER_SLOWDOWN = 20  # time limits are multiplied by this
UNWANTED_CASE_S = 3.0  # past this, a new worker is quicker than waiting for an output that is dropped


@dataclass(frozen=True)
class Limits:
    case_s: float = 20.0
    compile_s: float = 120.0


def _fields(buffer: Buffer) -> wire.Message:
    return {name: getattr(buffer, name) for name in Buffer.__dataclass_fields__}


def _request(action: str, test: str, case: Case, buffers: Sequence[Buffer]) -> wire.Message:
    return {"action": action, "test": test, "case": vars(case), "buffers": list(map(_fields, buffers))}


class WorkerBackend:
    def __init__(
        self,
        device: Device,
        route: Route,
        suite: str,
        context: WorkerContext,
        limits: Limits,
        sanitizer: str = "",
        *,
        is_timed: bool = False,
    ) -> None:
        self._is_timed = is_timed
        self.device, self.route = device, route
        self._suite, self._context, self._limits = suite, context, limits
        self._tool = sanitizer
        self._sanitizer: Sanitizer | None = None
        self._worker: Worker | None = None
        self._lock = ExitStack()  # on the card, for as long as the worker lives
        self._needs_canary = False  # a kernel has crashed or hung since the device last proved itself
        self._unavailable: str | None = None  # why the device is no longer used
        self._loaded = ""  # the suite that the worker has
        self._cleaned = lru_cache(maxsize=256)(context.clean)  # every case names its variants
        self._expected: deque[tuple[str, Frame]] = deque()  # sent, and not yet answered

    def missing_features(self, kernel: Kernel) -> list[str]:
        test = kernel.test_id(kernel.types[0])
        try:
            reply = self._ready().ask("missing_features", test=test, timeout_s=LOAD_TIMEOUT_S)
        except UsageError as error:
            raise InfrastructureError(self._context.clean(f"{kernel.declared_at}: {error}")) from None
        except (WorkerDied, WorkerTimedOut) as error:
            self._drop_worker(after_fault=True)
            raise InfrastructureError(f"between tests, the worker {error}") from None
        return [self._context.clean(need) for need in reply["missing"]]

    def run(self, kernel: Kernel, case: Case, frame: Frame, *, timeout_s: float) -> Output | Fault:
        if self._worker and self._expected and self._is_next(kernel.test_id(case.type), frame):
            self._expected.popleft()
            return self._output(self._answer(self._worker, [], len(frame.data), timeout_s), frame)
        worker = self._ready()
        if not self._sanitizer:  # whose report may arrive late, and must not be lost
            worker.take_log()  # a crash is explained by what its own case printed
        outcome = self._run(worker, kernel.test_id(case.type), case, frame, timeout_s)
        if self._sanitizer and self._worker and (report := self._sanitizer.report_in(worker.take_log())):
            self._drop_worker()  # a sanitizer reports each fault only once
            return Fault("sanitizer", self._context.clean(report), fatal=True)
        return outcome

    def expect(self, kernel: Kernel, runs: Sequence[tuple[Case, Frame]]) -> None:
        self._drop_expected()
        if len(runs) < 2 or self._tool:  # a sanitizer's report must belong to one case
            return
        worker = self._ready()
        worker.take_log()
        test = kernel.test_id(runs[0][0].type)
        requests = [(_request("run", test, case, frame.buffers), frame.data) for case, frame in runs]
        with suppress(WorkerDied, WorkerTimedOut):  # reading the first answer reports the same fault
            worker.send(requests, timeout_s=self._limits.case_s)
        self._expected += [(test, frame) for _, frame in runs]

    def _is_next(self, test: str, frame: Frame) -> bool:
        return self._expected[0][0] == test and self._expected[0][1] is frame

    def _drop_expected(self) -> None:
        with suppress(InfrastructureError):
            while self._worker and self._expected:
                self._answer(self._worker, [], len(self._expected.popleft()[1].data), UNWANTED_CASE_S)

    def time(
        self,
        test: str,
        vector: TestVector,
        *,
        graphs: bool,
        effort: dict[str, float],
        timeout_s: float,
        turns: int = 0,
    ) -> tuple[list[float], str] | Fault:
        """Seconds for each call, in a few samples, and how they were measured.

        With `turns`, there is one sample, and `time_turn` must then be called so many times for the others.
        """
        described, payload = wire.pack(vector.inputs)
        request = _request("time", test, vector.case, lay_out(vector.op, vector.fmt, vector.case))
        request |= {"inputs": described, "graphs": graphs, "effort": effort, "turns": turns}

        def ask() -> tuple[wire.Message, Array] | Fault:
            worker = self._ready()
            worker.take_log()
            return self._answer(worker, [(request, payload)], 0, timeout_s)

        answer = ask()
        if isinstance(answer, Fault):
            if answer.kind == "timeout" and not isinstance(ask(), Fault):
                self._drop_worker()  # it may be waiting for its turns
                raise InfrastructureError(f"it was {answer.message} once, and not on a retry")
            return answer
        return self._samples(answer)

    def time_turn(self, *, timeout_s: float) -> tuple[list[float], str] | Fault:
        answer = self._answer(self._ready(), [({"action": "time_turn"}, NO_BYTES)], 0, timeout_s)
        return answer if isinstance(answer, Fault) else self._samples(answer)

    def _samples(self, answer: tuple[wire.Message, Array]) -> tuple[list[float], str] | Fault:
        samples = answer[0].get("samples")
        if not (isinstance(samples, list) and samples and all(type(sample) is float for sample in samples)):
            return self._garbled()
        if not all(0 < sample < math.inf for sample in samples):
            raise InfrastructureError(f"the clock of {self.device.id} gave a time of {min(samples):g} s")
        return samples, self._context.clean(answer[0].get("method"))[:100]

    def model_nodes(self, path: Path) -> Iterator[list[tuple[wire.Message, dict[str, Array]]] | Fault]:
        """Run a model, and yield its nodes in batches. A fault is the last item."""
        worker, request = self._ready(), [({"action": "model_nodes", "path": str(path)}, NO_BYTES)]
        while not isinstance(
            answer := self._answer(worker, request, MAX_MODEL_BYTES, self._limits.case_s), Fault
        ):
            if not (nodes := answer[0]["nodes"]):
                return
            yield list(
                zip(nodes, wire.unpack_groups(answer[0]["arrays"], answer[1], len(nodes)), strict=True)
            )
        yield answer

    def use(self, suite: str) -> None:
        """Go on with another suite, in the same process."""
        self._suite = suite

    def start(self) -> None:
        self._ready()

    def restart(self) -> None:
        self._drop_worker()

    def doubt(self) -> None:
        """Another worker has crashed or hung on this device, so it must prove itself before it is used."""
        self._drop_worker(after_fault=True)

    def finish(self) -> str | None:
        """End the worker, and return any report that a sanitizer made too late to name its case."""
        report = None
        if self._worker and self._sanitizer and not self._context.stop.is_set():
            report = self._sanitizer.report_in(self._worker.finish(LOAD_TIMEOUT_S))
        self._drop_worker()
        return report and self._context.clean(report)

    def _run(self, worker: Worker, test: str, case: Case, frame: Frame, timeout_s: float) -> Output | Fault:
        requests = [(_request("run", test, case, frame.buffers), frame.data)]
        return self._output(self._answer(worker, requests, len(frame.data), timeout_s), frame)

    def _output(self, answer: tuple[wire.Message, Array] | Fault, frame: Frame) -> Output | Fault:
        if isinstance(answer, Fault):
            return answer
        reply, data = answer
        if len(data) != len(frame.data) or not isinstance(variants := reply.get("variants"), list):
            return self._garbled()
        return Output(data, tuple(self._cleaned(str(name)[:1000])[:100] for name in variants[:MAX_VARIANTS]))

    def _answer(
        self, worker: Worker, requests: list[tuple[wire.Message, Array]], nbytes: int, timeout_s: float
    ) -> tuple[wire.Message, Array] | Fault:
        """The next answer, after sending any requests. It may have `nbytes` of payload."""
        if self._sanitizer:
            timeout_s *= SANITIZER_SLOWDOWN
        try:
            if requests:
                worker.send(requests, timeout_s=timeout_s)
            reply, data = worker.receive(
                timeout_s=timeout_s, compile_timeout_s=self._limits.compile_s, max_payload_bytes=nbytes
            )
        except WorkerTimedOut as error:
            self._drop_worker(after_fault=True)
            if error.phase == "compiling":
                raise SlowCompile(str(error)) from None
            return Fault("timeout", str(error), fatal=True)
        except WorkerDied as error:
            self._drop_worker(after_fault=True)
            if error.killed:
                message = "the worker was killed from outside; the machine may be out of memory"
                raise InfrastructureError(message) from None
            return Fault("crash", f"the process {error}", fatal=True)
        except (InfrastructureError, UsageError) as error:
            self._drop_worker(after_fault=True)
            raise InfrastructureError(str(error)) from None
        if reply.get("fault") not in get_args(FaultKind):
            return reply, data
        self._expected.clear()  # the worker leaves out the rest of its batch
        report = self._sanitizer.report_in(worker.take_log()) if self._sanitizer else None
        if reply.get("fatal"):
            self._drop_worker(after_fault=True)
        message = f"{reply.get('message')}\n{report or ''}"
        fatal = bool(reply.get("fatal")) or spec_of(self.route.module).restarts_after_fault
        return Fault(reply["fault"], self._context.clean(message), fatal=fatal)

    def _garbled(self) -> Fault:
        self._drop_worker(after_fault=True)
        return Fault("crash", "the process sent a garbled reply", fatal=True)

    def _drop_worker(self, *, after_fault: bool = False) -> None:
        self._needs_canary |= after_fault
        self._expected.clear()
        if self._worker:
            self._worker.close()
            self._worker = None
        self._lock.close()

    def _ready(self) -> Worker:
        self._drop_expected()
        if self._unavailable:
            raise DeviceUnavailable(self._unavailable)
        try:
            worker = self._worker or self._start()
            self._load(worker, self._suite)
            return worker
        except (WorkerDied, WorkerTimedOut, InfrastructureError, UsageError) as error:
            self._drop_worker()
            cause = f"its worker {error}" if isinstance(error, WorkerDied) else str(error)
            when = "after a crash or hang" if self._needs_canary else "because it did not start"
            self._unavailable = f"{self.device.id} is no longer used {when}: {cause}"
            raise DeviceUnavailable(self._unavailable) from None

    def _start(self) -> Worker:
        device = self.device
        self._lock.enter_context(locks.holding([locks.key_of(device), locks.CPU], self._context))
        self._sanitizer = sanitizer_for(device.backend, self._tool)
        wrapper = self._sanitizer.wrapper if self._sanitizer else ()
        self._worker = worker = Worker(self._context, wrapper=wrapper, is_timed=self._is_timed)
        arguments = asdict(self.route) | {"index": device.index, "sanitized": bool(self._tool)}
        reply = worker.ask("open", **arguments, timeout_s=LOAD_TIMEOUT_S)
        self._loaded = ""
        for key, word in (("name", "name"), ("uuid", "card UUID"), ("driver_version", "driver")):
            if reply["device"][key] != getattr(device, key):
                raise DeviceUnavailable(f"another device has replaced {device.name}: its {word} differs")
        canary = spec_of(self.route.module).canary  # without one, opening the device is the only check
        if self._needs_canary and canary:
            self._run_canary(worker, f"{device.backend}/{CANARY_CASE.op}/{canary}[{CANARY_CASE.type}]")
        self._needs_canary = False
        return worker

    def _load(self, worker: Worker, suite: str) -> None:
        if self._loaded != suite:
            worker.ask("load", suite=suite, timeout_s=LOAD_TIMEOUT_S)
            self._loaded = suite

    def _run_canary(self, worker: Worker, test: str) -> None:
        """Show that the device still computes, before any of the project's code is loaded."""
        self._load(worker, BUNDLED)
        vector = VectorFactory(Catalog(), CANARY_CASE.op, CANARY_CASE.type).of(CANARY_CASE)
        frame = vector.frame()
        output = self._run(worker, test, CANARY_CASE, frame, Limits().case_s)
        allowed = vector.accepts(Precision())
        failure = output if isinstance(output, Fault) else judge(vector, allowed, frame, output.data)
        if failure:
            raise DeviceUnavailable(f"a known good kernel now fails on it ({failure.message})")
