"""Putting the recorded code in order, and telling the main branch from the rest."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gate.engine.hardware.devices import parse_version
from gate.engine.history.summary import CodeSummary

UNCOMMITTED = "uncommitted changes"


@dataclass(frozen=True, slots=True)
class Commit:
    tree: str
    time_s: float
    parents: list[str]


@dataclass(frozen=True)
class Ancestry:
    """A repository's git history, from a clone or from the server. Without either, it is empty."""

    repository: str = ""
    commits: dict[str, Commit] = field(default_factory=dict)  # parents before their children
    tips: list[str] = field(default_factory=list)  # of the main branch: here, and on the remote
    pulls: dict[str, int] = field(default_factory=dict)  # the pull request of each commit that has headed one


@dataclass(eq=False, slots=True)
class Revision:
    """One state of the code. Two runs tested the same code if they share a revision."""

    project: str
    bundled: str
    commit: str | None
    line: str  # empty for the main branch; else such as "PR 27"
    time_s: float
    rank: int = 0  # in the order of all revisions
    depth: int | None = None  # the commits that lead up to it, where git knows
    ancestors: int = 0  # a bit for the rank of each revision that git says it contains
    aliases: set[str] = field(default_factory=set)  # the commits that runs named

    def follows(self, earlier: "Revision") -> bool:
        if self.depth is not None and earlier.depth is not None:
            return self is not earlier and bool(self.ancestors >> earlier.rank & 1)
        return self.rank > earlier.rank

    def is_at(self, prefix: str) -> bool:
        """A reported commit may be shorter than the one asked for."""
        return any(commit.startswith(prefix) or prefix.startswith(commit) for commit in self.aliases)


class SeenCode(NamedTuple):
    code: CodeSummary
    first_run_s: float
    last_run_s: float


def order_revisions(
    codes: Mapping[int, SeenCode], ancestry: Ancestry, project: str, *, first_rank: int = 0
) -> dict[int, Revision]:
    """The revision of each key. Ranks go by git ancestry, else by time, else by key (storage order)."""
    resolver = _Resolver([seen.code for seen in codes.values()], ancestry, project)
    revisions = {number: resolver.revision(codes[number]) for number in sorted(codes)}
    distinct = list(dict.fromkeys(revisions.values()))
    order = {commit: index for index, commit in enumerate(ancestry.commits)}
    _order_versions([revision for revision in distinct if revision.bundled])
    distinct.sort(key=lambda r: (r.time_s, _version(r), order.get(r.commit or "", len(order))))
    for rank, revision in enumerate(distinct, first_rank):
        revision.rank = rank
    _trace_ancestry([r for r in distinct if r.commit in order and r.line != UNCOMMITTED], ancestry)
    return revisions


class _Resolver:
    """Finds the revision that a run tested, and whether it is on the main branch."""

    def __init__(self, codes: list[CodeSummary], ancestry: Ancestry, project: str) -> None:
        self._ancestry, self._project = ancestry, project
        named = {code.commit.lower() for code in codes if code.commit}
        spellings = sorted({*ancestry.commits, *ancestry.pulls, *named})
        self._hashes = {commit: _longest(commit, spellings) for commit in named}
        self._merged = _reached(ancestry, first_parents=False)
        self._main_line = _reached(ancestry, first_parents=True)
        self._times = _times(ancestry)
        self._revisions: dict[object, Revision] = {}
        self._lines = {self._full(c): _line(c) for c in codes if c.commit and _line(c)}
        self._lines.update((commit, f"PR {number}") for commit, number in ancestry.pulls.items())
        # Which commit of the main branch has each tree.
        on_main = [c for c in codes if c.tree and not (c.edits or c.bundled) and self._is_main(c)]
        on_main.sort(key=lambda c: (c.committed_at.timestamp() if c.committed_at else 0, c.commit))
        self._landed = {(self._project_of(c), c.tree): self._full(c) for c in on_main}
        for name, commit in ancestry.commits.items():
            if name in self._main_line:
                self._landed[project, commit.tree] = name

    def revision(self, seen: SeenCode) -> Revision:
        code = seen.code
        project, commit = self._project_of(code), self._full(code)
        if code.bundled:
            candidate = Revision("", code.bundled, None, "", seen.first_run_s)
        elif commit is None or code.edits:  # an edit may be undone, which makes old code the newest
            in_git = commit or self._ancestry.commits
            line = UNCOMMITTED if code.edits and in_git else _line(code)
            candidate = Revision(project, "", commit, line, seen.last_run_s)
        else:
            candidate = self._committed(code, project, commit, seen.first_run_s)
        key = candidate.bundled or (project, candidate.commit, code.edits, code.day)
        revision = self._revisions.setdefault(key, candidate)
        revision.line = min(revision.line, candidate.line)
        revision.time_s = min(revision.time_s, candidate.time_s)
        revision.aliases |= {name for name in (commit, candidate.commit) if name}
        return revision

    def _committed(self, code: CodeSummary, project: str, commit: str, first_run_s: float) -> Revision:
        time_s = code.committed_at.timestamp() if code.committed_at else first_run_s
        known = self._ancestry.commits.get(commit)
        if self._is_main(code):
            line = ""
        elif landed := self._landed.get((project, known.tree if known else code.tree)):
            commit, line, time_s = landed, "", float("inf")  # git, or the run on main, has the time
        else:
            line = self._line_of(code) or "not on main"
        return Revision(project, "", commit, line, self._times.get(commit, time_s))

    def _is_main(self, code: CodeSummary) -> bool:
        commit = self._full(code)
        if commit not in self._ancestry.commits or not self._ancestry.tips:
            return not self._line_of(code)
        return commit in (self._main_line if self._line_of(code) else self._merged)

    def _line_of(self, code: CodeSummary) -> str:
        """An import, or a run on a detached HEAD, names no branch. It follows its commit's other runs."""
        if code.event == "local":
            return _line(code) or self._lines.get(self._full(code), "")
        return _line(code)

    def _project_of(self, code: CodeSummary) -> str:
        """A fork's run counts for this project if this repository has its commit."""
        ours = (
            code.repository.lower() in ("", self._project.lower())
            or self._full(code) in self._ancestry.commits
        )
        return self._project if ours else code.repository

    def _full(self, code: CodeSummary) -> str | None:
        return self._hashes[code.commit.lower()] if code.commit else None


def _longest(commit: str, spellings: list[str]) -> str:
    """The one longer hash that a short one stands for, else the commit as it was given."""
    start = end = bisect_left(spellings, commit)
    while end < len(spellings) and spellings[end].startswith(commit):
        end += 1
    longest = spellings[end - 1]
    is_hash = len(commit) >= 7 and re.fullmatch("[0-9a-f]+", longest)
    return longest if is_hash and all(map(longest.startswith, spellings[start:end])) else commit


def _line(code: CodeSummary) -> str:
    if code.pr is not None or code.event == "pr":
        return "a PR" if code.pr is None else f"PR {code.pr}"
    return f"branch {code.branch or ''}".strip() if code.event == "branch" else ""


def _reached(ancestry: Ancestry, *, first_parents: bool) -> set[str]:
    """The commits that the main branch has merged or, with `first_parents`, has pointed at."""
    reached = set(ancestry.tips)
    for name, commit in reversed(ancestry.commits.items()):
        if name in reached:
            reached.update(commit.parents[:1] if first_parents else commit.parents)
    return reached


def _times(ancestry: Ancestry) -> dict[str, float]:
    """Commit times, moved forward where a clock put a commit before its parent."""
    times: dict[str, float] = {}
    for name, commit in ancestry.commits.items():
        times[name] = max([commit.time_s, *(times.get(parent, 0) for parent in commit.parents)])
    return times


def _version(revision: Revision) -> tuple[int, ...]:
    return parse_version(revision.bundled) or ()


def _order_versions(revisions: Iterable[Revision]) -> None:
    """Order the bundled kernels by gate's version, even where an old version ran last."""
    earliest_s = float("inf")
    for revision in sorted(revisions, key=lambda r: (_version(r), r.time_s), reverse=True):
        revision.time_s = earliest_s = min(earliest_s, revision.time_s)


def _trace_ancestry(revisions: Iterable[Revision], ancestry: Ancestry) -> None:
    """Set each revision's `depth` and `ancestors`."""
    recorded = {revision.commit: revision for revision in revisions}
    traced: dict[str, tuple[int, int]] = {}
    for name, commit in ancestry.commits.items():
        depth = ancestors = 0
        for parent_depth, inherited in (traced[parent] for parent in commit.parents if parent in traced):
            depth = depth or parent_depth + 1  # along first parents
            ancestors = ancestors | inherited if ancestors else inherited  # shares one large int
        if revision := recorded.get(name):
            ancestors |= 1 << revision.rank
            revision.depth, revision.ancestors = depth, ancestors
        traced[name] = depth, ancestors
