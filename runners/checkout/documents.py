"""Telling the files that only people read from the prose that code may read. In doubt, a file is code."""

import os
import posixpath
import re
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Literal

from gate.runners.config.project import CONFIG_FILE, SUITE_FILE
from gate.runners.config.schema import Config
from gate.runners.system.git import GitRefused, grep, project_folder, run_git

FileChange = Literal["edited", "added", "deleted", "other"]  # a link, a program or a submodule is "other"

_PROSE = (".md", ".markdown", ".rst", ".adoc")
_PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp")
_DOCUMENT_FOLDERS = {"doc", "docs", "media", ".github"}
_NOTICES = re.compile(
    r"(?:README|LICEN[CS]E|COPYING|NOTICE|AUTHORS|CHANGELOG|CONTRIBUTING|CODEOWNERS)(?:-\w+)?(?:\.(?:txt|md|rst))?"
)
_BUILD_FILE = re.compile(
    r"(?:^|/)(?:(?:GNU)?[Mm]akefile|CMakeLists\.txt|build\.rs|meson\.build|[^/]*\.(?:mk|cmake))$"
)
_SCRIPT = re.compile(
    r"\.(?:py|sh|bash|pl|rb|lua|awk|[cm]?js|ps1|bat)$|(?:^|/)(?:bin|scripts?|tools|ci)/[^./]+$"
)
_IMPORTS = re.compile(r"^\s*(?:from|import) |\s-m ")
# Lines and files that only point a reader to a document.
_MENTION = re.compile(r"\s*(?:#(?!\s*(?:include|embed|!?\[))|//|/\*|\*(?:\s|$)|<!--)")
_URL = re.compile(r"https?://[^\s\"']*")
_ONLY_LISTS = re.compile(r"(?:^|/)(?:\.git\w*|CODEOWNERS|mkdocs\.ya?ml)(?:/|$)")
_TEST_PATH = re.compile(
    r"(?<![a-z])(?:tests?|testdata|conftest|bench\w*|fixtures?|goldens?|snapshots?)(?![a-z])"
)
# These turn prose into code, or into tests.
_EMBEDS = re.compile(r"#\s*(?:include|embed)|incbin|configure_file|file\((?:READ|STRINGS)")
_RUNS_PROSE = r"doctest[-_]glob|sybil|mktestdocs|phmdoctest|pytest[-_](markdown|codeblocks|examples)"
_TEST_SETTINGS = [f":(top)*{end}" for end in (".toml", ".ini", ".cfg", "requirements*.txt", "conftest.py")]


def documents(root: Path, commit: str, changed: dict[str, FileChange], config: Config) -> set[str]:
    """The changed files that are only for people to read."""
    try:
        return _unread(root, commit, changed, config)
    except GitRefused:
        return set()


def _unread(root: Path, commit: str, changed: dict[str, FileChange], config: Config) -> set[str]:
    found = {path for path, kind in changed.items() if kind != "other" and looks_like_a_document(path)}
    has_commands = bool(config.test or config.bench)
    if not found or (has_commands and _lines(root, commit, _TEST_SETTINGS, "-i", "-E", "-e", _RUNS_PROSE)):
        return set()
    ways = {path: re.compile(_ways_to_reach(path)) for path in found}
    files = list(map(PurePosixPath, found))
    folders = _DOCUMENT_FOLDERS.intersection(part for file in files for part in file.parts)
    words = (f"-e{word}" for word in folders | {"CARGO_PKG_README", *(f.suffix[1:] or f.name for f in files)})
    not_prose = [":/", *(f":(top,exclude)*{suffix}" for suffix in _PROSE)]
    scripts = cache(partial(_scripts, root, commit, config))
    for user, line in _code_lines(root, commit, not_prose, "-F", "-w", *words):
        # Rust keeps tests among its sources, and runs the examples in any README that it includes.
        is_test = user.endswith(".rs") or (has_commands and _TEST_PATH.search(user.lower()))
        for path in [path for path in found if ways[path].search(line)]:
            # All sorts of code names a README, and means some other project's.
            is_particular = changed[path] == "deleted" or not _NOTICES.fullmatch(posixpath.basename(path))
            if is_particular or is_test or _EMBEDS.search(line) or user in scripts():
                found.remove(path)
    return found


def _scripts(root: Path, commit: str, config: Config) -> set[str]:
    """gate.toml, the suite and the build files, with each script that they name or import, and so on."""
    listed = os.fsdecode(run_git(root, "ls-tree", "-r", "-z", "--full-tree", "--name-only", commit)).split(
        "\0"
    )
    by_word: dict[str, set[str]] = {}
    for file in map(PurePosixPath, filter(_SCRIPT.search, listed)):
        by_word.setdefault(file.name, set()).add(str(file))
        if file.suffix == ".py":
            module = file.parent.name if file.stem in ("__init__", "__main__") else file.stem
            by_word.setdefault(f"import {module}", set()).add(str(file))
    builds = set(filter(_BUILD_FILE.search, listed))
    latest = settings_paths(root, config)
    # The build files of tests and examples name many scripts, which only a command can run.
    aside = {path for path in builds if _TEST_PATH.search(path) or path.startswith("examples/")}
    latest |= builds if config.test or config.bench or project_folder(root) else builds - aside
    found = latest | builds
    while latest:
        words = set[str]()
        for _, line in _code_lines(root, commit, [f":(top,literal){path}" for path in latest], "-e", "."):
            words.update(re.findall(r"[\w.+-]+", line))
            if _IMPORTS.search(line):
                words.update(f"import {name}" for name in re.findall(r"\w+", line))
        latest = {path for word in words for path in by_word.get(word, ())} - found
        found = found | latest
    return found


def _ways_to_reach(path: str) -> str:
    """A regular expression for the code that finds a file: by its name, its suffix or its folder."""
    file = PurePosixPath(path)
    ending = re.escape(file.suffix or file.name)
    ways = [re.escape(file.name), rf"""(?:[*}})%"'`]|[%$]\w+){ending}\b"""]
    if file.stem == "README":
        ways.append("CARGO_PKG_README")
    if file.suffix:
        ways.append(rf"""["']{re.escape(file.suffix[1:])}["']""")
    for folder in map(re.escape, _DOCUMENT_FOLDERS.intersection(file.parts)):
        ways += [
            rf"""["'](?:\S*/)?{folder}["'/]""",
            rf"\b{folder}/[\w/.-]*[*${{%]",
            rf"\b(?:find|ls|cd|cp|grep|tar)\b.* (?:\S*/)?{folder}\b",
        ]
    return "|".join(ways)


def looks_like_a_document(path: str) -> bool:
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


def _code_lines(root: Path, commit: str, paths: Sequence[str], *pattern: str) -> list[tuple[str, str]]:
    lines = _lines(root, commit, paths, *pattern)
    code = ((file, line) for file, line in lines if not (_ONLY_LISTS.search(file) or _MENTION.match(line)))
    return [(file, _URL.sub("", line)) for file, line in code]


def _lines(root: Path, commit: str, paths: Sequence[str], *pattern: str) -> list[tuple[str, str]]:
    """Each line that matches, with its file."""
    options = ("-z", "-I", "--full-name", "--no-color", "--no-line-number", "--no-column")
    listed = grep(root, *options, *pattern, commit, "--", *paths)
    return re.findall(r"^[^:]*:([^\0]*)\0(.*)", listed, re.M)


def settings_paths(root: Path, config: Config) -> set[str]:
    folder = project_folder(root)
    return {
        posixpath.normpath(posixpath.join(folder, name)) for name in (CONFIG_FILE, config.suite or SUITE_FILE)
    }
