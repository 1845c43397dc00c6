"""From the files that a change touches to what it can affect. In doubt, that is everything."""

import posixpath
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from gate.engine.gating.scope import Affected, Scope
from gate.runners.config.project import CONFIG_FILE, SUITE_FILE
from gate.runners.config.schema import Config
from gate.runners.system.git import git, project_folder, run_git

_PROSE = (".md", ".markdown", ".rst", ".adoc")
_PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp")
_PICTURE_FOLDERS = {"doc", "docs", "media"}
_NOTICES = re.compile(r"(?:README|LICEN[CS]E|COPYING|NOTICE|AUTHORS|CHANGELOG|CODEOWNERS)(?:-\w+)?(?:\.txt)?")
_TEST_PATH = re.compile(
    r"(?<![a-z])(?:tests?|testdata|conftest|bench\w*|fixtures?|goldens?|snapshots?)(?![a-z])"
)
# These turn prose into code, or into tests.
_EMBEDS = re.compile(
    r"include_(?:str|bytes)!|#\s*(?:include|embed)|incbin|configure_file|file\((?:READ|STRINGS)"
)
_RUNS_PROSE = r"doctest[-_]glob|sybil|mktestdocs|phmdoctest|pytest[-_](markdown|codeblocks|examples)"
_TEST_SETTINGS = [f":(top)*{end}" for end in (".toml", ".ini", ".cfg", "requirements*.txt", "conftest.py")]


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
    has_commands = bool(config.test or config.bench)
    if not found or (has_commands and _lines(root, commit, _TEST_SETTINGS, "-i", "-E", "-e", _RUNS_PROSE)):
        return set()
    settings, names = _settings_files(root, config), {posixpath.basename(path) for path in found}
    not_prose = [":/", *(f":(top,exclude)*{suffix}" for suffix in _PROSE)]
    for user, line in _lines(root, commit, not_prose, "-F", *(f"-e{name}" for name in names)):
        if user in settings or (has_commands and _TEST_PATH.search(user.lower())) or _EMBEDS.search(line):
            found = {path for path in found if posixpath.basename(path) not in line}
    return found


def _looks_like_a_document(path: str) -> bool:
    file = PurePosixPath(path)
    if _TEST_PATH.search(str(file.parent).lower()) and file.stem != "README":
        return False
    is_picture = file.suffix.lower() in _PICTURES and bool(_PICTURE_FOLDERS.intersection(file.parts))
    return is_picture or file.suffix.lower() in _PROSE or _NOTICES.fullmatch(file.name) is not None


def _lines(root: Path, commit: str, paths: Sequence[str], *pattern: str) -> list[tuple[str, str]]:
    """Each line that matches, with its file."""
    options = ("-z", "-I", "--full-name", "--no-color", "--no-line-number", "--no-column")
    listed = git(root, "grep", *options, *pattern, commit, "--", *paths) or ""
    return re.findall(r"^[^:]*:([^\0]*)\0(.*)", listed, re.M)


def _settings_files(root: Path, config: Config) -> set[str]:
    folder = project_folder(root)
    return {
        posixpath.normpath(posixpath.join(folder, name)) for name in (CONFIG_FILE, config.suite or SUITE_FILE)
    }
