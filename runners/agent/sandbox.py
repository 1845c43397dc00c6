"""Keeping a job from the runner's files: with bubblewrap, or with the owner's wrapper for a separate user."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import gate
from gate.engine.errors import Outage
from gate.runners.locks import make_folder

# Not /run, /var or /tmp, which hold the sockets of Docker, Slurm and the desktop.
SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/opt", "/sys", "/nix/store")
DRIVERS = ("/run/opengl-driver", "/run/nvidia/driver")
DEVICES = ("nvidia*", "dri", "kfd", "dxg", "accel")
_LOCATING = ("PATH", "LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH", "ROCM_PATH", "VULKAN_SDK")
_ICD_FILES = ("VK_ICD_FILENAMES", "VK_DRIVER_FILES", "VK_ADD_DRIVER_FILES")


@dataclass(frozen=True, kw_only=True)
class Confinement:
    token_file: str
    locks: str  # the one folder that it shares with the machine
    wrapper: list[str] = field(default_factory=list)
    network: bool = False
    read: list[str] = field(default_factory=list)
    hide: list[str] = field(default_factory=list)

    def prefix(self, scratch: Path, env: Mapping[str, str]) -> list[str]:
        """What goes before a command. `scratch` is an empty folder, for whatever the command writes."""
        if self.wrapper:  # sudo and its like reset the environment
            own = re.compile(r"HOME|USER|LOGNAME|TMPDIR|DISPLAY|XDG_\w+")
            return [*self.wrapper, "env", *(f"{k}={v}" for k, v in env.items() if not own.fullmatch(k))]
        if not (program := shutil.which("bwrap")):
            raise Outage("bubblewrap is not installed")
        apart = ["--unshare-all", *["--share-net"] * self.network, "--cap-drop", "ALL", "--new-session"]
        devices = [str(path) for pattern in DEVICES for path in Path("/dev").glob(pattern)]
        return [
            *(program, *apart, "--die-with-parent", "--proc", "/proc", "--dev", "/dev"),
            *(word for device in devices for word in ("--dev-bind", device, device)),
            *self._mounts(scratch, env),
            *("--setenv", "TMPDIR", "/tmp", "--chdir", "/", "--"),
        ]

    def _mounts(self, scratch: Path, env: Mapping[str, str]) -> list[str]:
        token, home, locks = Path(self.token_file).resolve(), Path.home().resolve(), Path(self.locks)
        make_folder(locks)
        resolver = ["/etc/resolv.conf"] * self.network
        wanted = [*SYSTEM, *DRIVERS, *resolver, *_python(), *_tools(env, home, token), *self.read]
        shown = [path for path in map(Path, wanted) if os.access(path, os.R_OK) and path.name]
        hidden = [Path(name).resolve() for name in (*self.hide, self.token_file) if os.access(name, os.F_OK)]
        mounts = {token.parent: ["--tmpfs"]}  # even a token that replaces this one stays hidden
        mounts |= {real: ["--ro-bind", str(real)] for real in map(Path.resolve, shown)}
        mounts |= {path: ["--tmpfs"] if path.is_dir() else ["--ro-bind", os.devnull] for path in hidden}
        for name, path in (("tmp", Path("/tmp")), ("home", home)):
            (scratch / name).mkdir(exist_ok=True)
            mounts[path] = ["--bind", str(scratch / name)]
        mounts[locks.resolve()] = ["--bind", str(locks)]
        # A mount inside another comes after it, so the most specific rule wins.
        ordered = [word for path in sorted(mounts) if path.name for word in (*mounts[path], str(path))]
        return [*ordered, *_links([*shown, Path.home(), locks], mounts)]


def _links(names: Iterable[Path], mounts: Mapping[Path, list[str]]) -> Iterator[str]:
    """Folders are mounted under their real names only, or a second name would show what the first hides."""
    there = [path for path, how in mounts.items() if how[0] == "--ro-bind"]
    for name in sorted(names):
        if name != name.resolve() and not any(map(name.is_relative_to, there)):
            there.append(name)
            yield from ("--symlink", str(name.resolve()), str(name))


def _python() -> list[str]:
    """An editable install of gate keeps its packages side by side."""
    packages = [Path(file).parent for file in (gate.__file__, sys.executable)]
    if not (runners := Path(__file__).parent.parent).is_relative_to(packages[0]):
        packages += [runners.with_name(name) for name in ("db", "engine", "kernels", "reference", "runners")]
    installed = [entry for entry in sys.path if entry.endswith("-packages")]
    return [sys.prefix, sys.base_prefix, *installed, *map(str, packages)]


def _tools(env: Mapping[str, str], home: Path, token: Path) -> Iterator[str]:
    """The installations that the environment leads to, such as a loaded module, unless they are private."""
    for name in (*_LOCATING, *_ICD_FILES):
        for entry in env.get(name, "").split(os.pathsep):
            whole = re.sub(r"/(?:s?bin|lib|lib64|(?:share|etc)/vulkan/.*)/?$", "", entry)
            path = Path(whole if len(Path(whole).parts) > 2 else entry)
            real = path.resolve()
            private = any(map(real.is_relative_to, (home, Path("/run")))) or real in (
                *home.parents,
                *token.parents,
            )
            if path.is_absolute() and not private:
                yield str(path)


def check(confinement: Confinement, prefix: list[str], env: Mapping[str, str]) -> None:
    """Raises Outage unless a command behind this prefix can run gate's Python, and cannot read the token."""
    script = 'if test -r "$1" && test -s "$1"; then echo readable; else "$2" -SPc "print(end=\'hidden\')"; fi'
    command = [*prefix, "/bin/sh", "-c", script, "sh", confinement.token_file, sys.executable]
    what = "the wrapper" if confinement.wrapper else "bubblewrap"
    try:
        done = subprocess.run(
            command, cwd="/", env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Outage(f"{what} does not start: {getattr(error, 'strerror', 'it hangs')}") from None
    if "readable" in done.stdout:
        raise Outage(f"{what} leaves the token file readable")
    if done.stdout != "hidden":
        raise Outage(f"{what} does not work: {' '.join(done.stderr.split())[-500:] or 'it printed nothing'}")
