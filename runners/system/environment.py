"""The environment that a project's code gets, and the part of it that is recorded."""

import os
import re
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path

from gate.engine.text import masked

CARD_VARIABLE = "GATE_CARD_UUID"  # if it is set, gate's own backends use no other card
# These find programs, libraries and the device. Their effect is recorded, as the driver and the card.
LOCATING = (
    *("PATH", "HOME", "USER", "LOGNAME", "TMPDIR", "LANG", "LC_*", "TZ", "DISPLAY", "XDG_*"),
    *("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "VIRTUAL_ENV", "CONDA_PREFIX"),
    *("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "DYLD_FALLBACK_LIBRARY_PATH", "LIBRARY_PATH", "CPATH"),
    *("PKG_CONFIG_PATH", "CMAKE_PREFIX_PATH", "CARGO_HOME", "RUSTUP_HOME", "SSL_CERT_*"),
    *("CUDA_HOME", "CUDA_PATH", "ROCM_PATH", "HIP_PATH", "VULKAN_SDK", "VK_LAYER_PATH"),
    *("VK_ICD_FILENAMES", "VK_DRIVER_FILES", "VK_ADD_DRIVER_FILES", "__EGL_VENDOR_LIBRARY_*"),
    *("*_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "*_CACHE_DIR", "CUDA_CACHE_PATH", "GATE_LOCK_DIR"),
    *("GATE_CACHE_GB", "CCACHE_DIR", "SCCACHE_DIR", "QEMU_LD_PREFIX", "ZE_AFFINITY_MASK"),
    CARD_VARIABLE,
)
# These can change an answer, so they are part of the stack.
RECORDED = (
    *("CUDA_*", "CUBLAS_*", "CUPY_*", "NVIDIA_TF32_OVERRIDE", "__GL_*", "__NV_*", "TRITON_*", "PYTORCH_*"),
    *("VK_*", "MESA_*", "LP_*", "GALLIUM_*", "RADV_*", "ANV_*", "ACO_*", "AMD_VULKAN_ICD", "MVK_*"),
    *("HSA_*", "HIP_*", "ROCBLAS_*", "MTL_*", "ZE_*", "ONEAPI_DEVICE_SELECTOR", "GGML_*", "WGPU_*"),
    *("OMP_*", "OPENBLAS_*", "MKL_*", "LD_PRELOAD", "RUSTUP_TOOLCHAIN"),
    *("CC", "CXX", "CFLAGS", "CXXFLAGS", "NVCC_*_FLAGS", "RUSTFLAGS"),
)
_SECRET = re.compile(r"TOKEN(?!S|IZER)|SECRET|PASSW|CREDENTIAL|(?<![A-Z])KEY(?![A-Z])|APIKEY", re.I)
_FOLDERS = re.compile(r"(?<![\w.])/(?:[^/\s:;,=]+/)+")

MAX_MESSAGE_CHARS = 2000


def looks_secret(name: str) -> bool:
    return _SECRET.search(name) is not None


@lru_cache(maxsize=4096)  # each command and worker asks about every variable
def matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def passed(extra: Iterable[str] = ()) -> dict[str, str]:
    allowed = (*LOCATING, *RECORDED, *extra)
    names = [name for name in os.environ if matches(name, allowed) and not looks_secret(name)]
    return {name: os.environ[name] for name in names}


def recorded(extra: Iterable[str] = ()) -> dict[str, str]:
    """The variables that belong to the stack. Of a path in a value, only its last part is kept."""
    variables = sorted(passed(extra).items())
    return {name: without_folders(value) for name, value in variables if not matches(name, LOCATING)}


def without_folders(text: str) -> str:
    return _FOLDERS.sub(".../", text)


def scrub(text: str, root: Path) -> str:
    """Take passwords, this machine's paths and control characters out of text, before it is cut to size."""
    text = re.sub(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "", text)
    text = re.sub(r"/\S*/(?:site|dist)-packages/", "", masked(text))
    for folder, short in ((root, ""), (Path.home(), "~/")):
        if folder != folder.parent:
            text = re.sub(rf"(?<![\w.]){re.escape(str(folder))}/", short, text)
    return text


@dataclass(frozen=True)
class WorkerContext:
    """Where workers run, and the switch that stops them all."""

    root: Path
    extra_env: tuple[str, ...] = ()
    stop: threading.Event = field(default_factory=threading.Event)
    variables: dict[str, str] = field(default_factory=dict)  # set for each worker and command

    @property
    def env(self) -> dict[str, str]:
        return passed(self.extra_env) | self.variables

    def clean(self, text: object) -> str:
        cleaned = scrub(str(text)[: 10 * MAX_MESSAGE_CHARS], self.root).strip()
        return cleaned if len(cleaned) <= MAX_MESSAGE_CHARS else cleaned[:MAX_MESSAGE_CHARS] + " [cut]"
