"""Which of a run's environment variables can affect a device. One that is not known here is taken to."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from gate.engine.devices import api_of
from gate.engine.records import Stack

# They say where downloads come from, and are set in either case of letters.
_NETWORK = (
    *("HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "ALL_PROXY", "NO_PROXY", "GOPROXY", "CARGO_HTTP_*"),
    *("*_INDEX_URL", "UV_INDEX", "UV_DEFAULT_INDEX", "PIP_PROXY", "PIP_TRUSTED_HOST", "PIP_FIND_LINKS"),
    *("NPM_CONFIG_REGISTRY", "CARGO_REGISTRIES_*", "RUSTUP_DIST_SERVER", "HF_ENDPOINT"),
    *("*_CA_BUNDLE", "PIP_CERT"),
)
_IMAGE_LABELS = ("CUDA_VERSION", "CUDA_PKG_VERSION", "CUDNN_VERSION")  # NVIDIA's container images set these
_HOST_COMPILERS = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "NVCC_*_FLAGS", "RUSTFLAGS", "RUSTUP_TOOLCHAIN")
_CPU_LIBRARIES = (
    "OPENBLAS_*",
    "GOTO_*",
    "BLIS_*",
    "VECLIB_*",
    "NUMEXPR_*",
    "MKL_*",
    "OMP_*",
    "GOMP_*",
    "KMP_*",
)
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


def relevant_variables(stack: Stack) -> dict[str, str]:
    return {name: value for name, value in stack.env.items() if _can_affect(name, stack)}


def without_build_variables(stack: Stack) -> Stack:
    """For the bundled kernels, which no host compiler builds."""
    env = {name: value for name, value in stack.env.items() if not _matches(name, _HOST_COMPILERS)}
    return stack.model_copy(update={"env": env})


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
