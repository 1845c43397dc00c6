"""One kernel on one device: running a test vector there, and judging what comes back."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace

import psutil

from gate.engine.backend import Backend, Fault
from gate.engine.cases import Case
from gate.engine.declaration import Kernel
from gate.engine.devices import Device
from gate.engine.frames import Frame, lay_out
from gate.engine.judge import Finding, judge
from gate.engine.problems import TestVector, VectorFactory
from gate.reference.floats import Array, Interval

# The supervisor holds a frame twice and the worker once, and a backend may stage one more copy.
HOST_COPIES = 5
DEVICE_SHARE = 0.8
SLOWEST_WORK_PER_S = 1e6  # a large case gets extra time at this rate
MAX_EXTRA_ON_A_CARD_S = 600


def time_limit_s(timeout_s: float, case: Case, device: Device) -> float:
    extra_s = math.prod(case.shape.values()) // SLOWEST_WORK_PER_S
    return timeout_s + (min(extra_s, MAX_EXTRA_ON_A_CARD_S) if device.kind == "gpu" else extra_s)


@dataclass
class KernelUnderTest:
    """The kernel under test."""

    kernel: Kernel
    backend: Backend
    vectors: VectorFactory
    timeout_s: float
    variants: Counter[str] = field(default_factory=Counter)

    @property
    def test_id(self) -> str:
        return self.kernel.test_id(self.vectors.fmt.name)

    def missing_features(self) -> list[str]:
        return self.backend.missing_features(self.kernel)

    def fit(self, case: Case) -> Case | None:
        return self.vectors.fit(self.kernel, case)

    def accepts(self, case: Case) -> bool:
        """Whether the case lies within the kernel's declared limits and layouts."""
        return self.fit(case) == case

    def has_room(self, case: Case) -> bool:
        buffers = lay_out(self.vectors.op, self.vectors.fmt, case)
        device, nbytes = self.backend.device, buffers[-1].end
        if any(buffer.end - buffer.start > device.max_array_bytes for buffer in buffers):
            return False
        if nbytes > DEVICE_SHARE * device.memory_bytes:
            return False
        return nbytes < 1 << 24 or HOST_COPIES * nbytes < psutil.virtual_memory().available

    def allowed(self, vector: TestVector) -> Interval:
        return vector.accepts(self.kernel.precision(vector.case))

    def sharpness(self, vector: TestVector) -> float:
        return self.allowed(vector).sharpness

    def is_bounded(self, vector: TestVector) -> bool:
        return self.allowed(vector).is_bounded

    def expect(self, vectors: list[TestVector]) -> None:
        """Say which will be attempted next, in order."""
        self.backend.expect(self.kernel, [(vector.case, vector.frame()) for vector in vectors])

    def attempt(self, vector: TestVector) -> Finding | None:
        frame = vector.frame()
        allowed = self.allowed(vector)
        after = self.run(vector.case, frame)
        return after if isinstance(after, Finding) else judge(vector, allowed, frame, after)

    def run(self, case: Case, frame: Frame) -> Array | Finding:
        """The frame as the kernel leaves it."""
        timeout_s = time_limit_s(self.timeout_s, case, self.backend.device)
        output = self.backend.run(self.kernel, case, frame, timeout_s=timeout_s)
        if isinstance(output, Fault):
            return Finding(output.kind, output.message, fatal=output.fatal)
        self.variants.update(set(output.variants))
        return output.data

    def attempt_in_order(self, vectors: list[TestVector]) -> Finding | None:
        """Run a failure's earlier cases and then the case itself; return the first finding."""
        for vector in vectors:
            if finding := self.attempt(vector):
                # Callers hold an output against the last case's bounds.
                is_last = vector is vectors[-1]
                return finding if is_last else replace(finding, got=None, wrong=None, unwritten=None)
        return None
