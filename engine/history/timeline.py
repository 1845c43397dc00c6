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
    """What the repository here knows, which may be nothing."""

    repository: str = ""
    commits: dict[str, Commit] = field(default_factory=dict)  # parents before their children
    tips: list[str] = field(default_factory=list)  # of the main branch: here, and on the remote


@dataclass(eq=False, slots=True)
class Revision:
    """One state of the code. Two runs tested the same code if they share a point."""

    project: str
    bundled: str
    commit: str | None
    line: str  # empty for the main branch
    time_s: float
    rank: int = 0  # in the order of all points
    depth: int | None = None  # the commits that lead up to it, where git knows
    ancestors: int = 0  # a bit for the rank of each point that git says it contains
    aliases: set[str] = field(default_factory=set)  # the commits that runs named

    def follows(self, earlier: "Revision") -> bool:
        if self.depth is not None and earlier.depth is not None:
            return self is not earlier and bool(self.ancestors >> earlier.rank & 1)
        return self.rank > earlier.rank

    def is_at(self, prefix: str) -> bool:
        """A reported commit may be shorter than the one asked for."""
        return any(commit.startswith(prefix) or prefix.startswith(commit) for commit in self.aliases)


class Seen(NamedTuple):
    revision: CodeSummary
    first_run_s: float
    last_run_s: float


def place_in_time(revisions: Mapping[int, Seen], ancestry: Ancestry, project: str) -> dict[int, Revision]:
    """By ancestry where git knows it, else by time, else by the keys, which give the order of storage."""
    placer = _Placer([seen.revision for seen in revisions.values()], ancestry, project)
    points = {number: placer.point(revisions[number]) for number in sorted(revisions)}
    distinct = list(dict.fromkeys(points.values()))
    order = {commit: index for index, commit in enumerate(ancestry.commits)}
    _order_versions([point for point in distinct if point.bundled])
    distinct.sort(key=lambda p: (p.time_s, _version(p), order.get(p.commit or "", len(order))))
    for rank, point in enumerate(distinct):
        point.rank = rank
    _trace([p for p in distinct if p.commit in order and p.line != UNCOMMITTED], ancestry)
    return points


class _Placer:
    def __init__(self, revisions: list[CodeSummary], ancestry: Ancestry, project: str) -> None:
        self._ancestry, self._project = ancestry, project
        named = {revision.commit.lower() for revision in revisions if revision.commit}
        spellings = sorted({*ancestry.commits, *named})
        self._hashes = {commit: _longest(commit, spellings) for commit in named}
        self._merged = _reached(ancestry, first_parents=False)
        self._states = _reached(ancestry, first_parents=True)
        self._times = _times(ancestry)
        self._points: dict[object, Revision] = {}
        self._lines = {self._full(r): _line(r) for r in revisions if r.commit and _line(r)}
        # Which commit of the main branch has each tree.
        on_main = [r for r in revisions if r.tree and not (r.edits or r.bundled) and self._is_main(r)]
        on_main.sort(key=lambda r: (r.committed_at.timestamp() if r.committed_at else 0, r.commit))
        self._landed = {(self._project_of(r), r.tree): self._full(r) for r in on_main}
        self._landed |= {
            (project, commit.tree): name for name, commit in ancestry.commits.items() if name in self._states
        }

    def point(self, seen: Seen) -> Revision:
        revision = seen.revision
        project, commit = self._project_of(revision), self._full(revision)
        if revision.bundled:
            found = Revision("", revision.bundled, None, "", seen.first_run_s)
        elif commit is None or revision.edits:  # an edit may be undone, which makes old code the newest
            in_git = commit or self._ancestry.commits
            line = UNCOMMITTED if revision.edits and in_git else _line(revision)
            found = Revision(project, "", commit, line, seen.last_run_s)
        else:
            found = self._committed(revision, project, commit, seen.first_run_s)
        point = self._points.setdefault(
            found.bundled or (project, found.commit, revision.edits, revision.day), found
        )
        point.line, point.time_s = min(point.line, found.line), min(point.time_s, found.time_s)
        point.aliases |= {name for name in (commit, found.commit) if name}
        return point

    def _committed(self, revision: CodeSummary, project: str, commit: str, first_run_s: float) -> Revision:
        time_s = revision.committed_at.timestamp() if revision.committed_at else first_run_s
        known = self._ancestry.commits.get(commit)
        if self._is_main(revision):
            line = ""
        elif landed := self._landed.get((project, known.tree if known else revision.tree)):
            commit, line, time_s = landed, "", float("inf")  # git, or the run on main, has the time
        else:
            line = self._line_of(revision) or "not on main"
        return Revision(project, "", commit, line, self._times.get(commit, time_s))

    def _is_main(self, revision: CodeSummary) -> bool:
        commit = self._full(revision)
        if commit not in self._ancestry.commits or not self._ancestry.tips:
            return not self._line_of(revision)
        return commit in (self._states if self._line_of(revision) else self._merged)

    def _line_of(self, revision: CodeSummary) -> str:
        """An import, or a run on a detached HEAD, names no branch. It follows its commit's other runs."""
        if revision.event == "local":
            return _line(revision) or self._lines.get(self._full(revision), "")
        return _line(revision)

    def _project_of(self, revision: CodeSummary) -> str:
        """A fork's results are ours if its commit is."""
        ours = not revision.repository or self._full(revision) in self._ancestry.commits
        return self._project if ours else revision.repository

    def _full(self, revision: CodeSummary) -> str | None:
        return self._hashes[revision.commit.lower()] if revision.commit else None


def _longest(commit: str, spellings: list[str]) -> str:
    """The one longer hash that a short one stands for, else the commit as it was given."""
    start = end = bisect_left(spellings, commit)
    while end < len(spellings) and spellings[end].startswith(commit):
        end += 1
    longest = spellings[end - 1]
    is_hash = len(commit) >= 7 and re.fullmatch("[0-9a-f]+", longest)
    return longest if is_hash and all(map(longest.startswith, spellings[start:end])) else commit


def _line(revision: CodeSummary) -> str:
    if revision.pr is not None or revision.event == "pr":
        return "a PR" if revision.pr is None else f"PR {revision.pr}"
    return f"branch {revision.branch or ''}".strip() if revision.event == "branch" else ""


def _reached(ancestry: Ancestry, *, first_parents: bool) -> set[str]:
    """By first parents, the states that the main branch has been in. Otherwise, all that it has merged."""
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


def _version(point: Revision) -> tuple[int, ...]:
    return parse_version(point.bundled) or ()


def _order_versions(points: Iterable[Revision]) -> None:
    """A volunteer's old gate does not become the newest by being run last."""
    earliest_s = float("inf")
    for point in sorted(points, key=lambda point: (_version(point), point.time_s), reverse=True):
        point.time_s = earliest_s = min(earliest_s, point.time_s)


def _trace(points: Iterable[Revision], ancestry: Ancestry) -> None:
    recorded = {point.commit: point for point in points}
    traced: dict[str, tuple[int, int]] = {}
    for name, commit in ancestry.commits.items():
        depth = ancestors = 0
        for parent_depth, inherited in (traced[parent] for parent in commit.parents if parent in traced):
            depth, ancestors = depth or parent_depth + 1, ancestors | inherited if ancestors else inherited
        if point := recorded.get(name):
            ancestors |= 1 << point.rank
            point.depth, point.ancestors = depth, ancestors
        traced[name] = depth, ancestors
