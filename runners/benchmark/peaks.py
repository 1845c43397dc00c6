"""A card's measured bandwidth and arithmetic peak, and how near a benchmark comes to them."""

import math
from dataclasses import dataclass, replace
from statistics import median
from typing import Literal

from gate.engine.case import Case
from gate.engine.cases.guarded_buffers import lay_out
from gate.engine.cases.vectors import TestVector
from gate.engine.hardware.devices import Device
from gate.engine.records.benchmark import Benchmark
from gate.runners.backends import spec_of
from gate.runners.benchmark.kernels import KernelTimer, bundled_benchmark, bundled_timer
from gate.runners.benchmark.session import TimingSetup
from gate.runners.system import locks

# The others may read only part of an input, such as the chosen experts or the keys that a mask leaves.
_READ_ALL = ("matmul", "convert", "quantize", "dequantize", "softmax", "rms_norm", "gelu", "silu", "rope")
# Each is several times any L2 cache. A card reads faster than it reads and writes, if the kernel keeps up.
STREAM = Case("silu", "F32", {"rows": 8192, "cols": 4096})
READ = Case("matmul", "F32", {"rows": 16384, "cols": 4096, "batch": 1})
GEMV = Case("matmul", "F16", {"rows": 65536, "cols": 4096, "batch": 1})
GEMM = Case("matmul", "F16", {"rows": 4096, "cols": 4096, "batch": 4096})


@dataclass(frozen=True)
class Peaks:
    """Zero where one could not be measured."""

    bytes_per_s: float = 0.0
    flops: float = 0.0

    def placing(self, benchmark: Benchmark, vector: TestVector) -> Benchmark:
        """With its share of the peak that it is nearer to."""
        nbytes, operations = work_of(vector)
        least_s: dict[Literal["bandwidth", "arithmetic"], float] = {
            "bandwidth": self.bytes_per_s and nbytes / self.bytes_per_s,
            "arithmetic": self.flops and operations / self.flops,
        }
        peak = max(least_s, key=least_s.__getitem__)
        if not (benchmark.value and least_s[peak]):
            return benchmark
        return benchmark.model_copy(
            update={"peak": peak, "peak_share": round(least_s[peak] / benchmark.value, 3)}
        )


def work_of(vector: TestVector) -> tuple[int, int]:
    """The fewest bytes that a case moves, and a product's operations. Zero where they are not known."""
    if vector.op.name not in _READ_ALL or vector.op.is_own:
        return 0, 0
    nbytes = sum(buffer.size * buffer.itemsize for buffer in lay_out(vector.op, vector.fmt, vector.case))
    return nbytes, 2 * math.prod(vector.case.shape.values()) if vector.op.name == "matmul" else 0


def measure_peaks(device: Device, setup: TimingSetup) -> Peaks:
    """Time two streaming kernels and the vendor's products, if one of gate's backends reaches the card."""
    timer = bundled_timer(device, setup.timed_context(setup.context), setup.effort)
    spec = spec_of(timer.route.module)
    if timer.device.kind != device.kind or not (spec.canary and spec.control):
        return Peaks()
    with locks.holding(timer.locks, setup.context, alone=True):
        rates = _rates(timer, [(spec.canary, STREAM), (spec.control(timer.device), READ)])
        if spec.gemm_suite:
            rates |= _rates(replace(timer, suite=spec.gemm_suite), [("gemm", GEMV), ("gemm", GEMM)])
    bytes_per_s = max((rate.bytes_per_s for rate in rates.values()), default=0)
    return Peaks(bytes_per_s, rates.get(str(GEMM), Peaks()).flops)


def _rates(timer: KernelTimer, cases: list[tuple[str, Case]]) -> dict[str, Peaks]:
    """What each of these kernels reaches, by its case. One that does not run is left out."""
    benchmarks = [bundled_benchmark(str(case), timer.device, kernel, case) for kernel, case in cases]
    by_events = [str(case) for kernel, case in cases if kernel == "gemm"]  # cuBLAS cannot be captured
    timed = replace(timer, benchmarks=benchmarks).measure(None, without_graphs=by_events).benchmarks
    return {
        b.name: Peaks(*(amount / median(samples) for amount in work_of(b.vector)))
        for b in benchmarks
        if (samples := timed[b.name].samples)
    }
