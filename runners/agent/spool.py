"""What a runner keeps on disk, so that a restart loses nothing: a folder for each lease that it holds."""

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
    """After a power cut the file is whole, or as it was."""
    path.parent.mkdir(exist_ok=True)
    write_whole(path, text)


@dataclass(frozen=True)
class SpooledJob:
    lease: Lease
    folder: Path

    @classmethod
    def create(cls, state: Path, lease: Lease) -> "SpooledJob":
        """Other users can see its name, in Slurm's queue and in `ps`, so that is not the lease's id."""
        held = cls(lease, state / "jobs" / f"gate-{hashlib.sha256(lease.id.encode()).hexdigest()[:12]}")
        write_durably(held.folder / "lease.json", lease.model_dump_json())
        return held

    @property
    def script(self) -> Path:
        return self.folder / "job.sh"

    @property
    def log(self) -> Path:
        return self.folder / "log"

    @property
    def output(self) -> Path:
        """What the job answered. It appears when the job ends."""
        return self.folder / OUTPUT_FILE

    @property
    def result(self) -> Path:
        """What is sent to the server."""
        return self.folder / "result.json"

    @property
    def description(self) -> str:
        order = self.lease.order
        pr = f" #{order.pr}" if order.pr else ""
        return f"{self.lease.slot}: {order.kind} {order.repository}{pr} at {order.head[:7]}"

    def last_words(self) -> str:
        with suppress(OSError), self.log.open("rb") as file:
            # More is read than is kept, since a URL that lacks its start would not be masked.
            file.seek(max(0, self.log.stat().st_size - 10 * LOG_TAIL_BYTES))
            tail = masked(file.read(10 * LOG_TAIL_BYTES).decode(errors="replace"))[-LOG_TAIL_BYTES:]
            return "\n".join(tail.splitlines()[-10:])
        return ""

    def retire(self) -> Path:
        """Returns where its files now are."""
        kept = self.folder.parent.with_name("finished") / self.folder.name
        shutil.rmtree(kept, ignore_errors=True)
        self.output.unlink(missing_ok=True)
        self.folder.rename(kept)
        with suppress(FileNotFoundError):  # another slot is clearing up too
            for old in sorted(kept.parent.iterdir(), key=lambda path: path.stat().st_mtime)[:-MAX_FINISHED]:
                shutil.rmtree(old, ignore_errors=True)
        return kept


def left_over(state: Path) -> Iterator[SpooledJob]:
    for folder in sorted(state.glob("jobs/*")):
        with suppress(OSError, ValidationError):
            yield SpooledJob(Lease.model_validate_json((folder / "lease.json").read_bytes()), folder)


@contextmanager
def owning(state: Path, *, shared_mirrors: bool, advice: str = "give each its own `state`") -> Iterator[None]:
    """`shared_mirrors` lets a separate user read the repositories."""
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
