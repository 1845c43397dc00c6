"""Starting a build from what an earlier one made, so that it compiles only what has changed.

The sources always come fresh from git, and the build steps always run. An earlier build is used only at the
same path, with the same steps and machine. Many builds are right only when they start clean, since a rule
lacks a dependency. So for another commit, only the objects whose compiler listed all that it read are put
back. Whatever was generated or linked is made again.
"""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel, ValidationError

from gate.engine.records import Compilation
from gate.engine.text import counted
from gate.runners.checkout.changed_files import changed_files
from gate.runners.checkout.documents import looks_like_a_document
from gate.runners.external.run import LONG_AGO_S, build
from gate.runners.job import Job, Observer, Part
from gate.runners.system import cache
from gate.runners.system.environment import WorkerContext
from gate.runners.system.git import GitRefused, git, grep

# An edit of any other file, such as a build script, may change flags in ways that no build tracks.
_SOURCES = (".c", ".cc", ".cpp", ".cxx", ".cu", ".hip", ".m", ".mm", ".rs", ".comp", ".glsl")
_HEADERS = (".h", ".hh", ".hpp", ".cuh", ".inl")
_CMAKE_STATE = {"CMakeFiles", ".ninja_log", ".ninja_deps"}
_PLAIN_MAKE = re.compile(r"make(?: +(?:[\w=./+-]|\$\(nproc\))+)* *")
_COMPUTES = r"\$[({](shell|file) |\$\$\(|`|!=|^\s*-?include .*[^d)]$"
# -MMD leaves out the headers in these.
_SYSTEM_FOLDERS = "isystem|idirafter|iwithprefix|system-include|_INCLUDE_PATH"
MAX_CANDIDATES = 20
_MANIFEST, _FILES = "build.json", "files"

Stamps = dict[Path, tuple[int, int]]  # the size and the time of the last write


class _Manifest(BaseModel):
    commit: str
    tree: str
    began_ns: int  # of the first build that its files go back to, which no product is older than
    compilations: list[Compilation]  # a build that has nothing to redo reports none


@dataclass(frozen=True)
class _Earlier:
    folder: Path
    manifest: _Manifest
    changed: set[Path]  # the files that differ, in this checkout


@dataclass(frozen=True)
class KeptBuilds:
    """The kept builds of one checkout's path."""

    project_cache: Path
    checkout: Path
    key: str  # all but the tree

    def build(self, job: Job, context: WorkerContext, observer: Observer) -> Part:
        """Run the build steps. Whatever goes wrong with an earlier build's files, it starts from nothing."""
        if earlier := self._nearest(job):
            fresh = self._stamps()
            if part := self._on_top_of(earlier, fresh, job, context, observer):
                return self._keep(part, earlier.manifest.began_ns, fresh)
            observer.note("the earlier build's files are of no use here, so the build starts again")
            self._clean(fresh)
        fresh, began_ns = self._stamps(), time.time_ns()
        return self._keep(build(job, context, observer), began_ns, fresh)

    @property
    def _side(self) -> Path:
        """The checkout's own parent, since a build may go into ../build."""
        return self.checkout.parent

    @cached_property
    def _commit(self) -> str:
        return git(self.checkout, "rev-parse", "HEAD") or ""

    @cached_property
    def _tree(self) -> str:
        return git(self.checkout, "rev-parse", "HEAD^{tree}") or ""

    def _nearest(self, job: Job) -> _Earlier | None:
        folders = sorted(self.project_cache.glob(f"builds/{self.key}-*"), key=lambda f: -cache.stamp(f)[2])
        usable = (self._usable(folder, job) for folder in folders[:MAX_CANDIDATES])
        return min(
            filter(None, usable),
            key=lambda e: (e.manifest.commit != self._commit, len(e.changed)),
            default=None,
        )

    def _usable(self, folder: Path, job: Job) -> _Earlier | None:
        root = job.project.root
        if not (manifest := _recent_manifest(folder)):
            return None
        try:
            changed = changed_files(root, manifest.tree, self._tree)
        except GitRefused:  # this repository may lack that tree
            return None
        # A new header may hide another, and a deleted source's object would stay.
        for path, kind in changed.items():
            is_edited_source = kind == "edited" and path.endswith(_SOURCES + _HEADERS)
            if not (is_edited_source or (kind != "other" and looks_like_a_document(path))):
                return None
        return _Earlier(folder, manifest, {self.checkout / path for path in changed})

    def _on_top_of(
        self, earlier: _Earlier, fresh: Stamps, job: Job, context: WorkerContext, observer: Observer
    ) -> Part | None:
        before_ns, is_same = earlier.manifest.began_ns - 10**9, earlier.manifest.commit == self._commit
        try:
            for path in fresh.keys() - earlier.changed:
                # A build script or a macro may read anything, so cargo keeps only other projects' crates.
                if path.name != ".git" and (is_same or path.suffix != ".rs"):
                    os.utime(path, ns=(before_ns, before_ns), follow_symlinks=False)
                    fresh[path] = fresh[path][0], before_ns
            kept = earlier.folder / _FILES
            products = list(_files_in(kept))
            if not is_same:
                products = list(self._still_valid(products, kept, earlier.changed, fresh, job, context))
            _restore(kept, self._side, products)
            (earlier.folder / _MANIFEST).stat()  # it was not removed meanwhile
        except OSError:
            return None
        for link in (path for path in fresh if path.name == ".git"):  # or a build would call itself dirty
            git(link.parent, "update-index", "-q", "--refresh")
        with suppress(OSError):  # a fork's job may only read
            os.utime(earlier.folder)
        observer.note(
            f"build: starting from an earlier one, with {counted(len(earlier.changed), 'file')} changed"
        )
        part = build(job, context, observer)
        if part.results:
            return None
        reports = {(c.test, c.architecture): c for c in (*earlier.manifest.compilations, *part.compilations)}
        return replace(part, compilations=list(reports.values()))

    def _still_valid(
        self,
        products: Sequence[Path],
        kept: Path,
        changed: Collection[Path],
        sources: Collection[Path],
        job: Job,
        context: WorkerContext,
    ) -> Iterator[Path]:
        """CMake's objects and cargo's, which they check themselves, and any other whose depfile clears it."""
        if _any_says(sources, b"incbin"):  # no depfile lists what the assembler reads
            return
        is_rust = all(path.suffix == ".rs" for path in changed)
        targets = [path.parent for path in products if path.name == ".rustc_info.json" and is_rust]
        has_depfiles = self._is_plain_make(job, context) and not _any_says(sources, b"system_header")
        suspect = {
            os.fsencode(path.name) for path in (*changed, *products) if path.suffix not in (".o", ".d")
        }
        for path in products:
            if _CMAKE_STATE.intersection(path.relative_to(kept).parts) or any(
                map(path.is_relative_to, targets)
            ):
                yield path
            elif has_depfiles and path.suffix == ".o" and (depfile := path.with_suffix(".d")).is_file():
                read = re.split(rb"[\s/:\\]+", depfile.read_bytes())
                if suspect.isdisjoint(read) and not any(b" " in name for name in suspect):
                    yield from (path, depfile)

    def _is_plain_make(self, job: Job, context: WorkerContext) -> bool:
        """Whether only make runs, computes no flag and hides no header. A depfile would show neither."""
        steps, makefiles = job.project.config.build, ("*[Mm]akefile*", "*.mk", "*.mak")
        if not all(map(_PLAIN_MAKE.fullmatch, steps)) or re.search(_SYSTEM_FOLDERS, f"{steps} {context.env}"):
            return False
        return not grep(self.checkout, "-l", "-E", f"{_COMPUTES}|{_SYSTEM_FOLDERS}", "--", *makefiles)

    def _clean(self, fresh: Stamps) -> None:
        for path in self._stamps().keys() - fresh.keys():
            path.unlink()
        for folder, _, _ in os.walk(self._side, topdown=False):
            with suppress(OSError):  # it holds sources
                Path(folder).rmdir()
        git(self.checkout, "checkout", "--quiet", "--", ".")

    def _keep(self, part: Part, began_ns: int, fresh: Stamps) -> Part:
        entry, built = self.project_cache / "builds" / f"{self.key}-{self._commit}", self._stamps()
        nbytes = sum(size for path, (size, _) in built.items() if path not in fresh)
        # A build that edits its own sources cannot be resumed on fresh ones.
        edited = (path for path in fresh if built.get(path) != fresh[path] and not _is_backdated(path, built))
        if part.results or not part.complete or any(edited) or nbytes > cache.max_bytes() / 2:
            return part
        manifest = _Manifest(
            commit=self._commit, tree=self._tree, began_ns=began_ns, compilations=part.compilations
        )

        def sources(folder: str, names: list[str]) -> list[str]:
            return [name for name in names if Path(folder, name) in fresh]

        with suppress(OSError):
            if entry.exists() and not _recent_manifest(entry):
                cache.remove(entry)
            if not entry.exists():
                entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(dir=entry.parent, ignore_cleanup_errors=True) as partial:
                    shutil.copytree(self._side, Path(partial, _FILES), symlinks=True, ignore=sources)
                    Path(partial, _MANIFEST).write_text(manifest.model_dump_json())
                    Path(partial).rename(entry)
                cache.make_room(self.project_cache)
        return part

    def _stamps(self) -> Stamps:
        statuses = ((path, path.lstat()) for path in _files_in(self._side))
        return {path: (status.st_size, status.st_mtime_ns) for path, status in statuses}


def _recent_manifest(entry: Path) -> _Manifest | None:
    with suppress(OSError, ValidationError):
        manifest = _Manifest.model_validate_json((entry / _MANIFEST).read_bytes())
        return manifest if cache.is_recent(manifest.began_ns / 1e9) else None
    return None


def _files_in(top: Path) -> Iterator[Path]:
    for folder, inner, names in os.walk(top):
        yield from (Path(folder, name) for name in names)
        yield from (Path(folder, name) for name in inner if Path(folder, name).is_symlink())


def _any_says(files: Collection[Path], word: bytes) -> bool:
    sources = (path for path in files if path.suffix.lower() in (*_SOURCES, *_HEADERS, ".s", ".asm", ".inc"))
    return any(word in path.read_bytes().lower() for path in sources if path.is_file())


def _restore(kept: Path, side: Path, products: Sequence[Path]) -> None:
    """Raises OSError if the commit has a file where the earlier build made one."""
    wanted = {path for path in products if path.name != "CMakeCache.txt"}  # it would pin what was detected

    def unwanted(folder: str, names: list[str]) -> list[str]:
        paths = (Path(folder, name) for name in names)
        return [path.name for path in paths if not (path in wanted or path in folders)]

    def copy_new(source: str, target: str) -> None:
        if os.path.lexists(target):
            raise FileExistsError(target)
        shutil.copy2(source, target)

    folders = {parent for path in wanted for parent in path.parents}
    shutil.copytree(kept, side, symlinks=True, ignore=unwanted, copy_function=copy_new, dirs_exist_ok=True)


def _is_backdated(path: Path, built: Stamps) -> bool:
    """gate itself gives a committed binary an old date."""
    return path in built and built[path][1] == LONG_AGO_S * 10**9
