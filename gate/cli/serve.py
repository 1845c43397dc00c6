"""`gate serve`."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gate.cli import common
from gate.engine.errors import UsageError, unknown

if TYPE_CHECKING:
    from sqlalchemy import URL


def _option(name: str, metavar: str, help: str, envvar: str = "", **more: Any) -> Any:
    """An option that can also come from the environment, as in a systemd unit."""
    variable = envvar or "GATE_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", metavar=metavar, help=help, envvar=variable, **more)


def serve(
    host: Annotated[str, _option("host", "H", "Where to listen. Beyond loopback, add TLS.")] = "127.0.0.1",
    port: Annotated[int, _option("port", "P", "Port to listen on; 0 picks one.", min=0, max=65535)] = 8000,
    repository: Annotated[
        list[str] | None,
        _option("repository", "OWNER/NAME", "A repository to serve. Repeatable.", envvar="GATE_REPOSITORIES"),
    ] = None,
    project: Annotated[
        list[str] | None,
        _option("project", "OWNER/NAME=FOLDER", "The subfolder with a repository's gate.toml. Repeatable."),
    ] = None,
    db: common.DatabaseOption = None,
    public_url: Annotated[str, _option("public-url", "URL", "This server's URL, for links on GitHub.")] = "",
    github_url: Annotated[
        str, _option("github-url", "URL", "GitHub's API, if not github.com's.", envvar="GITHUB_API_URL")
    ] = "",
    profile: Annotated[str, _option("profile", "smoke|full", "How much each job tests.")] = "smoke",
    poll: Annotated[float, _option("poll", "SECONDS", "How often to poll each repository.")] = 60,
    lease: Annotated[float, _option("lease", "SECONDS", "How long a runner may stay silent.")] = 120,
    queue_timeout: Annotated[float, _option("queue-timeout", "SECONDS", "How long a job may wait.")] = 86400,
    job_timeout: Annotated[float, _option("job-timeout", "SECONDS", "Time limit of one attempt.")] = 21600,
    attempts: Annotated[int, _option("attempts", "N", "Attempts allowed for each job.", min=1, max=100)] = 3,
    write_gap: Annotated[
        float, _option("write-gap", "SECONDS", "Pause between two writes to GitHub.", min=0, max=60)
    ] = 1,
) -> None:
    """Run the server. It tests pull requests on runners' cards, and posts the verdicts to GitHub."""
    try:
        from gate.server import app
    except ModuleNotFoundError as error:
        if error.name not in ("anyio", "fastapi", "prometheus_client", "starlette", "uvicorn"):
            raise
        install = 'pip install "gpu-kernel-gate[server]"'
        raise UsageError(f"gate serve needs {error.name}; install the extra, as in {install}") from None
    from gate.db.connection import Database
    from gate.github import models, transport
    from gate.github.client import GitHub
    from gate.server.context import ServerSettings, Service

    if profile.lower() not in ("smoke", "full"):
        raise UsageError(unknown("profile", profile, ("smoke", "full")))
    settings = ServerSettings(
        repositories=repository_names(repository),
        folders=_folders(project or [], repository_names(repository)),
        public_url=public_url and web_address("--public-url", public_url),
        webhook_secret=os.environ.get("GATE_WEBHOOK_SECRET", "").strip(),
        profile="full" if profile.lower() == "full" else "smoke",
        poll_s=_seconds("--poll", poll),
        lease_s=_seconds("--lease", lease),
        queue_s=_seconds("--queue-timeout", queue_timeout),
        job_s=_seconds("--job-timeout", job_timeout),
        attempts=attempts,
        write_gap_s=write_gap,
    )
    if not (credentials := transport.from_environment(os.environ)) and settings.repositories:
        raise UsageError(
            "serving a repository needs a GitHub credential: set GATE_GITHUB_APP_ID and GATE_GITHUB_APP_KEY, "
            "or GATE_GITHUB_TOKEN"
        )
    github = GitHub(credentials, api_url=github_url or models.API_URL) if credentials else None
    with app.listening(host, port) as listener:
        location = server_database(db, create=True)
        app.serve(Service.open(settings, Database(location, pooled=True), github), listener)


def server_database(given: str | None, *, create: bool) -> "URL":
    from gate.runners.system.git import top_level

    return common.database_location(given, top_level(Path.cwd()) or Path.cwd(), create=create)


def repository_names(given: list[str] | None) -> tuple[str, ...]:
    """Read --repository. Each value may be a list with commas, and a name may be a GitHub URL."""
    parts = (part for listed in given or () for part in listed.replace(",", " ").split())
    names = [re.sub(r"^https?://[^/]+/|(\.git)?/?$", "", part) for part in parts]
    if wrong := [name for name in names if not re.fullmatch(r"\w[\w.-]{0,99}/[\w.-]{1,100}", name, re.ASCII)]:
        raise UsageError(f"{wrong[0]!r} is not a repository's name; write it as owner/name")
    return tuple(dict.fromkeys(names))


def _folders(given: list[str], served: tuple[str, ...]) -> dict[str, str]:
    from gate.engine.gating.jobs import FOLDER

    folders = {}
    for entry in given:
        name, equals, folder = entry.partition("=")
        folder = folder.removeprefix("./").rstrip("/")
        if not (equals and re.fullmatch(FOLDER, folder)):
            raise UsageError(f"--project is {entry!r}; write it as owner/name=folder")
        if name.lower() not in map(str.lower, served):
            raise UsageError(f"--project names an {unknown('repository', name, served)}")
        folders[name.lower()] = folder
    return folders


def web_address(option: str, url: str) -> str:
    if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./~%-]*)?", url := url.strip()):
        raise UsageError(f"{option} is {url!r}; it must look like https://gate.example.org")
    return url.rstrip("/")


def _seconds(option: str, value: float) -> float:
    if not 0 < value <= 365 * 86400:
        raise UsageError(f"{option} is {value:g}; it must be a positive number of seconds, within a year")
    return value
