"""`gate token`, which works on the server's database, and `gate remote`, which talks to the server."""

import os
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gate.cli import common
from gate.cli.serve import repository_names, server_database, web_address
from gate.engine.errors import InfrastructureError, UsageError, unknown
from gate.engine.files import write_whole

if TYPE_CHECKING:
    from gate.db.connection import Database
    from gate.server.client import AdminClient, JobStatus

tokens = typer.Typer(
    help="Create, list and revoke a server's tokens.", no_args_is_help=True, rich_markup_mode=None
)
remote = typer.Typer(
    help="Queue jobs on a server's cards. Needs an admin token in GATE_TOKEN.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

NameArgument = Annotated[str, typer.Argument(metavar="NAME", help="Its holder, such as a runner's machine.")]
ServerOption = Annotated[str, typer.Option(metavar="URL", envvar="GATE_SERVER", help="The server's address.")]
RepositoryOption = Annotated[
    str | None, typer.Option(metavar="OWNER/NAME", help="Default: this clone's origin.")
]
PullOption = Annotated[int | None, typer.Option("--pr", metavar="N", min=1, help="A pull request's number.")]
RemoteCardOption = Annotated[
    str, typer.Option(metavar="NAME", help='Such as "V100", or "V100 with 580" to choose a driver.')
]
JsonOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Write a bisection's JSON here.")]
WaitFlag = Annotated[bool, typer.Option(help="Wait for the answer.")]


@tokens.command()
def create(
    name: NameArgument,
    role: Annotated[str, typer.Option(metavar="runner|reader|admin", help="What it may do.")] = "runner",
    repository: Annotated[
        list[str] | None, typer.Option(metavar="OWNER/NAME", help="Limit it to this repository. Repeatable.")
    ] = None,
    db: common.DatabaseOption = None,
) -> None:
    """Print a new token. Only its hash is stored, so it is shown only once."""
    from gate.db.server import runners

    if not (known_role := next((choice for choice in runners.ROLES if choice == role.lower()), None)):
        raise UsageError(unknown("role", role, runners.ROLES))
    if not re.fullmatch(r"\w[\w.@+-]{0,63}", name):
        raise UsageError(f"{name!r} cannot name a token; use up to 64 letters, digits, dots and dashes")
    repositories = repository_names(repository)
    with _database(db, create=True).writing() as connection:
        secret = runners.create_token(connection, name, known_role, repositories)
        url = connection.engine.url
    # In another folder than the server's, the default is another database.
    where = url.database if url.get_backend_name() == "sqlite" else url.set(query={})
    typer.echo(f"This token is shown once, and works on the server whose database is {where}", err=True)
    print(secret)


@tokens.command("list")
def list_(db: common.DatabaseOption = None) -> None:
    """Show every token's name, role and repositories."""
    from gate.db.server import runners
    from gate.reports import document

    with _database(db).reading() as connection:
        known = runners.all_tokens(connection)
    rows = [
        [row.name, row.role, ", ".join(row.repositories) or "all", _day(row.created_s), _day(row.revoked_s)]
        for row in known
    ]
    table = document.Table("", ["Name", "Role", "Repositories", "Created", "Revoked"], rows)
    document.show([document.Section("Tokens", tables=[table])], "table")


@tokens.command()
def revoke(name: NameArgument, db: common.DatabaseOption = None) -> None:
    """Revoke a token at once. Its runner's jobs return to the queue when their leases expire."""
    from gate.db.server import runners

    with _database(db).writing() as connection:
        runners.revoke_token(connection, name)
    print(f"Revoked {name}.")


def _database(given: str | None, *, create: bool = False) -> "Database":
    from gate.db.connection import Database, is_absent

    location = server_database(given, create=create)
    if is_absent(location) and not create:
        raise UsageError(f"there is no database at {location.database}; name the server's with --db")
    return Database(location)


def _day(time_s: float | None) -> str:
    return "" if time_s is None else f"{datetime.fromtimestamp(time_s, UTC):%Y-%m-%d}"


@remote.command()
def rerun(
    server: ServerOption,
    repository: RepositoryOption = None,
    pr: PullOption = None,
    card: RemoteCardOption = "",
    wait: WaitFlag = True,
) -> None:
    """Test a pull request again, on one card or on all. Without --pr, test the main branch."""
    from gate.server.client import Rerun

    client = _client(server)
    _follow(client, client.rerun(_repository(repository), Rerun(pr=pr, card=card)), wait=wait)


@remote.command()
def bisect(
    server: ServerOption,
    good: Annotated[
        str, typer.Option(metavar="REV", help="A good commit on GitHub. Default: the merge base of --pr.")
    ] = "",
    bad: Annotated[str, typer.Option(metavar="REV", help="A bad commit. Default: the head of --pr.")] = "",
    card: RemoteCardOption = "",
    selection: common.SelectionOption = "",
    repository: RepositoryOption = None,
    pr: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            help="Post the answer to this pull request. It also gives the defaults for --good and --bad.",
        ),
    ] = None,
    json: JsonOption = None,
    wait: WaitFlag = True,
) -> None:
    """Find the commit behind a failure or a regression, on a card that a runner offers."""
    from gate.checks.commands import bisection_of

    common.check_writable(json)
    client, command = _client(server), bisection_of(good=good, bad=bad, card=card, selection=selection)
    queued = client.bisect(_repository(repository), command.model_copy(update={"pr": pr}))
    _follow(client, [queued], wait=wait, json=json)


@remote.command("wait")
def wait_(
    number: Annotated[int, typer.Argument(metavar="JOB", min=1)],
    server: ServerOption,
    json: JsonOption = None,
) -> None:
    """Wait for a job, and show what it found."""
    common.check_writable(json)
    client = _client(server)
    _follow(client, [client.job(number)], wait=True, json=json)


def _client(server: str) -> "AdminClient":
    from gate.server.client import AdminClient

    token = os.environ.get("GATE_TOKEN", "").strip()
    if not (token and token.isascii() and token.isprintable()):
        raise UsageError("set GATE_TOKEN to a token from `gate token create NAME --role admin`")
    return AdminClient(web_address("--server", server), token)


def _repository(given: str | None) -> str:
    from gate.runners.system.git import repository_name

    name = given or repository_name(Path.cwd())
    if not given and "/" not in name:
        raise UsageError("this folder is not a clone of a GitHub repository; name one with --repository")
    return repository_names([name])[0]


def _follow(client: "AdminClient", jobs: list["JobStatus"], *, wait: bool, json: Path | None = None) -> None:
    from gate.engine.records import ExitCode

    for job in jobs:
        typer.echo(f"Job {job.number} on {job.card}: {job.state}", err=True)
    codes = {_show(client.wait_for(job), json) for job in jobs if wait}
    raise typer.Exit(ExitCode.FAILED if ExitCode.FAILED in codes else max(codes, default=0))


def _show(job: "JobStatus", json: Path | None) -> int:
    from gate.reports import document
    from gate.reports.bisect import commits_document

    if job.bisection:
        document.show(commits_document(job.bisection), "table")
    else:
        document.show_text(document.one_line(f"Job {job.number} on {job.card}: {job.summary} {job.url}"))
    try:
        if json and job.bisection:
            write_whole(json, job.bisection.model_dump_json(indent=1) + "\n")
    except OSError as error:
        raise InfrastructureError(f"cannot write {json}: {error.strerror}") from None
    return job.exit_code or 0
