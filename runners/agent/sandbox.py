"""Keeping a job away from the runner's files: with bubblewrap, or with a wrapper that changes the user."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import DEVNULL

import gate
from gate.engine.errors import InfrastructureError
from gate.runners.system import cache
from gate.runners.system.locks import make_folder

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
_INSTALLATION_PARTS = (
    *("bin", "sbin", "lib", "lib64", "libexec", "include", "share", "pyvenv.cfg"),
    *("nvvm", "targets"),  # CUDA's
    *("x86_64-conda-linux-gnu", "aarch64-conda-linux-gnu", "ssl/cacert.pem", "ssl/cert.pem"),  # conda's
    *("shims", "version", "versions", "plugins", "pyenv.d"),  # pyenv's
)
# Not /run, /var or /tmp, which hold the sockets of Docker, Slurm and the desktop.
SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/opt", "/sys", "/nix/store")
DRIVERS = ("/run/opengl-driver", "/run/nvidia/driver")
DEVICES = ("nvidia*", "dri", "kfd", "dxg", "accel")
CACHE_MOUNT = "/tmp/gate-cache"
APPARMOR_SWITCH = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
_PROBE = 'if test -r "$1" && test -s "$1"; then echo readable; else "$2" -Pc "$3" && printf hidden; fi'
_NO_NAMESPACE = re.compile(r"bwrap: .*(?:uid map|RTM_NEW|namespace)")
_APPARMOR_REMEDY = (
    "AppArmor keeps it from making user namespaces, as Ubuntu 24.04 does by default; as root, copy gate's "
    "examples/deployment/bwrap.apparmor to /etc/apparmor.d/bwrap and run `systemctl reload apparmor`, "
    "or lift the rule for all programs with `sysctl kernel.apparmor_restrict_unprivileged_userns=0`"
)


@dataclass(frozen=True, kw_only=True)
class Sandbox:
    """What a job may see. It is stored in launch.json."""

    token_file: str
    locks: str  # the one folder that it shares with the machine
    wrapper: list[str] = field(default_factory=list)
    network: bool = False
    own_toolchains: bool = False  # whether toolchains in the home folder are shown too
    read: list[str] = field(default_factory=list)
    hide: list[str] = field(default_factory=list)
    project_cache: str = ""  # the project's folder of kept builds and results
    writes_cache: bool = False  # never for a fork

    def prefix(self, scratch: Path, env: Mapping[str, str]) -> list[str]:
        """The words that go before a command. `scratch` is an empty folder for whatever it writes."""
        if self.wrapper:  # sudo and its like reset the environment
            per_user = re.compile(r"HOME|USER|LOGNAME|TMPDIR|DISPLAY|XDG_\w+|S?CCACHE_DIR")
            env = {
                **env,
                cache.CACHE_VARIABLE: "off",
                cache.PROJECT_VARIABLE: "off",
            }  # its user may be a fork's too
            return [*self.wrapper, "env", *(f"{k}={v}" for k, v in env.items() if not per_user.fullmatch(k))]
        if not (program := shutil.which("bwrap")):
            raise InfrastructureError("bubblewrap is not installed")
        network = ["--share-net"] if self.network else []
        devices = [str(path) for pattern in DEVICES for path in Path("/dev").glob(pattern)]
        return [
            *(program, "--unshare-all", *network, "--cap-drop", "ALL", "--new-session", "--die-with-parent"),
            *("--proc", "/proc", "--dev", "/dev"),
            *(word for device in devices for word in ("--dev-bind", device, device)),
            *self._mounts(scratch, env),
            *("--unsetenv", "CCACHE_DIR", "--unsetenv", "SCCACHE_DIR", *self._cache_mount()),
            *("--setenv", "TMPDIR", "/tmp", "--chdir", "/", "--"),
        ]

    def check(self, env: Mapping[str, str]) -> None:
        """Raise InfrastructureError unless a command in the sandbox can load gate, and not read the token."""
        probe = ["/bin/sh", "-c", _PROBE, "sh", self.token_file, sys.executable, "import gate.cli"]
        what = "the wrapper" if self.wrapper else "bubblewrap"
        # It gets a folder of its own, since older bubblewraps cannot make the same link twice.
        with tempfile.TemporaryDirectory(prefix="gate-check-", ignore_cleanup_errors=True) as scratch:
            command = [*self.prefix(Path(scratch), env), *probe]
            try:
                done = subprocess.run(
                    command, cwd="/", env=env, stdin=DEVNULL, capture_output=True, text=True, timeout=60
                )
            except (OSError, subprocess.TimeoutExpired) as error:
                cause = getattr(error, "strerror", "it hangs")
                raise InfrastructureError(f"{what} does not start: {cause}") from None
        if "readable" in done.stdout:
            raise InfrastructureError(f"{what} leaves the token file readable")
        if not done.stdout.endswith("hidden"):
            cause = " ".join(done.stderr.split())[-500:] or "it printed nothing"
            if _NO_NAMESPACE.search(cause) and _apparmor_restricts_namespaces():
                cause += f". {_APPARMOR_REMEDY}"
            raise InfrastructureError(f"{what} does not work: {cause}")

    def _cache_mount(self) -> list[str]:
        """A job that may write there also keeps the caches of its compilers and its driver."""
        with suppress(OSError):
            if self.project_cache:
                Path(self.project_cache).mkdir(mode=0o700, parents=True, exist_ok=True)
                words = ["--bind" if self.writes_cache else "--ro-bind", self.project_cache, CACHE_MOUNT]
                variables = {cache.PROJECT_VARIABLE: CACHE_MOUNT}
                if self.writes_cache:
                    variables |= dict.fromkeys(
                        ("XDG_CACHE_HOME", cache.CACHE_VARIABLE), f"{CACHE_MOUNT}/tools"
                    )
                return [*words, *(word for pair in variables.items() for word in ("--setenv", *pair))]
        return ["--setenv", cache.PROJECT_VARIABLE, "off"]

    def _mounts(self, scratch: Path, env: Mapping[str, str]) -> list[str]:
        token, home, locks = Path(self.token_file).resolve(), Path.home().resolve(), Path(self.locks)
        make_folder(locks)
        resolver = ["/etc/resolv.conf"] if self.network else []
        tools = _toolchains(env, token, own_branch=self.own_toolchains)
        wanted = [*SYSTEM, *DRIVERS, *resolver, *_python_paths(), *tools, *self.read]
        shown = [path for path in map(Path, wanted) if os.access(path, os.R_OK) and path.name]
        hidden = [Path(name).resolve() for name in (*self.hide, self.token_file) if os.access(name, os.F_OK)]
        mounts = {token.parent: ["--tmpfs"]}  # even a token that replaces this one stays hidden
        mounts |= {real: ["--ro-bind", str(real)] for real in map(Path.resolve, shown)}
        mounts |= {path: ["--tmpfs"] if path.is_dir() else ["--ro-bind", os.devnull] for path in hidden}
        writable = {"tmp": Path("/tmp"), "home": home}
        if self.own_toolchains and (cargo := Path(env.get("CARGO_HOME", ""))).is_absolute():
            writable["cargo"] = cargo.resolve()  # cargo downloads into it, and keeps logins there
        for name, path in writable.items():
            (scratch / name).mkdir(exist_ok=True)
            mounts[path] = ["--bind", str(scratch / name)]
        mounts[locks.resolve()] = ["--bind", str(locks)]
        # A mount inside another comes after it, so the most specific rule wins.
        ordered = [word for path in sorted(mounts) if path.name for word in (*mounts[path], str(path))]
        return [*ordered, *_links([*shown, Path.home(), locks], mounts)]


def _toolchains(env: Mapping[str, str], token: Path, *, own_branch: bool) -> Iterator[str]:
    """The compilers and libraries that the environment points to, such as a loaded module.

    The project's own branches also get those in the home folder, without their settings.
    """
    home = Path.home().resolve()
    for entry in _search_paths(env, own_branch=own_branch):
        stripped = Path(_BELOW_A_PREFIX.sub("", str(entry)) or "/")
        prefix = stripped if len(stripped.parts) > 2 else entry
        if prefix.resolve().is_relative_to(home):
            shown = _in_the_home(entry, prefix, home) if own_branch else []
        else:
            shown = [prefix]
        for path in shown:
            real = path.resolve()
            if not (real.is_relative_to("/run") or real in (home, *home.parents, *token.parents)):
                yield str(path)
    if own_branch:
        yield env.get("RUSTUP_HOME") or str(home / ".rustup")
        yield str(Path(env.get("CARGO_HOME") or home / ".cargo", "bin"))


def _search_paths(env: Mapping[str, str], *, own_branch: bool) -> list[Path]:
    names = (*_FOR_EVERY_JOB, *_FOR_OWN_BRANCHES) if own_branch else _FOR_EVERY_JOB
    listed = [Path(entry) for name in names for entry in env.get(name, "").split(os.pathsep)]
    if own_branch:
        listed += [Path(env.get(name, "")).parent for name in ("CC", "CXX")]
    entries = [entry for entry in listed if entry.is_absolute()]
    if own_branch:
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
    parts = [prefix / part for part in _INSTALLATION_PARTS if os.access(prefix / part, os.R_OK)]
    if entry == prefix and prefix / "bin" in parts:
        return parts
    return [entry, *parts]


def _links(names: Iterable[Path], mounts: Mapping[Path, list[str]]) -> Iterator[str]:
    """Recreate symbolic links. Only real paths are mounted, or an alias would show what is hidden."""
    visible = [path for path, how in mounts.items() if how[0] == "--ro-bind"]
    for name in sorted(names):
        if name != name.resolve() and not any(map(name.is_relative_to, visible)):
            visible.append(name)
            yield from ("--symlink", str(name.resolve()), str(name))


def _python_paths() -> list[str]:
    """Python, its packages and gate. An editable install keeps gate's packages side by side."""
    packages = [Path(file).parent for file in (gate.__file__, sys.executable)]
    if not (runners := Path(__file__).parent.parent).is_relative_to(packages[0]):
        packages += [runners.with_name(name) for name in ("db", "engine", "kernels", "reference", "runners")]
    installed = [entry for entry in sys.path if entry.endswith("-packages")]
    return [sys.prefix, sys.base_prefix, *installed, *_linked_packages(installed), *map(str, packages)]


def _linked_packages(installed: Iterable[str]) -> set[str]:
    """In a Spack view or a Nix environment, site-packages holds links into other site-packages."""
    links = (path for folder in installed for path in Path(folder).glob("*") if path.is_symlink())
    folders = {str(link.resolve().parent) for link in links}
    return {folder for folder in folders if folder.endswith("-packages")}


def _apparmor_restricts_namespaces() -> bool:
    with suppress(OSError):
        return APPARMOR_SWITCH.read_text().strip() == "1"
    return False
