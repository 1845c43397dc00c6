"""Starting a build from what an earlier one made, so that make, ninja or cargo redo only what changed.

The sources always come fresh from git, and the build steps always run. An earlier build is used only at the
same path, with the same steps and machine, and if the trees differ only in documents and in files that are
compiled one by one. A header or a build script can reach objects in ways that the build does not track.
"""

import os
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from pydantic import BaseModel, ValidationError

from gate.engine.records import Compilation
from gate.runners.checkout.changed_files import changed_files, documents
from gate.runners.external.run import LONG_AGO_S, build
from gate.runners.job import Job, Observer, Part
from gate.runners.system import cache
from gate.runners.system.environment import WorkerContext
from gate.runners.system.git import GitRefused, git

COMPILED_ALONE = (".c", ".cc", ".cpp", ".cxx", ".cu", ".hip", ".comp", ".m", ".mm", ".rs")
MAX_CANDIDATES = 20
_MANIFEST, _FILES = "build.json", "files"

Stamps = dict[Path, tuple[int, int]]  # the size and the time of the last write


class _Manifest(BaseModel):
    tree: str
    began_ns: int  # of the first build that its files go back to, which no product is older than
    compilations: list[Compilation]  # a build that has nothing to redo reports none


@dataclass(frozen=True)
class _Earlier:
    folder: Path
    manifest: _Manifest
    changed: set[Path]  # the sources that differ, in this checkout


@dataclass(frozen=True)
class KeptBuilds:
    """The kept builds of one checkout's path."""

    project_cache: Path
    checkout: Path
    key: str  # all but the tree

    def build(self, job: Job, context: WorkerContext, observer: Observer) -> Part:
        """Run the build steps. Whatever goes wrong with an earlier build's files, it starts from nothing."""
        tree = git(self.checkout, "rev-parse", "HEAD^{tree}") or ""
        if earlier := self._nearest(tree, job):
            fresh = self._stamps()
            if part := self._on_top_of(earlier, fresh, job, context, observer):
                return self._keep(part, tree, earlier.manifest.began_ns, fresh)
            observer.note("the earlier build's files are of no use here, so the build starts again")
            self._clean(fresh)
        fresh, began_ns = self._stamps(), time.time_ns()
        return self._keep(build(job, context, observer), tree, began_ns, fresh)

    @property
    def _side(self) -> Path:
        """The checkout's own parent, since a build may go into ../build."""
        return self.checkout.parent

    def _nearest(self, tree: str, job: Job) -> _Earlier | None:
        folders = sorted(self.project_cache.glob(f"builds/{self.key}-*"), key=lambda f: -cache.stamp(f)[2])
        usable = (self._usable(folder, tree, job) for folder in folders[:MAX_CANDIDATES])
        return min(filter(None, usable), key=lambda earlier: len(earlier.changed), default=None)

    def _usable(self, folder: Path, tree: str, job: Job) -> _Earlier | None:
        root = job.project.root
        try:
            manifest = _Manifest.model_validate_json((folder / _MANIFEST).read_bytes())
            changed = changed_files(root, manifest.tree, tree)
        except (OSError, ValidationError, GitRefused):  # this repository may lack that tree
            return None
        sources = changed.keys() - documents(root, tree, changed, job.project.config)
        if cache.is_recent(manifest.began_ns / 1e9) and all(
            changed[path] and PurePosixPath(path).suffix in COMPILED_ALONE for path in sources
        ):
            paths = {self.checkout / path for path in sources}
            if all(path.is_file() for path in paths):  # a deleted source's object would stay
                return _Earlier(folder, manifest, paths)
        return None

    def _on_top_of(
        self, earlier: _Earlier, fresh: Stamps, job: Job, context: WorkerContext, observer: Observer
    ) -> Part | None:
        before_ns = earlier.manifest.began_ns - 10**9
        try:
            for path in fresh.keys() - earlier.changed:
                if path.name != ".git":
                    os.utime(path, ns=(before_ns, before_ns), follow_symlinks=False)
                    fresh[path] = fresh[path][0], before_ns
            shutil.copytree(
                earlier.folder / _FILES,
                self._side,
                symlinks=True,
                dirs_exist_ok=True,
                copy_function=_copy_new,
            )
            (earlier.folder / _MANIFEST).stat()  # it was not removed meanwhile
        except OSError:
            return None
        with suppress(OSError):  # a fork's job may only read
            os.utime(earlier.folder)
        restored = self._stamps()
        observer.note(
            f"build: starting from an earlier one, with {len(earlier.changed)} of its sources changed"
        )
        part = build(job, context, observer)
        if not part.complete:
            return part
        written = [path for path, stamp in self._stamps().items() if restored.get(path) != stamp]
        if part.results or not all(_was_compiled(source, written) for source in earlier.changed):
            return None
        reports = {(c.test, c.architecture): c for c in (*earlier.manifest.compilations, *part.compilations)}
        return replace(part, compilations=list(reports.values()))

    def _clean(self, fresh: Stamps) -> None:
        for path in self._stamps().keys() - fresh.keys():
            path.unlink()
        for folder, _, _ in os.walk(self._side, topdown=False):
            with suppress(OSError):  # it holds sources
                Path(folder).rmdir()
        git(self.checkout, "checkout", "--quiet", "--", ".")

    def _keep(self, part: Part, tree: str, began_ns: int, fresh: Stamps) -> Part:
        entry, built = self.project_cache / "builds" / f"{self.key}-{tree}", self._stamps()
        nbytes = sum(size for path, (size, _) in built.items() if path not in fresh)
        # A build that edits its own sources cannot be resumed on fresh ones.
        edited = (path for path in fresh if built.get(path) != fresh[path] and not _is_backdated(path, built))
        if part.results or not part.complete or any(edited) or nbytes > cache.max_bytes() / 2:
            return part
        manifest = _Manifest(tree=tree, began_ns=began_ns, compilations=part.compilations)

        def sources(folder: str, names: list[str]) -> list[str]:
            return [name for name in names if Path(folder, name) in fresh]

        with suppress(OSError):
            if entry.exists() and not self._is_current(entry):
                cache.remove(entry)
            if not entry.exists():
                entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(dir=entry.parent, ignore_cleanup_errors=True) as partial:
                    shutil.copytree(self._side, Path(partial, _FILES), symlinks=True, ignore=sources)
                    Path(partial, _MANIFEST).write_text(manifest.model_dump_json())
                    Path(partial).rename(entry)
                cache.make_room(self.project_cache)
        return part

    def _is_current(self, entry: Path) -> bool:
        with suppress(OSError, ValidationError):
            manifest = _Manifest.model_validate_json((entry / _MANIFEST).read_bytes())
            return cache.is_recent(manifest.began_ns / 1e9)
        return False

    def _stamps(self) -> Stamps:
        statuses = ((path, path.lstat()) for path in _files_in(self._side))
        return {path: (status.st_size, status.st_mtime_ns) for path, status in statuses}


def _files_in(top: Path) -> Iterator[Path]:
    for folder, inner, names in os.walk(top):
        yield from (Path(folder, name) for name in names)
        yield from (Path(folder, name) for name in inner if Path(folder, name).is_symlink())


def _copy_new(source: str, target: str) -> None:
    if os.path.lexists(target):
        raise FileExistsError(target)  # the commit has a file where the earlier build made one
    shutil.copy2(source, target)


def _is_backdated(path: Path, built: Stamps) -> bool:
    """gate itself gives a committed binary an old date."""
    return path in built and built[path][1] == LONG_AGO_S * 10**9


def _was_compiled(source: Path, written: Collection[Path]) -> bool:
    """Whether the build wrote a file named after the source, or a list of dependencies that names it."""
    if any(path.name.startswith(f"{source.stem}.") and path != source for path in written):
        return True
    depfiles = (path for path in written if path.suffix == ".d" and path.is_file())
    return any(os.fsencode(f"{source.parent.name}/{source.name}") in path.read_bytes() for path in depfiles)
