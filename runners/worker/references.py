"""References computed in other processes: a suite's own, and ours while the devices are busy."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

from gate.engine.api.declaration import Kernel
from gate.engine.case import Case, Profile
from gate.engine.cases.generate import PlannedCase
from gate.engine.cases.vectors import ReferenceProvider, TestVector, VectorFactory
from gate.engine.errors import InfrastructureError, UsageError
from gate.engine.ops.base import Inputs
from gate.engine.ops.registry import Catalog
from gate.reference.floats import Array, Interval
from gate.reference.precision import Precision
from gate.runners.backends.base import NO_BYTES
from gate.runners.system.environment import WorkerContext
from gate.runners.worker import wire
from gate.runners.worker.client import Worker, WorkerDied, WorkerTimedOut
from gate.runners.worker.discovery import LOAD_TIMEOUT_S

MAX_REPLY_BYTES = 2 << 30


class WorkerReferences:
    """A ReferenceProvider in a process that runs no kernel. With `suite`, it knows that suite's own ops."""

    def __init__(self, context: WorkerContext, suite: str | None = None) -> None:
        self._context, self._suite = context, suite
        self._worker: Worker | None = None
        self._lock = threading.Lock()

    def __call__(
        self, case: Case, precisions: Sequence[Precision], inputs: Inputs | None = None
    ) -> tuple[Inputs, list[Interval]]:
        described, payload = wire.pack(inputs or {})
        request = {
            "action": "solve",
            "case": vars(case),
            "precisions": [asdict(precision) for precision in precisions],
            "inputs": described if inputs else None,
        }
        with self._asking(case) as worker:
            reply, data = _exchange(worker, request, payload)
            generated, intervals = wire.from_arrays(wire.unpack(reply["arrays"], data), len(precisions))
        return inputs or generated, intervals

    def plan(self, vectors: VectorFactory, profile: Profile, seed: int) -> list[PlannedCase]:
        request = {"op": vectors.op.name, "type": vectors.fmt.name, "profile": vars(profile), "seed": seed}
        with self._asking(vectors.op.name) as worker:
            reply = worker.ask("plan", **request, timeout_s=LOAD_TIMEOUT_S)
        return [PlannedCase(Case(**case), repeats) for case, repeats in reply["planned"]]

    def solve_for(
        self, vectors: VectorFactory, kernels: Sequence[Kernel], cases: Sequence[Case]
    ) -> list[TestVector]:
        """As `VectorFactory.solve_for`."""
        request = {
            "action": "solve_slice",
            "kernels": [asdict(kernel) for kernel in kernels],
            "cases": [vars(case) for case in cases],
        }
        with self._asking(vectors.op.name) as worker:
            return wire.unpack_vectors(*_exchange(worker, request, NO_BYTES), vectors)

    @contextmanager
    def _asking(self, about: object) -> Iterator[Worker]:
        with self._lock:
            try:
                yield self._ready()
            except (WorkerDied, WorkerTimedOut, wire.Garbled) as error:
                self.close()
                how = str(error) or "sent a garbled reply"
                raise InfrastructureError(f"the process that computes references {how}") from None
            except UsageError as error:
                raise InfrastructureError(f"the reference failed on {about}: {error}") from None

    def _ready(self) -> Worker:
        if self._worker is None:
            self._worker = Worker(self._context)
            if self._suite:
                self._worker.ask("load", suite=self._suite, timeout_s=LOAD_TIMEOUT_S)
        return self._worker

    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None


def _exchange(worker: Worker, request: wire.Message, payload: Array) -> tuple[wire.Message, Array]:
    worker.send([(request, payload)], timeout_s=LOAD_TIMEOUT_S)
    return worker.receive(timeout_s=LOAD_TIMEOUT_S, compile_timeout_s=0, max_payload_bytes=MAX_REPLY_BYTES)


def vectors_of(catalog: Catalog, op: str, type: str, reference: ReferenceProvider) -> VectorFactory:
    return VectorFactory(catalog, op, type, reference if catalog.is_own(op, type) else None)
