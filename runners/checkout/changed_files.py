"""From the files that a change touches to what it can affect. In doubt, that is everything."""

import posixpath
import re
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath

from gate.engine.gating.scope import Affected, Scope
from gate.runners.config.project import CONFIG_FILE, SUITE_FILE
from gate.runners.config.schema import Config
from gate.runners.system.git import git_fields, project_folder, run_git

_PROSE = (".md", ".markdown", ".rst", ".adoc")
_PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp")
_PICTURE_FOLDERS = {"doc", "docs", "media"}
_NOTICES = re.compile(r"(?:README|LICEN[CS]E|COPYING|NOTICE|AUTHORS|CHANGELOG|CODEOWNERS)(?:-\w+)?(?:\.txt)?")
_TEST_PATH = re.compile(
    r"(?<![a-z])(?:tests?|testdata|conftest|bench\w*|fixtures?|goldens?|snapshots?)(?![a-z])"
)
# These turn prose into code, or into tests.
_EMBEDS = r"include_(str|bytes)!|#[[:space:]]*(include|embed)|incbin|configure_file|file\((READ|STRINGS)"
_RUNS_PROSE = r"doctest[-_]glob|sybil|mktestdocs|phmdoctest|markdown[-_]docs|codeblocks|pytest[-_]examples"


def changed_files(root: Path, base: str, head: str, patterns: Sequence[str] = ()) -> dict[str, bool]:
    """By its path from the top of the repository: whether it is a plain file on each side that has it.

    `patterns` are globs from `root`.
    """
    globs = [f":(glob){pattern}" for pattern in patterns]
    options = ("-r", "-z", "--raw", "--no-renames", "--no-relative", "--ignore-submodules=none")
    output = run_git(root, "diff", *options, base, head, "--", *globs)
    fields = output.decode(errors="surrogateescape").split("\0")[:-1]
    modes = (set(status[1:].split()[:2]) for status in fields[::2])
    return {path: mode <= {"100644", "000000"} for path, mode in zip(fields[1::2], modes, strict=True)}


def scope_of(root: Path, base: str, head: str, policy: Config) -> Scope:
    changed = changed_files(root, base, head)
    settings = _settings_files(root, policy)
    if not changed or changed.keys() & settings:
        return Scope()
    parts, unmapped = [], set(changed)
    for rule in policy.affects:
        if matched := changed_files(root, base, head, rule.paths):
            unmapped -= matched.keys()
            if not rule.nothing:
                parts.append(Affected(rule.backends, rule.tests or ""))
    if unmapped - documents(root, head, {path: changed[path] for path in unmapped}, policy):
        return Scope()
    # A ratio needs both of its benchmarks, and so both of their tests.
    return Scope() if parts and policy.ratio else Scope(parts)


def documents(root: Path, commit: str, changed: dict[str, bool], config: Config) -> set[str]:
    """The changed files that are only for people to read."""
    found = {path for path, is_plain in changed.items() if is_plain and _looks_like_a_document(path)}
    if not found or _grep(root, commit, "-i", "-E", "-e", _RUNS_PROSE):
        return set()
    settings = _settings_files(root, config)
    by_name: dict[str, set[str]] = {}
    for path in found:
        by_name.setdefault(posixpath.basename(path), set()).add(path)
    for name, paths in by_name.items():
        users = _grep(root, commit, "-F", "-e", name)
        is_read = any(user in settings or _TEST_PATH.search(user.lower()) for user in users)
        if is_read or (users and _grep(root, commit, "-E", "-e", _EMBEDS, "--and", "-e", re.escape(name))):
            found -= paths
    return found


def _looks_like_a_document(path: str) -> bool:
    file = PurePosixPath(path)
    if _TEST_PATH.search(str(file.parent).lower()) and file.stem != "README":
        return False
    is_picture = file.suffix.lower() in _PICTURES and bool(_PICTURE_FOLDERS.intersection(file.parts))
    return is_picture or file.suffix.lower() in _PROSE or _NOTICES.fullmatch(file.name) is not None


def _grep(root: Path, commit: str, *pattern: str) -> Collection[str]:
    """The files that match, apart from prose."""
    not_prose = (f":(top,exclude)*{suffix}" for suffix in _PROSE)
    listed = git_fields(
        root, "grep", "-l", "-z", "-I", "--full-name", *pattern, commit, "--", ":/", *not_prose
    )
    return [entry.partition(":")[2] for entry in listed]


def _settings_files(root: Path, config: Config) -> set[str]:
    folder = project_folder(root)
    return {
        posixpath.normpath(posixpath.join(folder, name)) for name in (CONFIG_FILE, config.suite or SUITE_FILE)
    }
