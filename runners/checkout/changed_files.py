"""From the files that a change touches to what it can affect. In doubt, that is everything."""

import posixpath
import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Literal

from gate.engine.gating.scope import Affected, Scope
from gate.engine.hardware.devices import api_of
from gate.runners.config.project import CONFIG_FILE, SOURCE_BACKENDS, SUITE_FILE
from gate.runners.config.schema import Config
from gate.runners.system.git import git, project_folder, run_git

FileChange = Literal["edited", "added", "deleted", "other"]  # a link, a program or a submodule is "other"

_BY_MODES: dict[tuple[str, ...], FileChange] = {
    ("100644", "100644"): "edited",
    ("000000", "100644"): "added",
    ("100644", "000000"): "deleted",
}
_PROSE = (".md", ".markdown", ".rst", ".adoc")
_PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp")
_DOCUMENT_FOLDERS = {"doc", "docs", "media", ".github"}
_NOTICES = re.compile(
    r"(?:README|LICEN[CS]E|COPYING|NOTICE|AUTHORS|CHANGELOG|CONTRIBUTING|CODEOWNERS)(?:-\w+)?(?:\.(?:txt|md|rst))?"
)
_BUILD_FILE = re.compile(
    r"(?:^|/)(?:(?:GNU)?[Mm]akefile|CMakeLists\.txt|build\.rs|meson\.build|[^/]*\.(?:mk|cmake))$"
)
# Lines and files that only point a reader to a document.
_MENTION = re.compile(r"\s*(?:#(?!\s*(?:include|embed|!?\[))|//|/?\*|<!--)|.*https?://")
_ONLY_LISTS = re.compile(r"(?:^|/)(?:\.git\w*|CODEOWNERS|mkdocs\.ya?ml)(?:/|$)")
_TEST_PATH = re.compile(
    r"(?<![a-z])(?:tests?|testdata|conftest|bench\w*|fixtures?|goldens?|snapshots?)(?![a-z])"
)
# These turn prose into code, or into tests.
_EMBEDS = re.compile(
    r"include_(?:str|bytes)!|#\s*(?:include|embed)|incbin|configure_file|file\((?:READ|STRINGS)"
)
_RUNS_PROSE = r"doctest[-_]glob|sybil|mktestdocs|phmdoctest|pytest[-_](markdown|codeblocks|examples)"
_TEST_SETTINGS = [f":(top)*{end}" for end in (".toml", ".ini", ".cfg", "requirements*.txt", "conftest.py")]


def changed_files(root: Path, base: str, head: str, patterns: Sequence[str] = ()) -> dict[str, FileChange]:
    """By its path from the top of the repository. `patterns` are globs from `root`."""
    globs = [f":(glob){pattern}" for pattern in patterns]
    options = ("-r", "-z", "--raw", "--no-renames", "--no-relative", "--ignore-submodules=none")
    output = run_git(root, "diff", *options, base, head, "--", *globs)
    fields = output.decode(errors="surrogateescape").split("\0")[:-1]
    modes = (tuple(status[1:].split()[:2]) for status in fields[::2])
    return {path: _BY_MODES.get(mode, "other") for path, mode in zip(fields[1::2], modes, strict=True)}


def scope_of(root: Path, base: str, head: str, policy: Config) -> Scope:
    changed = changed_files(root, base, head)
    settings = _settings_files(root, policy)
    if not changed or changed.keys() & settings:
        return Scope()
    parts, unmapped = [], set(changed)
    for rule in policy.affects:
        if matched := changed_files(root, base, head, rule.paths):
            unmapped -= matched.keys()
            if not set(map(api_of, rule.backends)) <= _known_backends(policy):  # it may be a misspelling
                return Scope()
            if not rule.nothing:
                parts.append(Affected(rule.backends, rule.tests or ""))
    if unmapped - documents(root, head, {path: changed[path] for path in unmapped}, policy):
        return Scope()
    # A ratio needs both of its benchmarks, and so both of their tests.
    return Scope() if parts and policy.ratio else Scope(parts)


def _known_backends(config: Config) -> set[str]:
    named = (backend for test in config.test for backend in test.backends)
    return {*map(api_of, named), *SOURCE_BACKENDS.values(), "cpu", "blas", "sycl", "musa", "cann"}


def documents(root: Path, commit: str, changed: dict[str, FileChange], config: Config) -> set[str]:
    """The changed files that are only for people to read."""
    found = {path for path, kind in changed.items() if kind != "other" and _looks_like_a_document(path)}
    has_commands = bool(config.test or config.bench)
    if not found or (has_commands and _lines(root, commit, _TEST_SETTINGS, "-i", "-E", "-e", _RUNS_PROSE)):
        return set()
    settings = _settings_files(root, config)
    names = {path: posixpath.basename(path) for path in found}
    patterns = {path: _ways_to_reach(path) for path in found}
    not_prose = [":/", *(f":(top,exclude)*{suffix}" for suffix in _PROSE)]
    words = (f"-e{word}" for word in {*names.values(), *chain.from_iterable(patterns.values())})
    for user, line in _lines(root, commit, not_prose, "-F", *words):
        if _ONLY_LISTS.search(user) or _MENTION.match(line):
            continue
        is_test = has_commands and _TEST_PATH.search(user.lower())
        is_run = is_test or user in settings or _BUILD_FILE.search(user) or _EMBEDS.search(line)
        for path in list(found):
            # All sorts of code names a README, and means some other project's.
            is_particular = changed[path] == "deleted" or not _NOTICES.fullmatch(names[path])
            is_named = names[path] in line and (is_run or is_particular)
            may_compute_names = is_run or (is_particular and user.endswith(".py"))
            if is_named or (may_compute_names and any(part in line for part in patterns[path])):
                found.remove(path)
    return found


def _ways_to_reach(path: str) -> list[str]:
    """Pieces of the code that finds a file without naming it: by its suffix, or through its folder."""
    file = PurePosixPath(path)
    by_suffix = [before + (file.suffix or file.name) for before in ("*", "}", ")", "%s", "%", '"', "'")]
    folders = _DOCUMENT_FOLDERS.intersection(file.parts)
    return [
        *by_suffix,
        *(f"{quote}{name}{end}" for name in folders for quote in "\"'" for end in (quote, "/")),
    ]


def _looks_like_a_document(path: str) -> bool:
    """Prose that lies among the sources may be data, such as a prompt."""
    file = PurePosixPath(path)
    if _NOTICES.fullmatch(file.name):
        return True
    is_filed = bool(_DOCUMENT_FOLDERS.intersection(file.parts)) and not _TEST_PATH.search(
        str(file.parent).lower()
    )
    if file.suffix.lower() in _PROSE:
        return is_filed or len(file.parts) == 1
    return is_filed and file.suffix.lower() in _PICTURES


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
