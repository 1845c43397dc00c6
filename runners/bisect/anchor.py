"""Choosing the older commit with which `gate drift` compares the main branch."""

from dataclasses import dataclass
from pathlib import Path

from gate.engine.errors import UsageError
from gate.engine.gating.policy import DriftPolicy
from gate.engine.text import counted
from gate.runners.checkout.worktrees import resolve
from gate.runners.system.git import git


@dataclass(frozen=True)
class Anchor:
    commit: str
    name: str


def anchor_of(repository: Path, head: str, policy: DriftPolicy) -> Anchor:
    """The one that is named, else the last release before the head, else an older commit."""
    if policy.anchor:
        commit = resolve(repository, policy.anchor)
        if git(repository, "merge-base", "--is-ancestor", commit, head) is None or commit == head:
            raise UsageError(f"the anchor {policy.anchor} does not come before {head[:7]}")
        return Anchor(commit, policy.anchor)
    if git(repository, "rev-parse", "--is-shallow-repository") == "true":
        raise UsageError("the clone is shallow, so its last release is not known; fetch all history and tags")
    describe = ("describe", "--tags", "--abbrev=0", f"--match={policy.tags}", f"{head}^")
    if policy.tags and (tag := git(repository, *describe)):
        return Anchor(resolve(repository, f"refs/tags/{tag}"), tag)
    listed = git(repository, "rev-list", "--first-parent", "--timestamp", head, "--") or ""
    (newest_s, _), *older = [(int(time_s), name) for time_s, name in map(str.split, listed.splitlines())]
    if not older:
        raise UsageError(f"{head[:7]} is the first commit, so there is nothing older to compare it with")
    if commit_then := next(
        (name for time_s, name in older if time_s <= newest_s - policy.days * 86400), None
    ):
        return Anchor(commit_then, f"the code of {counted(policy.days, 'day')} before")
    return Anchor(older[-1][1], "the first commit")
