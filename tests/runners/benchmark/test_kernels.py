"""Timing declared kernels. No test here asserts how fast this machine is."""

import subprocess
import time
from dataclasses import replace

import pytest

from gate.engine.api.declaration import Kernel, Limit, Route
from gate.engine.benchmark.sweeps import Sweeps, flaws
from gate.engine.case import SMOKE, Case
from gate.engine.cases.vectors import VectorFactory
from gate.engine.hardware.devices import Device
from gate.engine.ops.registry import BUILT_IN_OPS, Catalog
from gate.engine.records.benchmark import Benchmark
from gate.runners.backends import sampling, spec_of
from gate.runners.benchmark import kernels, telemetry
from gate.runners.benchmark.peaks import READ, STREAM, Peaks, measure_peaks
from gate.runners.benchmark.session import TimingSetup
from gate.runners.config.project import BUNDLED, Project, ggml_suite
from gate.runners.config.schema import CompareSettings, KernelSweep
from gate.runners.job import Job
from gate.runners.run.plan import plan_suite
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.backend import Limits
from gate.runners.worker.discovery import probe
from tests.support import toolchains

CARD = Device("cuda", 0, "NVIDIA H100", "gpu", 80 << 30, 80 << 30, uuid="1")


def measure(project, suite, selection, env=None, sanitizer=""):
    """Every benchmark of the selected tests, in one process."""
    context = WorkerContext(project.root, variables=project.env | (env or {}))
    job = Job(
        project=Project.containing(project.root),
        suite=suite,
        profile=SMOKE,
        limits=Limits(),
        selection=selection,
    )
    plan = plan_suite(job, suite, context)
    sweeps = Sweeps([KernelSweep(test=selection, shapes=[{"rows": 32, "cols": 256}], batch=[2])])
    benchmarks = kernels.benchmarks_of(
        plan.tests, sweeps, lambda test: VectorFactory(Catalog(), test.kernel.op, test.type)
    )
    (backend,) = plan.backends
    timer = kernels.kernel_timer(
        job, context, backend, [c for of_test in benchmarks.values() for c in of_test], kernels.SMOKE
    )
    if not sanitizer:
        return timer.measure(None).benchmarks
    watched = type(backend)(backend.device, backend.route, suite, context, Limits(), sanitizer)
    measurement = replace(timer, resident=watched, control=None).measure(None)
    assert watched.finish() is None
    return measurement.benchmarks


def methods(benchmarks):
    assert all(len(benchmark.samples) == 5 and not benchmark.error for benchmark in benchmarks.values()), (
        benchmarks
    )
    return {name.split("[")[0]: benchmark.method for name, benchmark in benchmarks.items()}


@pytest.mark.vulkan
def test_shaders_are_timed_by_timestamps_and_the_validation_layer_is_content(project):
    benchmarks = measure(
        project, BUNDLED, "vulkan and matvec_int8_plain[Q4_0]", toolchains.old_mesa(), sanitizer="memcheck"
    )

    assert methods(benchmarks) == {"vulkan/matmul/matvec_int8_plain": "Vulkan timestamps"}


@pytest.mark.ggml
def test_libggml_is_timed(project):
    benchmarks = measure(
        project, ggml_suite(toolchains.llama_cpp()), "ggml-cpu and (mul_mat[Q4_0] or rms_norm[)"
    )

    assert set(methods(benchmarks).values()) == {"wall clock around a ggml graph"}


@pytest.mark.slow
def test_a_program_may_time_itself(project):
    project.copy_example("c-program")
    (project.root / "build").mkdir()
    subprocess.run(
        [toolchains.program("cc"), "-o", "build/kernels", "main.c", "matmul.c"], cwd=project.root, check=True
    )

    benchmarks = measure(project, str(project.root / "gate_suite.py"), "matmul")

    assert methods(benchmarks) == {"cpu/matmul/matmul_q4_0": "the program's own clock"}


CUDA_CALLABLES = """
import cupy, gate

OWN = cupy.cuda.Stream(non_blocking=True)

@gate.kernel(op="silu", backend="cuda")
def plain(case, x, out):
    out[...] = x / (1 + cupy.exp(-x))

@gate.kernel(op="silu", backend="cuda")
def waits(case, x, out):
    plain(case, x + 0 * float(x[0, 0]), out)

@gate.kernel(op="silu", backend="cuda")
def elsewhere(case, x, out):
    with OWN:
        plain(case, x, out)
"""


@pytest.mark.gpu
def test_a_cuda_callable_that_no_graph_can_hold_is_timed_by_events(project):
    toolchains.cuda_gpu()
    del project.env["CUDA_VISIBLE_DEVICES"]

    benchmarks = measure(project, str(project.write("gate_suite.py", CUDA_CALLABLES)), "silu")

    assert methods(benchmarks) == {
        "control/cuda:0": "CUDA graph",
        "cuda/silu/plain": "CUDA graph",
        "cuda/silu/waits": "CUDA events",
        "cuda/silu/elsewhere": "queued CUDA events",
    }


@pytest.mark.slow
def test_a_wrong_kernel_gets_no_value_unless_an_old_failure_would_hide_its_regression(project):
    suite = """
        import gate, numpy as np
        clock = [0.0]
        __import__("time").perf_counter = lambda: clock[0]  # so that the kernels say how long they take

        def declare(name, seconds, wrong=0):
            def silu(case, x, out):
                clock[0] += seconds
                out[:] = x / (1 + np.exp(np.minimum(-x, 80))) + (x.shape == (2, wrong))
            def prepare(case, x):
                clock[0] += 1
                return x
            limits = {{"rows": gate.Limit(max=2), "cols": gate.Limit(max=24)}}
            gate.kernel(op="silu", backend="cpu", name=name, limits=limits, prepare=prepare)(silu)

        declare("still", 0.01)
        declare("hurt", {0})
        declare("cheats", 0.02 - {0}, wrong=23 if {0} > 0.01 else 0)
        declare("wrong_elsewhere", {0}, wrong=5 if {0} > 0.01 else 0)
        declare("ever_wrong", 0.02 - {0}, wrong=23)
        declare("ever_wrong_and_hurt", {0}, wrong=23)
    """
    project.write("gate.toml", '[[sweep]]\ntest = "silu"\nshapes = [{ rows = 2, cols = 23 }]')
    for seconds in (0.01, 0.0102):
        project.write("gate_suite.py", suite.format(seconds))
        project.commit()

    ran = project.compare()

    name = "cpu/silu/{}[F32][rows=2,cols=23]".format
    assert ran.verdicts == {
        name("still"): "same",
        name("wrong_elsewhere"): "slower",
        name("hurt"): "slower",
        name("cheats"): "not_comparable",
        name("ever_wrong"): "not_comparable",
        name("ever_wrong_and_hurt"): "slower",
    }, ran
    assert (ran.benchmarks[name("hurt")]["value"], ran.benchmarks[name("cheats")]["value"]) == (
        pytest.approx(0.0102),
        None,
    )
    assert ran.changes == {
        "cpu/silu/cheats[F32]": "new_failure",
        "cpu/silu/wrong_elsewhere[F32]": "new_failure",
        "cpu/silu/ever_wrong[F32]": "already_failing",
        "cpu/silu/ever_wrong_and_hurt[F32]": "already_failing",
    }
    assert len(ran.benchmarks["control/cpu:0"]["pairs"]) == len(ran.benchmarks[name("hurt")]["pairs"])


def test_samples_take_turns_over_the_copies():
    class FakeTimer:
        method, max_calls, batches = "made up", 512, []

        def seconds(self, batches):
            self.batches += batches
            return [1e-4 * len(batch) for batch in batches]

    samples = sampling.sample(timer := FakeTimer(), warm_up_s=0, sample_s=0.004)

    assert samples == pytest.approx([1e-4] * 5)
    assert timer.batches[-5:] == [range(first, first + 32) for first in range(64, 224, 32)]


@pytest.mark.parametrize(
    ("frame_mib", "memory_gib", "copies"), [(9, 80, 32), (300, 80, 1), (0.1, 80, 128), (100, 1, 2)]
)
def test_copies_outgrow_the_cache_but_fit_the_card(frame_mib, memory_gib, copies):
    assert sampling.copies_for(int(frame_mib * 2**20), replace(CARD, memory_bytes=memory_gib << 30)) == copies


def test_sweeps_fit_the_kernel_and_the_device(snapshot):
    kernel = Kernel(
        name="mv",
        op="matmul",
        backend="cuda",
        types=("Q4_K",),
        route=Route("cuda"),
        limits={"batch": Limit(max=8)},
    )
    vectors = VectorFactory(Catalog(), "matmul", "Q4_K")

    def shapes(sweeps, kind="gpu"):
        return [tuple(case.shape.values()) for case in sweeps.cases(kernel, vectors, kind)]

    assert shapes(Sweeps([])) == [(4096, 4096, 1), (4096, 4096, 8)]
    assert shapes(Sweeps([]), "software") == [(256, 1024, 1), (256, 1024, 8)]
    assert (14336, 4096, 4) in shapes(Sweeps([], full=True))
    assert shapes(Sweeps([KernelSweep(test="mv", shapes=[{"cols": 300}], batch=[2])])) == [(4096, 512, 2)]
    assert shapes(Sweeps([KernelSweep(test="other")])) == []
    narrower = replace(kernel, limits={"cols": Limit(max=512)})
    assert shapes(Sweeps([], on_base={kernel.test_id("Q4_K"): narrower})) == [(4096, 512, 1), (4096, 512, 8)]
    mistakes = [KernelSweep(test="vm"), KernelSweep(test="mv", shapes=[{"col": 1}])]
    assert list(flaws(mistakes, [kernel], Catalog())) == snapshot


@pytest.mark.parametrize("op", BUILT_IN_OPS)
@pytest.mark.parametrize("kind", ["gpu", "cpu"])
def test_every_op_has_a_default_benchmark(op, kind):
    type = (BUILT_IN_OPS[op].types or ("Q8_0",))[0]
    kernel = Kernel(name="k", op=op, backend="cpu", types=(type,), route=Route("cpu"))

    assert Sweeps([]).cases(kernel, VectorFactory(Catalog(), op, type), kind)


def test_a_stuck_clock_throttling_and_company_are_flagged(monkeypatch, snapshot):
    monkeypatch.setattr(telemetry, "PERIOD_S", 0.001)
    looks = []

    def look(card):
        looks.append(card)
        return telemetry.CardTelemetry(900, 2900, 1000, 95, ("temperature",), 1)

    monitor = telemetry.Monitor("a CPU", look)
    monitor.look_for_others([CARD])
    with monitor.watching([CARD]):
        while len(looks) < 3:
            time.sleep(0.001)

    assert monitor.conditions(uses_cpu=False)[0].flags == snapshot
    assert [monitor.clock_mhz(card) for card in (CARD, replace(CARD, uuid="2"))] == [(900, 900), None]


def test_an_idle_worker_of_ours_is_not_another_program():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as worker:
        state = telemetry.CardTelemetry(processes=2, pids=frozenset({worker.pid, 1}))
        monitor = telemetry.Monitor("a CPU", lambda card: state)

        monitor.look_for_others([CARD])

    assert monitor.conditions(uses_cpu=False)[0].other_processes == 1


def test_an_amd_cards_clocks_are_read_from_sysfs(tmp_path, monkeypatch):
    (folder := tmp_path / "bus/pci/devices/0000:c5:00.0").mkdir(parents=True)
    (folder / "pp_dpm_sclk").write_text("0: 600Mhz\n1: 900Mhz *\n2: 2900Mhz\n")
    monkeypatch.setattr(telemetry, "SYSFS", tmp_path)

    state = telemetry.state_of(replace(CARD, properties={"bus": "0000:c5:00.0"}))

    assert (state.clock_mhz, state.rated_clock_mhz) == (900, 2900)


def test_a_cpu_sample_counts_sleep_but_not_the_wait_for_a_core(monkeypatch):
    clock = {"wall": 0.0, "waited": 0.0, "others": 0.0}
    monkeypatch.setattr(sampling.time, "perf_counter", lambda: clock["wall"])
    monkeypatch.setattr(sampling, "_waited_s", lambda: clock["waited"])
    monkeypatch.setattr(sampling, "_other_threads_s", lambda: clock["others"])

    def seconds(**spent):
        def call():
            clock.update({name: clock[name] + amount for name, amount in spent.items()})

        return sampling.HostTimer([call], on_cpu=True).seconds([range(1)])[0]

    assert seconds(wall=5) == 5
    assert seconds(wall=5, waited=3) == 2
    assert seconds(wall=5, waited=3, others=3) == 5  # it waited for its own threads


def test_a_benchmark_gets_its_share_of_the_nearer_peak():
    peaks, vectors = Peaks(bytes_per_s=1e9, flops=1e10), VectorFactory(Catalog(), "matmul", "F16")

    def placed(batch, seconds):
        vector = vectors.of(Case("matmul", "F16", {"rows": 100, "cols": 100, "batch": batch}))
        benchmark = peaks.placing(Benchmark(name="b", device="cuda:0", value=seconds), vector)
        return benchmark.peak, benchmark.peak_share

    assert placed(1, 41.6e-6) == ("bandwidth", 0.5)  # 20,000 bytes of weights, and 400 each in and out
    assert placed(100, 800e-6) == ("arithmetic", 0.25)


@pytest.mark.vulkan
@pytest.mark.parametrize("gemm_suite", ["", "a_library_that_is_not_installed"])
def test_a_devices_bandwidth_is_measured_with_the_bundled_kernel(project, monkeypatch, gemm_suite):
    context = WorkerContext(project.root, variables=toolchains.old_mesa())
    (device,) = probe(Route("vulkan"), context).devices
    job = Job(project=Project.containing(project.root), suite=None, profile=SMOKE, limits=Limits())
    monkeypatch.setattr("gate.runners.benchmark.peaks.STREAM", STREAM.resized(rows=64))
    monkeypatch.setattr("gate.runners.benchmark.peaks.READ", READ.resized(rows=64))
    monkeypatch.setenv("GATE_LOCK_DIR", str(project.root))
    spec = replace(spec_of("vulkan"), gemm_suite=gemm_suite)
    monkeypatch.setattr("gate.runners.benchmark.peaks.spec_of", lambda _: spec)

    peaks = measure_peaks(device, TimingSetup(job, context, CompareSettings(), {}, project.root))

    assert (peaks.bytes_per_s > 0, peaks.flops) == (True, 0)
