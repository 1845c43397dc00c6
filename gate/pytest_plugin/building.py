"""Running a project's build steps once in a pytest session, however many xdist workers collect."""

import fcntl
import json

import pytest

from gate.engine.errors import InfrastructureError
from gate.runners.commands import running as commands
from gate.runners.jobs import Job, Observer
from gate.runners.process import WorkerContext

_PROBLEMS = pytest.StashKey[dict[str, str]]()  # by project root; empty after a good build


def build_once(config: pytest.Config, job: Job, context: WorkerContext, observer: Observer) -> None:
    """Raises Outage unless the build succeeded: what an earlier build left must never be judged."""
    if not (job.build and job.project.config.build):
        return
    problems, root = config.stash.setdefault(_PROBLEMS, {}), str(job.project.root)
    if root not in problems:
        session = getattr(config, "workerinput", {}).get("testrunuid")
        problems[root] = (
            _build_or_wait(session, job, context, observer) if session else _build(job, context, observer)
        )
    if problems[root]:
        raise InfrastructureError(problems[root])


def _build_or_wait(session: str, job: Job, context: WorkerContext, observer: Observer) -> str:
    """The first worker to take the lock builds, and leaves word for the others."""
    with (job.project.make_state_folder() / "pytest-build").open("a+", encoding="utf-8") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        if file.readline() == f"{session}\n":
            return str(json.load(file))
        problem = _build(job, context, observer)
        file.truncate(0)
        file.write(f"{session}\n{json.dumps(problem)}")
        return problem


def _build(job: Job, context: WorkerContext, observer: Observer) -> str:
    with job.project.noting_products():
        part = commands.build(job, context, observer)
    if part.results:
        return "\n".join(f"{result.test}: {result.reason}" for result in part.results)
    return "" if part.complete else "the build was interrupted"
