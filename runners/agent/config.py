"""A runner's config file."""

import ipaddress
import os
import re
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, TypeAdapter, ValidationError, ValidationInfo, model_validator

from gate.engine.errors import UsageError
from gate.engine.gating import jobs
from gate.runners.config.load import read_toml
from gate.runners.config.types import (
    AnyCase,
    BackendName,
    ConfigTable,
    InsideProject,
    OneOrMore,
    Seconds,
    Text,
    not_secret,
    repeated_name,
)
from gate.runners.system.environment import looks_secret

MAX_TOKEN_BYTES = 4096


def _path(name: str, info: ValidationInfo) -> str:
    """Resolve a path against the config file's folder."""
    folder = info.context["folder"] if info.context else Path()
    try:
        return os.path.normpath(folder / Path(name).expanduser())
    except RuntimeError:
        raise ValueError(f"{name} is in the home of a user who does not exist") from None


def _existing(name: str) -> str:
    if not os.access(name, os.R_OK):
        raise ValueError(f"{name} does not exist, or cannot be read")
    return name


def _source(url: str, info: ValidationInfo) -> str:
    return url if re.match(r"[^/]+:", url) else _path(url, info)


def _name_like(kind: Any, example: str) -> AfterValidator:
    def check(name: str) -> str:
        try:
            return TypeAdapter[str](kind).validate_python(name)
        except ValidationError:
            raise ValueError(f"{name!r} is not a name such as {example}") from None

    return AfterValidator(check)


def _variable(entry: str) -> str:
    name, assigns, _ = entry.partition("=")
    if not re.fullmatch(r"[A-Za-z_]\w*" if assigns else r"[\w*?]+", name, re.A):
        raise ValueError(f"{name!r} is not a variable's name; write NAME or NAME=value")
    not_secret(name)
    return entry


def _command(text: str) -> str:
    if name := next(filter(looks_secret, re.findall(r"(\w+)=", text)), None):
        raise ValueError(f"{name} looks like a secret, and set-up commands go into the run file")
    return text


def _quoted(options: str) -> str:
    shlex.split(options)
    return options


def _server(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("it must be an address such as https://gate.example.org")
    if parts.username or parts.query or parts.fragment:
        raise ValueError("it takes no login or query; the token goes into token_file")
    return url.rstrip("/")


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


File = Annotated[Text, AfterValidator(_path)]
Existing = Annotated[File, AfterValidator(_existing)]
GitSource = Annotated[Text, AfterValidator(_source)]
RepositoryName = Annotated[str, _name_like(jobs.RepositoryName, "owner/project")]
Options = Annotated[list[Annotated[Text, AfterValidator(_quoted)]], OneOrMore]
Variables = Annotated[list[Annotated[Text, AfterValidator(_variable)]], OneOrMore]
SetupCommands = Annotated[list[Annotated[Text, AfterValidator(_command)]], OneOrMore]


class RepositorySettings(ConfigTable):
    name: RepositoryName
    url: GitSource | None = None
    submodules: Annotated[list[GitSource], OneOrMore] = []

    @property
    def source(self) -> str:
        return self.url or f"https://github.com/{self.name}.git"


class Asset(ConfigTable):
    path: InsideProject
    file: Existing
    repositories: Annotated[list[RepositoryName], OneOrMore] = []  # all, if empty


class SlotSettings(ConfigTable):
    name: Annotated[str, _name_like(jobs.SlotName, "v100-a")]
    card: Text | None = None
    driver: str = ""
    env: Variables = []
    setup: SetupCommands = []
    sbatch: Options = []
    backends: Annotated[list[BackendName], OneOrMore] = []


class SandboxSettings(ConfigTable):
    wrapper: list[Text] = []  # runs a command as a separate user, in place of bubblewrap
    always: bool = False  # every job is sandboxed like a fork's
    network: bool = False  # for forks too
    read: Annotated[list[Existing], OneOrMore] = []
    hide: Annotated[list[File], OneOrMore] = []


class SlurmSettings(ConfigTable):
    sbatch: Options = []
    queue_timeout_s: Seconds = 6 * 3600.0
    poll_s: Seconds = 20.0


class RunnerConfig(ConfigTable):
    server: Annotated[Text, AfterValidator(_server)]
    allow_http: bool = False
    token_file: File = ""  # read_runner_config fills in these two
    state: File = ""
    forks: Annotated[Literal["sandboxed", "never", "unsandboxed"], AnyCase] = "sandboxed"
    branches: Annotated[Literal["sandboxed", "unsandboxed"], AnyCase] = "sandboxed"  # the project's own
    setup: SetupCommands = []
    env: Variables = []
    poll_s: Seconds = 10.0
    probe_s: Seconds = 600.0
    job_timeout_s: Seconds = 6 * 3600.0
    repository: Annotated[list[RepositorySettings], Field(min_length=1, max_length=1000)]
    asset: list[Asset] = []
    slot: Annotated[list[SlotSettings], Field(max_length=256)] = []
    sandbox: SandboxSettings = SandboxSettings()
    slurm: SlurmSettings | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if urlsplit(self.server).scheme == "http" and not (self.allow_http or is_loopback(self.server)):
            raise ValueError("plain HTTP would expose the token; use https://, or set allow_http = true")
        for what, tables in (("repositories", self.repository), ("slots", self.slot)):
            if repeated := repeated_name(table.name for table in tables):
                raise ValueError(f"two {what} are named {repeated!r}")
        if not self.slurm and any(slot.sbatch or slot.backends or slot.driver for slot in self.slot):
            raise ValueError("a [[slot]] takes sbatch, backends and driver only if there is a [slurm] table")
        if self.slurm and not (self.slot and all(slot.card for slot in self.slot)):
            raise ValueError("a login node has no cards to probe, so [slurm] needs [[slot]]s with a card")
        if self.slurm and any(selects_cards(entry) for slot in self.slot for entry in self.env + slot.env):
            raise ValueError("Slurm selects each job's card, so env may not hold *_VISIBLE_DEVICES")
        return self

    def sandboxes(self, *, fork: bool) -> bool:
        return self.sandbox.always or (self.forks if fork else self.branches) != "unsandboxed"

    def allowed(self, repository: str) -> RepositorySettings | None:
        return next((table for table in self.repository if table.name.lower() == repository.lower()), None)

    def assets_of(self, repository: str) -> dict[str, str]:
        return {
            asset.path: asset.file
            for asset in self.asset
            if not asset.repositories or repository.lower() in map(str.lower, asset.repositories)
        }


def selects_cards(variable: str) -> bool:
    """Whether the variable is one by which Slurm selects a job's cards."""
    return re.match(r"(CUDA|ROCR|HIP)_VISIBLE_DEVICES\b", variable) is not None


def default_path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "gate/runner.toml"


def read_runner_config(path: Path) -> RunnerConfig:
    if not os.path.lexists(path):
        raise UsageError(f"{path} does not exist; `gate runner --init` writes one")
    path = path.absolute()
    config = read_toml(path, RunnerConfig, context={"folder": path.parent})
    states = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    defaults = {"token_file": path.with_suffix(".token"), "state": states / "gate" / path.stem}
    filled = {key: getattr(config, key) or str(default) for key, default in defaults.items()}
    hidden = [*config.sandbox.hide, str(path), filled["state"]]  # a repository's URL may hold a password
    return config.model_copy(update={**filled, "sandbox": config.sandbox.model_copy(update={"hide": hidden})})


def read_token(path: Path) -> str:
    try:
        is_small = path.stat().st_size <= MAX_TOKEN_BYTES
        token = path.read_text("utf-8-sig", "replace").strip() if is_small else ""
    except OSError as error:
        raise UsageError(f"cannot read the runner's token from {path}: {error.strerror}") from None
    if not re.fullmatch(r"[!-~]+", token):
        raise UsageError(
            f"{path} must hold the runner's token, and nothing else; "
            "the server's admin makes one with `gate token create`"
        )
    return token
