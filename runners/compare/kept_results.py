"""The base's results, kept for later comparisons with the same base."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from gate.engine.files import write_whole
from gate.engine.records import TestedDevice, Untested
from gate.engine.records.whole import WholeResult
from gate.runners.checkout.revision import BuiltRevision
from gate.runners.job import Part
from gate.runners.system import cache
from gate.runners.system.git import git


class _Kept(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    made_s: float
    devices: list[TestedDevice]
    results: list[WholeResult]
    untested: list[Untested]


@dataclass(frozen=True)
class ResultFiles:
    """The KeptResults of one revision. Its user checks each device's stack."""

    project_cache: Path
    key: str

    @classmethod
    def of(cls, built: BuiltRevision, project_cache: Path) -> "ResultFiles":
        job, config = built.job, built.config
        tree = git(job.project.root, "rev-parse", "HEAD^{tree}")
        pinned = [Path(entry.case).read_bytes() for entry in config.known_failure if entry.case]
        settings = config.model_dump_json(exclude={"known_failure": {"__all__": {"case"}}})
        suite = job.suite and job.project.portable_name(job.suite)
        asked = (
            job.profile,
            job.seed,
            job.limits,
            job.backends,
            job.selection,
            job.shard,
            job.sanitizer,
            job.card,
        )
        timed = (job.sweeps and (job.sweeps.specs, job.sweeps.full), job.model_shapes)
        return cls(project_cache, cache.digest(built.key, tree, settings, pinned, suite, asked, timed))

    def load(self, name: str) -> Part:
        if not (kept := self._read(name)):
            return Part()
        with suppress(OSError):  # a fork's job may only read
            os.utime(self._path(name))
        results = (whole.result() for whole in kept.results)
        reused = [result.model_copy(update={"reused": not result.unaffected}) for result in results]
        return Part(kept.devices, reused, kept.untested)

    def save(self, name: str, part: Part) -> None:
        """Results that were reused do not get any younger."""
        earlier = self._read(name) if any(result.reused for result in part.results) else None
        kept = _Kept(
            made_s=earlier.made_s if earlier else time.time(),
            devices=part.devices,
            results=list(map(WholeResult.of, part.results)),
            untested=part.untested,
        )
        with suppress(OSError):
            self._path(name).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_whole(self._path(name), kept.model_dump_json())
            cache.make_room(self.project_cache)

    def _read(self, name: str) -> _Kept | None:
        with suppress(OSError, ValidationError):
            kept = _Kept.model_validate_json(self._path(name).read_bytes())
            return kept if cache.is_recent(kept.made_s) else None
        return None

    def _path(self, name: str) -> Path:
        return self.project_cache / "results" / f"{cache.digest(self.key, name)}.json"
