"""Time the bundled matrix kernels beside a streaming read and cuBLAS, on one NVIDIA card.

    python benchmarks/kernel_speed.py [--types Q4_0 Q8_0 Q4_K] [--shape ROWS COLS] [--json FILE]

Each kernel runs as the bundled suite declares it, in gate's own workers and timers. It is first
judged at the shape that is timed, and is not timed if it is wrong. The exit code is 1 in that case.
"""

import argparse
import json
import statistics
import tempfile
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from gate.engine.case import SMOKE, Case
from gate.engine.cases.vectors import VectorFactory
from gate.engine.judging.kernel_under_test import Fault
from gate.engine.ops.registry import Catalog
from gate.kernels.shared import TYPES
from gate.reference.block_formats import SUPERBLOCK
from gate.runners.config.project import BUNDLED, Project
from gate.runners.job import Job
from gate.runners.run.plan import plan_suite
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.backend import Limits

MATVEC_KERNELS = ("matvec", "matvec_int8")
MATVEC_SHAPES = ((65536, 8192), (14336, 4096))
GEMM_TYPES, GEMM_SIDE = ("F16", "Q4_0"), 4096
CEILING_BYTES = 1 << 30
EFFORT = {"warm_up_s": 0.15, "sample_s": 0.01}
TIMEOUT_S = 120


@dataclass(frozen=True)
class KernelTiming:
    """One kernel at one shape, and its peers there. Without a time, `trouble` says why."""

    backend: str
    kernel: str
    type: str
    rows: int
    cols: int
    batch: int
    weight_bytes: int
    cublas_us: float
    streaming_us: float | None  # over as many bytes as the weights have
    us: float | None = None
    samples_us: tuple[float, ...] = ()
    method: str = ""
    error: str = ""


@contextmanager
def bundled_tests(backends):
    """The first CUDA card, and by their ids the matmul tests that run on it."""
    with tempfile.TemporaryDirectory() as folder:
        project = Project.containing(Path(folder))
        job = Job(project=project, suite=BUNDLED, profile=SMOKE, limits=Limits(), selection="matmul")
        planned = plan_suite(job, BUNDLED, WorkerContext(Path(folder)))
        try:
            card = next((b.device for b in planned.backends if b.device.backend == "cuda"), None)
            if card is None:
                raise SystemExit("this needs an NVIDIA card, and `gate devices` says why there is none")
            tests = {test.id: test for test in planned.tests if test.backend.device.uuid == card.uuid}
            if missing := set(backends) - {test.kernel.backend for test in tests.values()}:
                raise SystemExit(f"{', '.join(missing)} does not reach {card.name}; see `gate devices`")
            yield card, tests
        finally:
            for backend in planned.backends:
                backend.finish()


def measure(test, vectors, case):
    """The fields of a KernelTiming that come from the kernel itself."""
    subject = test.subject(vectors, TIMEOUT_S)
    if missing := subject.missing_features():
        return {"trouble": f"needs {', '.join(missing)}"}
    # Along rows this long, only exact values leave a bound that one wrong term would break.
    if finding := subject.attempt(vectors.of(replace(case, profile="exact"))):
        return {"trouble": f"{finding.kind}: {finding.message}"}
    timed = test.backend.time(test.id, vectors.of(case), graphs=True, effort=EFFORT, timeout_s=TIMEOUT_S)
    if isinstance(timed, Fault):
        return {"trouble": f"{timed.kind}: {timed.message}"}
    samples_us = tuple(map(microseconds, timed[0]))
    return {"us": statistics.median(samples_us), "samples_us": samples_us, "method": timed[1]}


def microseconds(seconds):
    return round(seconds * 1e6, 2)


def timings_at(type, shape, kernels, tests, peers):
    """`kernels` are pairs of a backend and a name."""
    vectors = VectorFactory(Catalog(), "matmul", type)
    case = Case("matmul", type, dict(zip(("rows", "cols", "batch"), shape, strict=True)))
    weight_bytes = case.rows * vectors.fmt.row_bytes(case.cols)
    cublas_us = microseconds(peers.cublas_s(vectors.of(case)))
    streaming_us = microseconds(peers.streaming_s(weight_bytes)) if case.batch == 1 else None
    for backend, name in kernels:
        if test := tests.get(f"{backend}/matmul/{name}[{type}]"):  # there is no int8 kernel for float types
            fields = measure(test, vectors, case)
            yield KernelTiming(backend, name, type, *shape, weight_bytes, cublas_us, streaming_us, **fields)


def matvec_row(timing, ceiling_bytes_per_s, on_cuda):
    cells = [f"{timing.rows} x {timing.cols}", timing.type, timing.kernel, timing.backend]
    if not timing.us:
        return [*cells, timing.error]
    bytes_per_s = timing.weight_bytes / timing.us * 1e6
    return [
        *cells,
        f"{timing.us:.1f}",
        f"{bytes_per_s / 1e12:.2f}",
        f"{bytes_per_s / ceiling_bytes_per_s:.0%}",
        f"{timing.streaming_us / timing.us:.0%}",
        f"{timing.cublas_us / timing.us:.2f}x",
        f"{on_cuda.us / timing.us:.0%}" if on_cuda and on_cuda.us and on_cuda is not timing else "",
    ]


def gemm_row(timing):
    if not timing.us:
        return [timing.type, timing.error]
    operations = 2 * timing.rows * timing.cols * timing.batch
    rates = [f"{operations / us / 1e6:.0f}" for us in (timing.us, timing.cublas_us)]
    return [timing.type, f"{timing.us:.1f}", *rates, f"{timing.cublas_us / timing.us:.0%}"]


def print_table(heads, rows):
    print()
    for row in (heads, ["---"] * len(heads), *rows):
        print(f"| {' | '.join(row)} |")


def print_timings(matvecs, gemms, ceiling_bytes_per_s):
    on_cuda = {(t.kernel, t.type, t.rows): t for t in matvecs if t.backend == "cuda"}
    rates = ["µs", "TB/s", "Of the ceiling", "Of streaming as many bytes", "Against cuBLAS", "Of CUDA"]
    print_table(
        ["Shape", "Type", "Kernel", "Backend", *rates],
        [matvec_row(t, ceiling_bytes_per_s, on_cuda.get((t.kernel, t.type, t.rows))) for t in matvecs],
    )
    heads = [f"gemm_f16, {GEMM_SIDE} cubed", "µs", "TFLOP/s", "cuBLAS TFLOP/s", "Of cuBLAS"]
    if gemms:
        print_table(heads, map(gemm_row, gemms))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--types", nargs="+", choices=TYPES, default=["Q4_0", "Q8_0", "Q4_K"], metavar="TYPE")
    parser.add_argument(
        "--shape", nargs=2, type=int, metavar=("ROWS", "COLS"), help="for matvec, and no GEMM"
    )
    parser.add_argument("--backends", nargs="+", choices=["cuda", "vulkan"], default=["cuda", "vulkan"])
    parser.add_argument("--json", type=Path, help="also write the timings to this file")
    arguments = parser.parse_args()
    if arguments.shape and (min(arguments.shape) < 1 or arguments.shape[1] % SUPERBLOCK):
        parser.error(f"--shape takes positive sizes, and COLS must be a multiple of {SUPERBLOCK}")
    with bundled_tests(arguments.backends) as (card, tests):
        from kernel_speed_peers import Peers  # it needs CuPy, which only a machine with a card has

        peers = Peers(card, EFFORT)
        ceiling_bytes_per_s = CEILING_BYTES / peers.streaming_s(CEILING_BYTES)
        setting = {
            "card": card.name,
            "driver": card.driver_version,
            "compiler": card.compiler,
            "cublas": peers.cublas_version(),
        }
        print(*(f"{name} {value};" for name, value in setting.items()), end=" ")
        print(f"ceiling {ceiling_bytes_per_s / 1e12:.2f} TB/s", flush=True)
        kernels = [(backend, name) for name in MATVEC_KERNELS for backend in arguments.backends]
        matvecs = [
            timing
            for shape in ([arguments.shape] if arguments.shape else MATVEC_SHAPES)
            for type in arguments.types
            for timing in timings_at(type, (*shape, 1), kernels, tests, peers)
        ]
        gemms = [
            timing
            for type in (() if arguments.shape else GEMM_TYPES)
            for timing in timings_at(type, (GEMM_SIDE,) * 3, [("cuda", "gemm_f16")], tests, peers)
        ]
    print_timings(matvecs, gemms, ceiling_bytes_per_s)
    if arguments.json:
        timings = [asdict(timing) for timing in matvecs + gemms]
        record = setting | {"ceiling_bytes_per_s": round(ceiling_bytes_per_s), "figures": timings}
        arguments.json.write_text(json.dumps(record, indent=1) + "\n")
    raise SystemExit(any(timing.error for timing in matvecs + gemms))


if __name__ == "__main__":
    main()
