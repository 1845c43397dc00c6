"""The real drivers and compilers that tests use. `.ci/install-rigs` installs them.

Without one, a test skips and says what is missing. In CI it fails instead.
"""

import importlib.util
import os
import shutil
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support import postgres

REPOSITORY = Path(__file__).parents[2]
RIGS = REPOSITORY / ".rigs"
NO_VULKAN = {"VK_ICD_FILENAMES": "/nonexistent.json", "VK_DRIVER_FILES": "/nonexistent.json"}


def need(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}; .ci/run installs it")
    return present


def _lavapipe(prefix, what):
    icd = need(next(prefix.glob("share/vulkan/icd.d/lvp_icd*.json"), None), what)
    return {"VK_ICD_FILENAMES": str(icd), "VK_DRIVER_FILES": str(icd)}


def old_mesa():
    """The environment that selects Mesa 22.3.6, as Debian 12 has it."""
    status = Path("/var/lib/dpkg/status")
    packages = status.read_text().split("\n\n") if status.exists() else []
    need(
        any("Package: mesa-vulkan-drivers\n" in p and "Version: 22.3.6" in p for p in packages), "Mesa 22.3.6"
    )
    return _lavapipe(Path("/usr"), "Mesa 22.3.6")


def new_mesa():
    """The environment that selects Mesa 26.2.3."""
    return _lavapipe(RIGS / "mesa", "Mesa 26.2.3")


def swiftshader():
    """The environment that selects the Vulkan driver in Debian's Chromium."""
    icd = Path("/usr/lib/chromium/vk_swiftshader_icd.json")
    need(icd.exists(), "SwiftShader")
    return {"VK_ICD_FILENAMES": str(icd), "VK_DRIVER_FILES": str(icd)}


def new_validation_layer():
    folder = RIGS / "validation"
    need((folder / ".complete").exists(), "the validation layer 1.4.341")
    return {
        "VK_LAYER_PATH": str(folder / "share/vulkan/explicit_layer.d"),
        "LD_LIBRARY_PATH": str(folder / "lib"),
    }


def radv():
    old_mesa()  # the same package has it


def hiprtc():
    need((RIGS / "hip/lib/libhiprtc.so").exists(), "hipRTC")
    return {"ROCM_PATH": str(RIGS / "hip")}


def arm_compiler():
    program("qemu-aarch64")
    return program("aarch64-linux-gnu-gcc")


def ggml_for_arm():
    arm_compiler()
    need((RIGS / "arm/lib/libggml.so").exists(), "libggml for Arm")
    return RIGS / "arm"


def glslc():
    """The pinned shader compiler."""
    return need(shutil.which("glslc", path=RIGS / "shaderc/bin"), "glslc from shaderc 2026.3")


def with_glslc():
    return {"PATH": f"{Path(glslc()).parent}{os.pathsep}{os.environ['PATH']}"}


def llama_cpp():
    """The folder of conda-forge's llama.cpp."""
    need((RIGS / "llama/lib/libggml.so").exists(), "llama.cpp")
    return RIGS / "llama"


def github_schemas():
    need((RIGS / "github/samples.json").exists(), "GitHub's schemas from npm")
    return RIGS / "github"


def actionlint():
    """It checks the workflows' scripts too, with the shellcheck beside it."""
    return need(shutil.which("actionlint", path=RIGS / "actionlint/bin"), "actionlint")


def torch():
    need(all(map(importlib.util.find_spec, ["torch", "triton", "liger_kernel"])), "PyTorch, Triton and Liger")
    return importlib.import_module("torch")


def program(name):
    return need(shutil.which(name), name)


@contextmanager
def chromium():
    """Debian's Chromium, headless, as a Playwright browser. It can reach no host but 127.0.0.1."""
    from playwright.sync_api import sync_playwright

    path = program("chromium")
    options = [
        "--disable-gpu",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with sync_playwright() as driver, driver.chromium.launch(executable_path=path, args=options) as browser:
        yield browser


def cuda_gpu():
    """CI has no GPU, so this skips there too."""
    if not shutil.which("nvidia-smi"):
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def postgres_server():
    need(postgres.programs(), "PostgreSQL")
    # A socket's path must be short, and pytest's folders are closed to the server's user.
    with tempfile.TemporaryDirectory() as folder, postgres.server(Path(folder), "fsync=off") as url:
        yield url


@pytest.fixture(params=["sqlite", "postgresql"])
def db_url(request, tmp_path):
    """An empty database of each kind, as --db names it."""
    if request.param == "sqlite":
        return str(tmp_path / "gate.db")
    return new_database(request.getfixturevalue("postgres_server"))


def new_database(url):
    import psycopg

    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(url.format("postgres"), autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return url.format(name)
