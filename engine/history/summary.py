"""The index that reports read in place of run files: each run, cut into parts that repeat from run to run.

The parts are stored as JSON, so renaming a field needs a migration. They keep only the environment variables
that can affect a device, and a variable that is not known here is assumed to.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from fnmatch import fnmatchcase

from pydantic import field_validator

from gate.engine.hardware.devices import CUDA_ARCHITECTURE, api_of
from gate.engine.records import (
    BUILD,
    JUDGED,
    Code,
    Compilation,
    Gap,
    Outcome,
    Record,
    Result,
    Run,
    Stack,
    TestedDevice,
)
from gate.engine.records.status import CUT_SHORT, decisive, gaps_on, partial_gaps
from gate.engine.text import PLACEHOLDER

# These say where downloads come from, and may be in upper or lower case.
_NETWORK = (
    *("HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "ALL_PROXY", "NO_PROXY", "GOPROXY", "CARGO_HTTP_*"),
    *("*_INDEX_URL", "UV_INDEX", "UV_DEFAULT_INDEX", "PIP_PROXY", "PIP_TRUSTED_HOST", "PIP_FIND_LINKS"),
    *("NPM_CONFIG_REGISTRY", "CARGO_REGISTRIES_*", "RUSTUP_DIST_SERVER", "HF_ENDPOINT"),
    *("*_CA_BUNDLE", "PIP_CERT"),
)
_IMAGE_LABELS = ("CUDA_VERSION", "CUDA_PKG_VERSION", "CUDNN_VERSION")  # NVIDIA's container images set these
_HOST_COMPILERS = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "NVCC_*_FLAGS", "RUSTFLAGS", "RUSTUP_TOOLCHAIN")
_BLAS_LIBRARIES = ("OPENBLAS_*", "GOTO_*", "BLIS_*", "VECLIB_*", "MKL_*")
_CPU_LIBRARIES = (*_BLAS_LIBRARIES, "NUMEXPR_*", "OMP_*", "GOMP_*", "KMP_*")
_OPENMP_OFFLOAD = ("OMP_TARGET_*", "OMP_DEFAULT_DEVICE", "OMP_NUM_TEAMS", "OMP_TEAMS_*", "GOMP_NVPTX_*")

# The APIs whose drivers and libraries read each family of variables.
_READ_BY = {
    # HIP reads some of CUDA's, as do ggml's and PyTorch's builds for it. HIP also runs on top of CUDA.
    ("CUDA_*", "CUBLAS_*", "CUDNN_*", "NVCC_*", "NVIDIA_TF32_OVERRIDE", "GGML_CUDA_*"): {"cuda", "rocm"},
    ("CUPY_*", "HIP_PLATFORM"): {"cuda", "rocm"},
    ("HIP_*", "HSA_*", "ROCBLAS_*", "GGML_HIP_*"): {"rocm"},
    ("TRITON_*", "PYTORCH_*"): {"cuda", "rocm", "sycl", "metal"},
    ("ZE_*", "ONEAPI_*", "GGML_SYCL_*"): {"sycl"},
    ("VK_*", "MESA_*", "LP_*", "GALLIUM_*", "RADV_*", "ANV_*", "ACO_*", "AMD_VULKAN_ICD"): {"vulkan"},
    ("__GL_*", "MVK_*", "GGML_VK_*"): {"vulkan"},
    ("__NV_*",): {"vulkan", "cuda"},
    ("MTL_*", "WGPU_*"): {"metal", "vulkan"},  # MoltenVK runs on Metal
    ("GGML_METAL_*",): {"metal"},
}
_KNOWN_APIS = set().union(*_READ_BY.values())
# Each Vulkan driver's own, by the vendor of its cards.
_OF_A_VULKAN_DRIVER = {
    "AMD": ("RADV_*", "ACO_*", "AMD_VULKAN_ICD"),
    "Intel": ("ANV_*",),
    "NVIDIA": ("__GL_*",),
    "software": ("LP_*",),
}

MAX_REASONS = 3
MAX_REASON_CHARS = 200
WRONG: frozenset[Outcome] = JUDGED - {"pass"}
_COMPILED: dict[str, Outcome] = {
    "compiles": "pass",
    "needs": "unsupported",
    "compile_error": "fail",
    "error": "error",
}


class CodeSummary(Record):
    """The code that ran, as the run describes it."""

    repository: str = ""
    commit: str | None = None
    tree: str | None = None
    committed_at: datetime | None = None
    edits: str = ""  # a hash of what was loaded, where no commit names it
    day: str = ""  # of a report that names no code at all: nothing else says whether it changed
    event: str = "local"
    pr: int | None = None
    branch: str | None = None
    bundled: str = ""  # gate's version, if these were its own kernels

    @property
    def identity(self) -> str:
        """A name that is equal for runs of the same code. Empty for a report that names none."""
        if self.bundled:
            return f"gate {self.bundled}"
        return f"{self.commit or 'files'}+{self.edits[:6]}" if self.edits else self.commit or ""


class SetupSummary(Record):
    """Where and how a run ran."""

    stack: Stack
    uuid: str = ""
    via: str = ""  # the program or test command, where one device is reached in several ways
    source: str
    suite: str
    profile: str
    sanitizer: str = ""
    compiled: bool = False  # the stack's card is an architecture, on which nothing ran

    @field_validator("stack")
    @classmethod
    def _without_irrelevant_variables(cls, stack: Stack) -> Stack:
        """Every report reads stacks from here, so an irrelevant variable never splits a history."""
        return stack.model_copy(update={"env": relevant_variables(stack)})


class OutcomeSummary(Record):
    """What a run found on one device."""

    outcomes: dict[Outcome, int] = {}
    failing: dict[str, Outcome] = {}
    reasons: dict[Outcome, list[str]] = {}  # the commonest, of tests that were not judged
    timed: bool = False  # it has benchmarks that belong in the project's trend
    left_out: int = 0  # cases too large for the device's memory
    gaps: list[Gap] = []  # why it is not a complete run of the project on this card


class JudgedTests(Record):
    judged: dict[str, list[str]] = {}  # each test, with the variants that ran


@dataclass(frozen=True)
class RunSummary:
    """The summary of one device in a run, or of one architecture that it compiled for."""

    device: str | None
    setup: SetupSummary
    summary: OutcomeSummary
    judged_tests: JudgedTests
    cases: int = 0


def code_of(run: Run) -> CodeSummary:
    edits = day = ""
    if run.commit is None and run.source == "reported" and not run.files:
        day = run.started_at.date().isoformat()
    elif run.commit is None or run.dirty:
        edits = Code(changes=run.changes, files=run.files).digest
    named = run.model_dump(include={"repository", "commit", "tree", "committed_at", "event", "pr", "branch"})
    bundled = (run.gate_version or "?") if run.bundled else ""
    return CodeSummary(**named, edits=edits, day=day, bundled=bundled)


def summaries_of(run: Run, *, calibration: bool = False) -> Iterator[RunSummary]:
    """Pass `calibration` for the base run of a calibration, which does not record that itself."""
    if run.drift:  # it tests nothing, and its verdicts are not about its own commit
        return
    calibration = calibration or bool(run.comparison and run.comparison.calibration)
    # What was reused or left out was not tested here, so it must not look like news of the card.
    old = {result.device for result in run.results if result.reused or result.unaffected}
    old -= {result.device for result in _tested(run)} | {b.device for b in run.benchmarks if b.value}
    for device in run.projects_devices:
        if device.id not in old:
            yield _device(run, device, calibration)
    compiled: dict[tuple[str, str], list[Compilation]] = {}
    for compilation in run.compilations:
        compiled.setdefault((compilation.architecture, _backend_of(compilation)), []).append(compilation)
    for (_, backend), compilations in compiled.items():
        yield _architecture(run, backend, compilations)


def _backend_of(compilation: Compilation) -> str:
    """PyTorch's "cuda" is ROCm on an AMD card, and a build is for the vendor's own API."""
    if compilation.test.startswith("vulkan/"):
        return "vulkan"
    return "cuda" if CUDA_ARCHITECTURE.fullmatch(compilation.architecture) else "rocm"


def _tested(run: Run) -> list[Result]:
    return [result for result in run.results if not (result.reused or result.unaffected)]


def _device(run: Run, device: TestedDevice, calibration: bool) -> RunSummary:
    results = [result for result in _tested(run) if result.device == device.id]
    # That the project builds, or that the starter's placeholder passes, says nothing of the card.
    tests = [r for r in results if r.outcome != "pass" or not (r.test == BUILD or r.kernel == PLACEHOLDER)]
    benchmarks = [bench for bench in run.benchmarks if bench.device == device.id and not bench.control]
    summary = OutcomeSummary(
        outcomes=Counter(result.outcome for result in tests),
        failing=decisive((r.test, r.outcome, r.outcome) for r in tests if r.outcome in WRONG),
        reasons=_reasons([(r.outcome, r.reason) for r in tests if r.outcome not in WRONG]),
        timed=not calibration and any(bench.value is not None for bench in benchmarks),
        left_out=sum(result.left_out for result in tests),
        gaps=gaps_on(run, device),
    )
    judged = {r.test: sorted(r.variants) for r in results if r.outcome in JUDGED}
    stack = device.stack
    if run.bundled:  # no host compiler builds those kernels
        env = {name: value for name, value in stack.env.items() if not _matches(name, _HOST_COMPILERS)}
        stack = stack.model_copy(update={"env": env})
    setup = _setup(run, stack, uuid=device.uuid, via=device.id.partition("/")[2])
    return RunSummary(device.id, setup, summary, JudgedTests(judged=judged), sum(r.cases for r in results))


def _architecture(run: Run, backend: str, compilations: Sequence[Compilation]) -> RunSummary:
    name = compilations[0].architecture
    compiler = ", ".join(sorted({c.compiler for c in compilations if c.compiler}))
    stack = Stack(card=name, kind="gpu", backend=backend, architecture=name, compiler=compiler)
    gaps = [*partial_gaps(run), *(gap for gap in run.gaps if gap.kind in CUT_SHORT)]
    if any(c.status == "error" for c in compilations):
        gaps.append(Gap(kind="errors", message="some kernels could not be compiled here"))
    summary = OutcomeSummary(
        outcomes=Counter(_COMPILED[c.status] for c in compilations),
        failing={c.test: "fail" for c in compilations if c.status == "compile_error"},
        reasons=_reasons([(_COMPILED[c.status], c.reason) for c in compilations]),
        gaps=gaps,
    )
    tried = [c.test for c in compilations if c.status in ("compiles", "compile_error")]
    judged = JudgedTests(judged={test: [] for test in tried})
    return RunSummary(None, _setup(run, stack, compiled=True), summary, judged)


def _setup(run: Run, stack: Stack, *, uuid: str = "", via: str = "", compiled: bool = False) -> SetupSummary:
    asked = run.model_dump(include={"source", "suite", "profile", "sanitizer"})
    return SetupSummary(**asked, stack=stack, uuid=uuid, via=via, compiled=compiled)


def _reasons(explained: Sequence[tuple[Outcome, str | None]]) -> dict[Outcome, list[str]]:
    counts: dict[Outcome, Counter[str]] = {}
    for outcome, reason in explained:
        if reason and outcome != "pass":
            counts.setdefault(outcome, Counter())[shortened(reason)] += 1
    return {
        outcome: sorted(seen, key=lambda reason: (-seen[reason], reason))[:MAX_REASONS]
        for outcome, seen in counts.items()
    }


def shortened(reason: str) -> str:
    text = " ".join(reason.split())
    return text if len(text) <= MAX_REASON_CHARS else f"{text[: MAX_REASON_CHARS - 3]}..."


def relevant_variables(stack: Stack) -> dict[str, str]:
    return {name: value for name, value in stack.env.items() if _can_affect(name, stack)}


def _can_affect(name: str, stack: Stack) -> bool:
    if _matches(name.upper(), _NETWORK) or name in _IMAGE_LABELS:
        return False
    if stack.kind == "cpu":  # builds are filed here too, and commands that do not say which card they use
        return True
    api = api_of(stack.backend)
    if _matches(name, _CPU_LIBRARIES):
        return _uses_cpu_library(name, api, stack)
    readers = next((apis for patterns, apis in _READ_BY.items() if _matches(name, patterns)), None)
    if readers is None or api not in _KNOWN_APIS:  # such a backend may be built on any API
        return True
    return api in readers and not (api == "vulkan" and _is_another_drivers(name, stack.vendor))


def _uses_cpu_library(name: str, api: str, stack: Stack) -> bool:
    if stack.kind == "software":  # an OpenCL or SYCL device of that kind may well run on them
        return api != "vulkan"
    if name.startswith("MKL_"):  # oneMKL also has kernels for Intel's GPUs
        return api == "sycl" or (api not in _KNOWN_APIS and stack.vendor == "Intel")
    return _matches(name, _OPENMP_OFFLOAD) and api not in ("vulkan", "metal")


def _is_another_drivers(name: str, vendor: str) -> bool:
    owners = [owner for owner, patterns in _OF_A_VULKAN_DRIVER.items() if _matches(name, patterns)]
    return bool(owners) and vendor in _OF_A_VULKAN_DRIVER and vendor not in owners


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
