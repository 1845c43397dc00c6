"""References computed in other processes: a suite's own, and ours while the devices are busy."""

import os
import threading
from collections.abc import Sequence
from dataclasses import asdict

from gate.engine.cases import Case
from gate.engine.catalog import Catalog
from gate.engine.errors import Outage, UsageError
from gate.engine.ops.base import Inputs
from gate.engine.problems import Problems, Solver
from gate.reference.floats import Interval
from gate.reference.precision import Precision
from gate.runners import wire
from gate.runners.discovery import LOAD_TIMEOUT_S
from gate.runners.process import Died, TimedOut, Worker, Workplace

LARGEST_SOLUTION_BYTES = 2 << 30
MOST_HELPERS = 3


def spare_cores(devices: int) -> int:
    """How many helpers fit beside the supervisor and a worker for each device."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(0, min(MOST_HELPERS, cores - 1 - devices))


class RemoteSolver:
    """A Solver in a process that runs no kernel. With `suite`, it knows that suite's own ops and formats."""

    def __init__(self, workplace: Workplace, suite: str | None = None) -> None:
        self._workplace, self._suite = workplace, suite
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
        with self._lock:
            try:
                reply, data = self._ready().exchange(
                    request, payload, timeout_s=LOAD_TIMEOUT_S, largest_reply=LARGEST_SOLUTION_BYTES
                )
                arrays = wire.unpack(reply["arrays"], data)
            except (Died, TimedOut, wire.Garbled) as error:
                self.close()
                raise Outage(
                    f"the process that computes references {error or 'sent a garbled reply'}"
                ) from None
            except UsageError as error:
                raise Outage(f"the reference failed on {case}: {error}") from None
        intervals = [
            Interval(*(arrays.pop(f"{index}.{part}") for part in ("answer", "low", "high")))
            for index in range(len(precisions))
        ]
        return inputs or arrays, intervals

    def _ready(self) -> Worker:
        if self._worker is None:
            self._worker = Worker(self._workplace)
            if self._suite:
                self._worker.ask("load", suite=self._suite, timeout_s=LOAD_TIMEOUT_S)
        return self._worker

    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None


def problems_of(catalog: Catalog, op: str, type: str, reference: Solver) -> Problems:
    return Problems(catalog, op, type, reference if catalog.is_own(op, type) else None)
