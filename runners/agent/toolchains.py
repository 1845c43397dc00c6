"""The compilers and libraries that a job's environment leads to, for the sandbox to show."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

_FOR_EVERY_JOB = (
    *("PATH", "LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH", "ROCM_PATH", "VULKAN_SDK"),
    *("VK_ICD_FILENAMES", "VK_DRIVER_FILES", "VK_ADD_DRIVER_FILES"),
)
_FOR_OWN_BRANCHES = (
    *("CPATH", "LIBRARY_PATH", "PKG_CONFIG_PATH", "CMAKE_PREFIX_PATH", "HIP_PATH", "LD_PRELOAD"),
    *("PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX", "VK_LAYER_PATH", "SSL_CERT_FILE", "SSL_CERT_DIR"),
)
_BELOW_A_PREFIX = re.compile(r"/(?:s?bin|shims|lib|lib64|(?:share|etc)/vulkan/.*)/?$")
# The parts of an installation that hold programs. Its top level and its etc/ may hold logins.
_PARTS = (
    *("bin", "sbin", "lib", "lib64", "libexec", "include", "share", "pyvenv.cfg"),
    *("nvvm", "targets"),  # CUDA's
    *("x86_64-conda-linux-gnu", "aarch64-conda-linux-gnu", "ssl/cacert.pem", "ssl/cert.pem"),  # conda's
    *("shims", "version", "versions", "plugins", "pyenv.d"),  # pyenv's
)


def installations(env: Mapping[str, str], token: Path, *, own: bool) -> Iterator[str]:
    """Such as a loaded module. With `own`, also the toolchains in the home folder, without their settings."""
    home = Path.home().resolve()
    for entry in _entries(env, own=own):
        whole = Path(_BELOW_A_PREFIX.sub("", str(entry)) or "/")
        prefix = whole if len(whole.parts) > 2 else entry
        if prefix.resolve().is_relative_to(home):
            shown = _in_the_home(entry, prefix, home) if own else []
        else:
            shown = [prefix]
        for path in shown:
            real = path.resolve()
            if not (real.is_relative_to("/run") or real in (home, *home.parents, *token.parents)):
                yield str(path)
    if own:
        yield env.get("RUSTUP_HOME") or str(home / ".rustup")
        yield str(Path(env.get("CARGO_HOME") or home / ".cargo", "bin"))


def _entries(env: Mapping[str, str], *, own: bool) -> list[Path]:
    names = (*_FOR_EVERY_JOB, *_FOR_OWN_BRANCHES) if own else _FOR_EVERY_JOB
    listed = [Path(entry) for name in names for entry in env.get(name, "").split(os.pathsep)]
    if own:
        listed += [Path(env.get(name, "")).parent for name in ("CC", "CXX")]
    entries = [entry for entry in listed if entry.is_absolute()]
    if own:
        entries += [folder for entry in entries for folder in _linked_from(entry)]
    return list(dict.fromkeys(entries))


def _linked_from(folder: Path) -> set[Path]:
    """pipx, uv and Spack fill a bin/ with links to programs in other installations."""
    if folder.name == "bin" and not folder.resolve().is_relative_to("/usr"):
        with suppress(OSError, RuntimeError):
            targets = {link.resolve().parent for link in folder.iterdir() if link.is_symlink()}
            return {target for target in targets if target.name == "bin"}
    return set()


def _in_the_home(entry: Path, prefix: Path, home: Path) -> list[Path]:
    if prefix.resolve() in (home, home / ".local"):  # all sorts of programs keep their data in these
        return [entry, prefix / "lib", prefix / "include"] if entry != prefix else []
    parts = [prefix / part for part in _PARTS if os.access(prefix / part, os.R_OK)]
    if entry == prefix and prefix / "bin" in parts:
        return parts
    return [entry, *parts]
