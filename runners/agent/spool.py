"""The runner's state on disk: one folder for each leased job, so that a restart loses nothing."""

import fcntl
import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from gate.engine.errors import UsageError
from gate.engine.files import write_whole
from gate.engine.gating.jobs import Lease
from gate.engine.text import masked
from gate.runners.agent.launch import OUTPUT_FILE

MAX_FINISHED = 20  # folders that stay for the owner to look at
LOG_TAIL_BYTES = 3000


def write_durably(path: Path, text: str) -> None:
    """Write a file so that after a power cut it is either complete or unchanged."""
    path.parent.mkdir(exist_ok=True)
    write_whole(path, text)


@dataclass(frozen=True)
class SpooledJob:
    """A leased job, and the folder that holds its files."""

    lease: Lease
    folder: Path

    @classmethod
    def create(cls, state: Path, lease: Lease) -> "SpooledJob":
        """The folder's name is a hash of the lease's secret id, since it shows in `squeue` and in `ps`."""
        job = cls(lease, state / "jobs" / f"gate-{hashlib.sha256(lease.id.encode()).hexdigest()[:12]}")
        write_durably(job.folder / "lease.json", lease.model_dump_json())
        return job

    @property
    def script(self) -> Path:
        return self.folder / "job.sh"

    @property
    def log(self) -> Path:
        return self.folder / "log"

    @property
    def output(self) -> Path:
        """The job's own output. It appears when the job ends."""
        return self.folder / OUTPUT_FILE

    @property
    def result(self) -> Path:
        """What is sent to the server."""
        return self.folder / "result.json"

    @property
    def description(self) -> str:
        spec = self.lease.order
        pr = f" #{spec.pr}" if spec.pr else ""
        return f"{self.lease.slot}: {spec.kind} {spec.repository}{pr} at {spec.head[:7]}"

    def log_tail(self) -> str:
        with suppress(OSError), self.log.open("rb") as file:
            # More is read than is kept, since a URL that lacks its start would not be masked.
            file.seek(max(0, self.log.stat().st_size - 10 * LOG_TAIL_BYTES))
            tail = masked(file.read(10 * LOG_TAIL_BYTES).decode(errors="replace"))[-LOG_TAIL_BYTES:]
            return "\n".join(tail.splitlines()[-10:])
        return ""

    def archive(self) -> Path:
        """Move the folder to finished/, and return its new path."""
        finished = self.folder.parent.with_name("finished") / self.folder.name
        shutil.rmtree(finished, ignore_errors=True)
        self.output.unlink(missing_ok=True)
        self.folder.rename(finished)
        with suppress(FileNotFoundError):  # another slot is clearing up too
            oldest_first = sorted(finished.parent.iterdir(), key=lambda path: path.stat().st_mtime)
            for old in oldest_first[:-MAX_FINISHED]:
                shutil.rmtree(old, ignore_errors=True)
        return finished


def unfinished_jobs(state: Path) -> Iterator[SpooledJob]:
    for folder in sorted(state.glob("jobs/*")):
        with suppress(OSError, ValidationError):
            yield SpooledJob(Lease.model_validate_json((folder / "lease.json").read_bytes()), folder)


@contextmanager
def locked(state: Path, *, shared_mirrors: bool, advice: str = "give each its own `state`") -> Iterator[None]:
    """Create and lock the state folder. `shared_mirrors` lets a separate user read the repositories."""
    try:
        for name in ("jobs", "finished", "mirrors"):
            (state / name).mkdir(parents=True, exist_ok=True)
            (state / name).chmod(0o711 if shared_mirrors and name == "mirrors" else 0o700)
        lock = (state / "lock").open("w")
    except OSError as error:
        raise UsageError(f"cannot keep the runner's state in {state}: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another runner is using {state}; {advice}") from None
        yield
