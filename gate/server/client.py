"""What a maintainer asks of the server, and what comes back. `gate remote` needs no web framework for it.

The maintainer's end of the admin API.
"""

import time
from typing import TypeVar

import requests
from pydantic import TypeAdapter, ValidationError

from gate.checks.commands import BisectCommand, PullNumber
from gate.engine.bisect.records import CommitBisection
from gate.engine.errors import InfrastructureError, UsageError
from gate.engine.records import ExitCode, Record
from gate.runners.agent.client import carrying
from gate.runners.agent.config import is_loopback

MAX_PAUSE_S = 10.0
PATIENCE_S = 600.0  # for a server that is away while we wait
AdminReply = TypeVar("AdminReply")


class Rerun(Record):
    pr: PullNumber | None = None  # else main
    card: str = ""  # else all


class JobStatus(Record):
    number: int
    card: str
    state: str
    exit_code: ExitCode | None = None  # once it is over
    summary: str = ""
    url: str = ""
    bisection: CommitBisection | None = None


class AdminClient:
    def __init__(self, server: str, token: str) -> None:
        if not (server.startswith("https://") or is_loopback(server)):
            raise UsageError(f"{server} would carry the token unencrypted; use https")
        self._server, self._token = server, token

    def rerun(self, repository: str, asked: Rerun) -> list[JobStatus]:
        return self._call(list[JobStatus], f"repositories/{repository}/reruns", asked)

    def bisect(self, repository: str, asked: BisectCommand) -> JobStatus:
        return self._call(JobStatus, f"repositories/{repository}/bisections", asked)

    def job(self, number: int) -> JobStatus:
        return self._call(JobStatus, f"jobs/{number}")

    def finished(self, job: JobStatus) -> JobStatus:
        pause_s, heard_s = 0.1, time.monotonic()
        while job.exit_code is None:
            time.sleep(pause_s := min(1.5 * pause_s, MAX_PAUSE_S))
            try:
                job, heard_s = self.job(job.number), time.monotonic()
            except InfrastructureError as error:
                if time.monotonic() > heard_s + PATIENCE_S:
                    raise InfrastructureError(
                        f"{error}; `gate remote wait {job.number}` goes on waiting"
                    ) from None
        return job

    def _call(self, kind: type[AdminReply], path: str, body: Record | None = None) -> AdminReply:
        method, json = ("POST", body.model_dump(mode="json")) if body else ("GET", None)
        options = carrying(self._token, self._server)
        try:
            reply = requests.request(method, f"{self._server}/api/{path}", json=json, timeout=120, **options)
            if reply.status_code >= 400:
                raise (InfrastructureError if reply.status_code >= 500 else UsageError)(
                    str(reply.json()["detail"])
                )
            return TypeAdapter(kind).validate_json(reply.content)
        except (requests.JSONDecodeError, ValidationError, KeyError, TypeError):
            raise InfrastructureError(f"the reply from {self._server} is not a gate server's") from None
        except requests.RequestException as error:
            raise InfrastructureError(f"{self._server} cannot be reached ({type(error).__name__})") from None
