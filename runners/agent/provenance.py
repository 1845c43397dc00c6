"""What a runner adds to a job's answer, and what it keeps out of it."""

import hashlib
import re
import socket
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from pydantic import ValidationError

from gate.engine.errors import InfrastructureError
from gate.engine.leases import MAX_RESULT_BYTES, JobResult
from gate.runners import environment
from gate.runners.agent.spool import SpooledJob

MAX_ERROR_CHARS = 4000


def anonymous(text: str) -> str:
    """Without this machine's name and folders, or a compute node's name as Slurm prints it."""
    host = re.escape(socket.gethostname().partition(".")[0])
    text = re.sub(rf"(?<![\w-]){host}(?:\.[\w-]+)*(?![\w-])", "HOST", text, flags=re.I)
    text = re.sub(r"(?<=JOB )(\d+ ON )\S+|(slurmstepd-)[\w.-]+", r"\1\2HOST", text)
    text = re.sub(rf"{re.escape(str(Path.home()))}(?![\w/-])", "~", text) if Path.home().name else text
    return environment.scrub(environment.without_folders(text), Path("/"))


def failure(cause: object) -> JobResult:
    return JobResult(error=anonymous(str(cause)).strip()[:MAX_ERROR_CHARS])


def asset_hashes(assets: Mapping[str, str | Path]) -> dict[str, str]:
    return {path: _hash_of(Path(file)) for path, file in assets.items()}


def _hash_of(path: Path) -> str:
    if not path.is_dir():
        stat = path.stat()
        return _file_hash(path, stat.st_size, stat.st_ctime_ns)
    files = sorted(file for file in path.rglob("*") if file.is_file())
    listing = "".join(f"{_hash_of(file)}  {file.relative_to(path)}\n" for file in files)
    return hashlib.sha256(listing.encode(errors="replace")).hexdigest()


@lru_cache(maxsize=100_000)
def _file_hash(path: Path, *version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def answer_of(held: SpooledJob) -> JobResult:
    """The job's output. Raises Outage if it is no answer to the order."""
    if held.output.stat().st_size > MAX_RESULT_BYTES:
        raise InfrastructureError(f"the job's result is larger than {MAX_RESULT_BYTES >> 20} MiB")
    try:
        result = JobResult.model_validate_json(held.output.read_bytes())
    except ValidationError as error:
        raise InfrastructureError(f"the job's result cannot be read: {error.errors()[0]['msg']}") from None
    if not (run := result.run):
        return result if result.bisection else failure(result.error or "the job's result is empty")
    if run.commit != held.lease.order.head:
        raise InfrastructureError("the job's result is not for the commit that was ordered")
    return result


def with_supplies(result: JobResult, supplied: Mapping[str, object]) -> JobResult:
    """`supplied` has a run's `setup` and `assets`."""
    if not (run := result.run):
        return result
    base = run.base and run.base.model_copy(update=supplied)
    return result.model_copy(update={"run": run.model_copy(update={**supplied, "base": base})})


def summary(result: JobResult) -> str:
    """For a terminal, which a job's own words must not steer."""
    return "".join(c if c.isprintable() or c == "\n" else " " for c in _summary(result))[:MAX_ERROR_CHARS]


def _summary(result: JobResult) -> str:
    if run := result.run:
        # An error is the machine's, such as a missing compiler, so its owner must see the cause.
        cause = next((f" ({one.reason})" for one in run.results if one.outcome == "error"), "")
        return (
            "failed" if run.failed else f"no answer: {run.gaps[0].message}{cause}" if run.gaps else "passed"
        )
    if result.bisection:
        return f"the culprit is {result.bisection.get('culprit') or 'not known'}"
    return f"no answer: {result.error}"
