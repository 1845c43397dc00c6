"""How a working tree differs from its commit, whatever git has been told to overlook."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gate.engine.records import Code
from gate.runners.git import checked_out_commit, git, git_bytes, git_fields, registered_submodules, submodules
from gate.runners.untracked import Sources

MAX_FILES_NAMED = 100

# Each option overrides a setting that can hide a change. What is inside a submodule is looked at apart.
_DIFF = (
    *("-c", "core.fsmonitor=false", "-c", "diff.autoRefreshIndex=true"),
    *("diff", "--no-ext-diff", "--no-textconv", "--ignore-submodules=dirty"),
)


@dataclass(frozen=True)
class _TreeDiff:
    paths: list[Path]
    content: bytes  # tells one edit from another


def with_uncommitted(code: Code, sources: Sources) -> Code:
    top = sources.top
    loaded = [sources.root / name for name in code.files if not name.startswith("../")]
    differences = [
        *_tracked(top, sources),
        *(_of_file(path, top) for path in sources.among_untracked(loaded)),
    ]
    paths = {path.relative_to(top).as_posix() for one in differences for path in one.paths}
    names = [*sorted(paths), *(name for name in code.files if name.startswith("../"))]
    content = b"".join(one.content for one in differences)
    found = {
        "dirty": bool(names),
        "dirty_files": [os.fsencode(name).decode(errors="replace") for name in names[:MAX_FILES_NAMED]],
        "changes": hashlib.sha256(content).hexdigest() if content else "",
    }
    return code.model_copy(update=found)


def _tracked(top: Path, sources: Sources) -> Iterator[_TreeDiff]:
    """`top` is that of the repository, or of a submodule."""
    listed = git(top, *_DIFF, "--name-only", "--no-renames", "-z", "HEAD")
    if listed is None:  # a repository that git cannot read is not known to be clean
        yield _TreeDiff([top], b"")
        return
    changed = (top / name for name in listed.split("\0") if name)
    if paths := [path for path in changed if not sources.is_result_file(path)]:
        yield _TreeDiff(paths, git_bytes(top, *_DIFF, "--binary", "HEAD") or b"")
    overlooked, left_out = _overlooked(top)
    yield from (_of_file(top / name, top) for name in overlooked)
    for name, pinned in submodules(top, "HEAD").items():
        if commit := checked_out_commit(top / name):
            if commit != pinned:
                yield _TreeDiff([top / name], commit.encode())
            yield from _tracked(top / name, sources)
        elif name not in left_out and (name in registered_submodules(top) or any((top / name).glob("*"))):
            yield _of_file(top / name, top)


def _overlooked(top: Path) -> tuple[list[str], set[str]]:
    """The changed files that are assume-unchanged or skip-worktree, and what a sparse checkout lacks."""
    sparse = git(top, "config", "--type=bool", "core.sparseCheckout") == "true"
    changed, left_out = [], set()
    for entry in git_fields(top, "ls-files", "-v", "--stage", "-z"):
        facts, _, name = entry.partition("\t")
        tag, mode, blob, _ = facts.split()
        if not (tag == "S" or tag.islower()):
            continue
        if sparse and tag.upper() == "S" and not os.path.lexists(top / name):
            left_out.add(name)
        elif mode != "160000" and not _holds(top, name, blob):
            changed.append(name)
    return changed, left_out


def _holds(top: Path, name: str, blob: str) -> bool:
    if (top / name).is_symlink():
        return git(top, "cat-file", "blob", blob) == str((top / name).readlink())
    return git(top, "hash-object", "--", name) == blob


def _of_file(path: Path, top: Path) -> _TreeDiff:
    content = os.fsencode(path.relative_to(top))
    with suppress(OSError), path.open("rb") as file:
        content += hashlib.file_digest(file, "sha256").digest()
    return _TreeDiff([path], content)
