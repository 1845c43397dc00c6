"""A suite's own references, computed in another process."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

from gate.engine.case import Case
from gate.engine.cases.vectors import ReferenceProvider, VectorFactory
from gate.engine.errors import InfrastructureError, UsageError
from gate.engine.ops.base import Inputs
from gate.engine.ops.registry import Catalog
from gate.reference.floats import Array, Interval
from gate.reference.precision import Precision
from gate.runners.system.environment import WorkerContext
from gate.runners.worker import wire
from gate.runners.worker.client import Worker, WorkerDied, WorkerTimedOut
from gate.runners.worker.discovery import LOAD_TIMEOUT_S

MAX_REPLY_BYTES = 2 << 30


class WorkerReferences:
    """A ReferenceProvider in a process that runs no kernel. It knows that suite's own ops."""

    def __init__(self, context: WorkerContext, suite: str | None = None) -> None:
        self._context, self._suite = context, suite
        self._worker: Worker | None = None
        self._owner = os.getpid()  # a forked copy of the supervisor needs a worker of its own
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
        if self._worker is None or self._owner != os.getpid():
            self._worker, self._owner = Worker(self._context), os.getpid()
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
