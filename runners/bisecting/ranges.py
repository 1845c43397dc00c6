"""The commits that a bisection searches, as git has them."""

from pathlib import Path

from gate.engine.bisection.graph import CommitGraph
from gate.engine.errors import UsageError
from gate.runners.checkouts.worktrees import resolve
from gate.runners.git import git

MAX_COMMITS = 10_000


def graph_between(repository: Path, good: str, bad: str, *, first_parent: bool = False) -> CommitGraph:
    old, new = resolve(repository, good), resolve(repository, bad)
    if old == new:
        raise UsageError(f"--good and --bad are the same commit, {old[:10]}")
    if not (base := git(repository, "merge-base", old, new)):
        raise UsageError(f"{good} and {bad} share no history here; if the clone is shallow, fetch more of it")
    if base == new:
        raise UsageError(f"--bad {bad} is older than --good {good}; are the two swapped?")
    walk = ["--topo-order", f"--max-count={MAX_COMMITS + 1}", *["--first-parent"] * first_parent]
    listed = git(repository, "rev-list", "--parents", *walk, new, f"^{old}", "--")
    if not listed:
        raise UsageError(f"git cannot list the commits from {good} to {bad}")
    rows = [line.split() for line in reversed(listed.split("\n"))]
    if len(rows) > MAX_COMMITS:
        raise UsageError(
            f"more than {MAX_COMMITS:,} commits lie between {good} and {bad}; "
            "name a newer --good, or try --first-parent"
        )
    return CommitGraph(old, {commit: parents[:1] if first_parent else parents for commit, *parents in rows})


def subjects(repository: Path, graph: CommitGraph) -> dict[str, str]:
    listed = git(repository, "rev-list", "--format=%H %s", graph.bad, f"^{graph.good}", "--") or ""
    return dict(line.partition(" ")[::2] for line in listed.split("\n"))
