"""Whether a run in a working tree may test a binary that was built from another commit.

gate.toml's build steps renew a build. With none, gate cannot see which binaries a command or a callable
loads, so each one counts unless the tests themselves wrote it.
"""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

from gate.engine.text import listed
from gate.runners.config.project import BUNDLED, GGML, SOURCE_BACKENDS, STATE_FOLDER
from gate.runners.config.uncommitted import Stamp, read_products, write_products
from gate.runners.external.shell_script import Script
from gate.runners.job import Job
from gate.runners.system.git import top_level
from gate.runners.worker.discovery import Declarations

_CARGO = re.compile(r"(?:\w+=\S* +)*cargo ")


class EarlierBuild:
    """Made before the tests start, and asked after they end."""

    def __init__(self, job: Job) -> None:
        self._job, project = job, job.project
        self._commands = [test.command for test in project.config.test if job.commands]
        self._applies = not project.origin and job.suite != BUNDLED
        self._before = self._binaries() if self._applies and not project.config.build else {}

    def why_it_may_be_stale(self, declarations: Declarations | None) -> str | None:
        job, project = self._job, self._job.project
        if not self._applies:
            return None
        if project.config.build:
            if not job.build:
                return "the build steps were skipped"
            if job.suite != project.suite() and (job.suite or "").startswith(GGML):
                return "this is not the libggml that gate.toml names"
            return None
        stale = self._not_written_by_the_tests()
        if declarations and not self._commands and _has_only_source_files(declarations):
            top = project.sources.top
            read = (os.path.relpath(project.root / name, top) for name in declarations.files)
            stale = sorted(set(stale).intersection(read))
        if not stale:
            return None
        return (
            f"no `build` step in gate.toml makes {listed(stale)}. "
            "Add the step, delete what the tests do not use, or list a download under `assets`"
        )

    def _binaries(self) -> dict[str, Stamp]:
        sources = self._job.project.sources
        if not top_level(sources.root):
            return {}
        programs = [program for command in self._commands for program in Script(command).programs]
        # cargo renews its own folder.
        return sources.binaries(trusts_cargo=not self._job.suite and all(map(_CARGO.match, programs)))

    def _not_written_by_the_tests(self) -> list[str]:
        """An incremental build leaves what is up to date, so what the same tests wrote earlier counts too."""
        job = self._job
        tests = repr((job.suite, self._commands, sorted(job.backends), job.shard.number, job.shard.count))
        record = f"binaries-{hashlib.sha256(tests.encode()).hexdigest()[:16]}.json"
        earlier, now = read_products(job.project.home / STATE_FOLDER / record), self._binaries()
        written = {
            name: stamp
            for name, stamp in now.items()
            if stamp != self._before.get(name) or stamp == earlier.get(name)
        }
        if written != earlier:
            with suppress(OSError):  # they then count as stale next time, which is the safe side
                write_products(job.project.make_state_folder() / record, written)
        return [name for name in self._before if name not in written]


def _has_only_source_files(declarations: Declarations) -> bool:
    """gate compiles and launches these itself, so it knows each file that they use."""
    return all(Path(kernel.source or "").suffix in SOURCE_BACKENDS for kernel in declarations.kernels)
