"""A device as the engine sees it: the Backend protocol, served by a worker that can be replaced."""

from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import get_args

from gate.engine.backend import Fault, Output
from gate.engine.cases import Case
from gate.engine.catalog import Catalog
from gate.engine.declaration import Kernel, Route
from gate.engine.devices import Device
from gate.engine.errors import DeviceUnavailable, Outage, UsageError
from gate.engine.faults import FaultKind
from gate.engine.frames import Frame
from gate.engine.judge import judge
from gate.engine.problems import Problems
from gate.reference.precision import Precision
from gate.runners import locks, sanitizers
from gate.runners.backends import BACKENDS
from gate.runners.discovery import BUNDLED, LOAD_TIMEOUT_S
from gate.runners.process import Died, TimedOut, Worker, Workplace

CANARY = Case("silu", "F32", {"rows": 3, "cols": 257})
MOST_VARIANTS = 20


@dataclass(frozen=True)
class Limits:
    case_s: float = 20.0
    compile_s: float = 120.0


class RemoteBackend:
    def __init__(
        self,
        device: Device,
        route: Route,
        suite: str,
        workplace: Workplace,
        limits: Limits,
        sanitizer: str = "",
    ) -> None:
        self.device = device
        self._suite, self._workplace, self._limits = suite, workplace, limits
        self.route = route
        self._tool = sanitizer
        self._sanitizer: sanitizers.Sanitizer | None = None
        self._worker: Worker | None = None
        self._lock = ExitStack()  # on the card, for as long as the worker lives
        self._suspect = False  # a kernel has crashed or hung since the device last proved itself
        self._set_aside: str | None = None

    def missing_features(self, kernel: Kernel) -> list[str]:
        try:
            reply = self._ready().ask(
                "missing_features", test=kernel.test_id(kernel.types[0]), timeout_s=LOAD_TIMEOUT_S
            )
        except UsageError as error:
            raise Outage(self._workplace.clean(f"{kernel.declared_at}: {error}")) from None
        except (Died, TimedOut) as error:
            self._drop_worker(suspect=True)
            raise Outage(f"between tests, the worker {error}") from None
        return [self._workplace.clean(need) for need in reply["missing"]]

    def run(self, kernel: Kernel, case: Case, frame: Frame, *, timeout_s: float) -> Output | Fault:
        worker = self._ready()
        if not self._sanitizer:  # whose report may arrive late, and must not be lost
            worker.take_log()  # a crash is explained by what its own case printed
        outcome = self._run(worker, kernel.test_id(case.type), case, frame, timeout_s)
        if self._sanitizer and self._worker and (report := self._sanitizer.report_in(worker.take_log())):
            self._drop_worker()  # a sanitizer reports each fault only once
            return Fault("sanitizer", self._workplace.clean(report))
        return outcome

    def restart(self) -> None:
        self._drop_worker()

    def finish(self) -> str | None:
        """End the worker, and return any report that a sanitizer made too late to name its case."""
        report = None
        if self._worker and self._sanitizer and not self._workplace.stop.is_set():
            report = self._sanitizer.report_in(self._worker.finish(LOAD_TIMEOUT_S))
        self._drop_worker()
        return report and self._workplace.clean(report)

    def _run(self, worker: Worker, test: str, case: Case, frame: Frame, timeout_s: float) -> Output | Fault:
        request = {
            "action": "run",
            "test": test,
            "case": vars(case),
            "buffers": [vars(b) for b in frame.buffers],
        }
        timeout_s *= sanitizers.SLOWDOWN if self._sanitizer else 1
        try:
            reply, data = worker.exchange(
                request, frame.data, timeout_s=timeout_s, compile_timeout_s=self._limits.compile_s
            )
        except TimedOut as error:
            self._drop_worker(suspect=True)
            return Fault("timeout", str(error))
        except Died as error:
            self._drop_worker(suspect=True)
            if error.killed:
                raise Outage("the worker was killed from outside; the machine may be out of memory") from None
            return Fault("crash", f"the process {error}")
        except (Outage, UsageError) as error:
            self._drop_worker(suspect=True)
            raise Outage(str(error)) from None
        if reply.get("fault") in get_args(FaultKind):
            report = self._sanitizer.report_in(worker.take_log()) if self._sanitizer else None
            if reply.get("fatal"):
                self._drop_worker(suspect=True)
            message = "\n".join(filter(None, [str(reply.get("message")), report]))
            return Fault(reply["fault"], self._workplace.clean(message))
        if len(data) != len(frame.data) or not isinstance(variants := reply.get("variants"), list):
            self._drop_worker(suspect=True)
            return Fault("crash", "the process sent a garbled reply")
        return Output(data, tuple(self._workplace.clean(name)[:100] for name in variants[:MOST_VARIANTS]))

    def _drop_worker(self, *, suspect: bool = False) -> None:
        self._suspect |= suspect
        if self._worker:
            self._worker.close()
            self._worker = None
        self._lock.close()

    def _ready(self) -> Worker:
        if self._set_aside:
            raise DeviceUnavailable(self._set_aside)
        if self._worker:
            return self._worker
        try:
            return self._start()
        except (Died, TimedOut, Outage, UsageError) as error:
            self._drop_worker()
            cause = f"its worker {error}" if isinstance(error, Died) else str(error)
            when = "after a crash or hang" if self._suspect else "because it did not start"
            self._set_aside = f"{self.device.id} was set aside {when}: {cause}"
            raise DeviceUnavailable(self._set_aside) from None

    def _start(self) -> Worker:
        device = self.device
        self._lock.enter_context(locks.holding([locks.key_of(device), locks.PROCESSOR], self._workplace))
        self._sanitizer = sanitizers.sanitizer_for(device.backend, self._tool)
        self._worker = worker = Worker(
            self._workplace, wrapper=self._sanitizer.wrapper if self._sanitizer else ()
        )
        reply = worker.ask(
            "open",
            **asdict(self.route),
            backend=device.backend,
            index=device.index,
            sanitizer=self._tool,
            timeout_s=LOAD_TIMEOUT_S,
        )
        if any(reply["device"][key] != asdict(device)[key] for key in ("name", "uuid", "driver_version")):
            raise DeviceUnavailable(f"another device has taken the place of {device.name}")
        # Through a program or libggml, gate has no kernel of its own: opening the device is the check.
        if self._suspect and self.route.module in BACKENDS:
            self._run_canary(worker)
        if not (self._suspect and self._suite == BUNDLED):
            worker.ask("load", suite=self._suite, timeout_s=LOAD_TIMEOUT_S)
        self._suspect = False
        return worker

    def _run_canary(self, worker: Worker) -> None:
        """Show that the device still computes, before any of the project's code is loaded."""
        worker.ask("load", suite=BUNDLED, timeout_s=LOAD_TIMEOUT_S)
        problem = Problems(Catalog(), CANARY.op, CANARY.type).of(CANARY)
        frame = problem.frame()
        test = f"{self.device.backend}/silu/silu[F32]"
        output = self._run(worker, test, CANARY, frame, Limits().case_s)
        wrong = (
            output
            if isinstance(output, Fault)
            else judge(problem, problem.accepts(Precision()), frame, output.data)
        )
        if wrong:
            raise DeviceUnavailable(f"a known good kernel now fails on it ({wrong.message})")
