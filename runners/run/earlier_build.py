"""Whether a run in a working tree may test a binary or a package that was built from another commit.

gate.toml's build steps renew a build. With none, gate cannot see which binaries a command or a callable
loads, so each one counts unless the tests themselves wrote it. An installed copy of the project counts
unless this run installed it.
"""

import hashlib
import os
import re
import shlex
import time
from contextlib import suppress
from pathlib import Path

from gate.engine.api.program import Program
from gate.engine.text import listed
from gate.runners.backends import ggml_folders
from gate.runners.config.project import BUNDLED, GGML, SOURCE_BACKENDS, STATE_FOLDER
from gate.runners.config.uncommitted import Stamp, read_products, write_products
from gate.runners.external.shell_script import Script
from gate.runners.job import Job
from gate.runners.system.git import top_level
from gate.runners.system.installs import (
    detached_installs,
    package_names,
    pythons_activated_in,
    site_folders,
    sites_of,
)
from gate.runners.system.isolation import FILE_TIME_LAG_NS, code_named_in
from gate.runners.system.startup.sitecustomize import ProjectPackages, name_of
from gate.runners.worker.discovery import Declarations

_CARGO = re.compile(r"(?:\w+=\S* +)*cargo ")


class EarlierBuild:
    """Made before the tests start, and asked after they end."""

    def __init__(self, job: Job) -> None:
        self._job, project = job, job.project
        self._commands = [test.command for test in project.config.test if job.commands]
        # Only a working tree needs this: a checkout is new, and its imports are redirected.
        self._top = None if project.origin or job.suite == BUNDLED else top_level(project.root)
        self._binaries_before = self._binaries() if self._top and not project.config.build else {}
        self._started_ns = time.time_ns() - FILE_TIME_LAG_NS

    def why_it_may_be_stale(self, declarations: Declarations | None, sites: set[Path]) -> str | None:
        """`sites` are the site-packages of the Pythons that the test commands were seen to run."""
        if not self._top:
            return None
        return self._stale_build(self._top, declarations) or self._stale_install(
            self._top, declarations, sites
        )

    def _stale_install(self, top: Path, declarations: Declarations | None, sites: set[Path]) -> str | None:
        if not (self._commands or _may_import_the_project(declarations)):
            return None
        roots = [top, self._job.project.root]
        sites = sites | site_folders(top)
        for command in (*self._commands, *_program_commands(declarations)):
            # A Python may end too soon to be seen, so the command's own words count too.
            for program in (*code_named_in(command), *pythons_activated_in(command)):
                sites |= sites_of(self._job.project.root / program, {})
        installs = detached_installs(top, ProjectPackages(package_names(*roots), roots), sites)
        stale = {name_of(info) for info in installs if info.lstat().st_ctime_ns < self._started_ns}
        if not stale:
            return None
        return (
            f"an edit here does not reach the installed {listed(sorted(stale))}. "
            "Install this clone with pip's --editable, or in a `build` step"
        )

    def _stale_build(self, top: Path, declarations: Declarations | None) -> str | None:
        job, project = self._job, self._job.project
        if project.config.build:
            if not job.build:
                return "the build steps were skipped"
            if job.suite != project.suite() and (job.suite or "").startswith(GGML):
                return "this is not the libggml that gate.toml names"
            return None
        stale = self._not_written_by_the_tests()
        if declarations and not self._commands and _has_only_source_files(declarations):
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
            if stamp != self._binaries_before.get(name) or stamp == earlier.get(name)
        }
        if written != earlier:
            with suppress(OSError):  # they then count as stale next time, which is the safe side
                write_products(job.project.make_state_folder() / record, written)
        return [name for name in self._binaries_before if name not in written]


def _program_commands(declarations: Declarations | None) -> set[str]:
    routes = (kernel.route for kernel in declarations.kernels) if declarations else ()
    return {shlex.join(Program.of(route.target).command) for route in routes if route.module == "program"}


def _may_import_the_project(declarations: Declarations | None) -> bool:
    if not declarations or _has_only_source_files(declarations):
        return False
    return any(not ggml_folders([kernel]) for kernel in declarations.kernels)


def _has_only_source_files(declarations: Declarations) -> bool:
    """gate compiles and launches these itself, so it knows each file that they use."""
    return all(Path(kernel.source or "").suffix in SOURCE_BACKENDS for kernel in declarations.kernels)
