"""The client of the admin API, with its requests and replies. `gate remote` uses it without FastAPI."""

import time
from typing import TypeVar

import requests
from pydantic import TypeAdapter, ValidationError

from gate.checks.commands import BisectCommand, PullNumber
from gate.engine.bisect.records import CommitBisection
from gate.engine.errors import InfrastructureError, UsageError
from gate.engine.records import ExitCode, Record
from gate.runners.agent.client import auth_options
from gate.runners.agent.config import is_loopback

MAX_PAUSE_S = 10.0
MAX_UNREACHABLE_S = 600.0  # how long the server may be down while we wait for a job
AdminReply = TypeVar("AdminReply")


class Rerun(Record):
    pr: PullNumber | None = None  # None means main
    card: str = ""  # empty means all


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

    def rerun(self, repository: str, request: Rerun) -> list[JobStatus]:
        return self._call(list[JobStatus], f"repositories/{repository}/reruns", request)

    def bisect(self, repository: str, request: BisectCommand) -> JobStatus:
        return self._call(JobStatus, f"repositories/{repository}/bisections", request)

    def job(self, number: int) -> JobStatus:
        return self._call(JobStatus, f"jobs/{number}")

    def wait_for(self, job: JobStatus) -> JobStatus:
        pause_s, heard_s = 0.1, time.monotonic()
        while job.exit_code is None:
            time.sleep(pause_s := min(1.5 * pause_s, MAX_PAUSE_S))
            try:
                job, heard_s = self.job(job.number), time.monotonic()
            except InfrastructureError as error:
                if time.monotonic() > heard_s + MAX_UNREACHABLE_S:
                    advice = f"to keep waiting, run `gate remote wait {job.number}`"
                    raise InfrastructureError(f"{error}; {advice}") from None
        return job

    def _call(self, kind: type[AdminReply], path: str, body: Record | None = None) -> AdminReply:
        method, json = ("POST", body.model_dump(mode="json")) if body else ("GET", None)
        options = auth_options(self._token, self._server)
        try:
            reply = requests.request(method, f"{self._server}/api/{path}", json=json, timeout=120, **options)
            if reply.status_code >= 400:
                error_type = InfrastructureError if reply.status_code >= 500 else UsageError
                raise error_type(str(reply.json()["detail"]))
            return TypeAdapter(kind).validate_json(reply.content)
        except (requests.JSONDecodeError, ValidationError, KeyError, TypeError):
            raise InfrastructureError(f"{self._server} does not reply like a gate server") from None
        except requests.RequestException as error:
            raise InfrastructureError(f"{self._server} cannot be reached ({type(error).__name__})") from None
