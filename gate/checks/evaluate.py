"""A commit's check: what it is about, the policy that applies, and its verdict.

The verdict itself comes from engine/gating/decide.py. The policy is read from the base branch, and never
from the change under test.
"""

import posixpath
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from gate.engine.errors import UsageError
from gate.engine.gating.decide import CheckState, Decision, PendingJob, RunnerStatus, decide
from gate.engine.gating.policy import CardRequirement, Policy
from gate.engine.records import Gap, Stack
from gate.github.client import GitHub
from gate.github.models import QueueEntry
from gate.runners.config.load import parse_config
from gate.runners.config.schema import Config
from gate.runners.system.text import decode

_BEST_FIRST: tuple[CheckState, ...] = ("success", "pending", "no_answer", "failure", "approval")


@dataclass(frozen=True)
class CheckTarget:
    """The commit that a check is about. This comes from GitHub, and never from a run file."""

    repository: str
    event: Literal["pr", "queue", "main", "branch"]
    commit: str
    branch: str  # the one that was pushed, or that the change is for
    pr: int | None = None  # of a pull request's head, and not of a merge queue's commit
    fork: bool = False  # it holds code from a fork

    @property
    def is_change(self) -> bool:
        """Whether it is compared with the tip of its branch."""
        return self.event in ("pr", "queue")

    @property
    def needs_approval(self) -> bool:
        """A merge queue's commit needs none, since only someone with write access can queue one."""
        return self.event == "pr" and self.fork


def with_those_ahead(entry: QueueEntry, queue: Iterable[QueueEntry]) -> list[QueueEntry]:
    """A merge queue's entry and those ahead of it. Its pass can merge them, so it covers them all."""
    left = {other.head: other for other in queue if other.head != entry.head}
    group = [entry]
    while ahead := left.pop(group[-1].base, None):
        group.append(ahead)
    return group


def policy_of(config: Config, folder: str) -> Policy:
    return Policy(
        folder=folder,
        required=[CardRequirement(**card.model_dump()) for card in config.cards.required],
        optional_backends=config.cards.optional_backends,
        wanted=config.cards.wanted,
        cards=config.compare.cards,
        settings_digest=config.policy_digest,
        reporting=config.reporting,
    )


@lru_cache(maxsize=256)
def policy_at(github: GitHub, repository: str, commit: str, path: str) -> Policy:
    """Read the gate.toml at `path`, from the top of the repository. Without the file, the defaults apply."""
    folder = posixpath.dirname(path)
    try:
        return policy_of(parse_config(decode(github.file(repository, path, commit) or b"")), folder)
    except UsageError as error:
        return Policy(folder=folder, problems=[f"the policy at {commit[:7]} cannot be read: {error}"])


def evaluate(
    target: CheckTarget,
    policy: Policy,
    runners: Sequence[RunnerStatus],
    *,
    approved: bool,
    accepted: Sequence[str] = (),
    other_bases: Collection[str] = (),
    problems: Sequence[Gap] = (),
    offered: Sequence[Sequence[Stack]] = (),
) -> Decision:
    """No run counts for a fork's commit until it is `approved`. The `offered` cards then show as waiting."""
    if target.needs_approval and not approved:
        jobs = [PendingJob("approval", stacks) for stacks in (*offered, ())]
        runners = [RunnerStatus("", "optional", jobs=jobs)]
    return decide(
        target.commit,
        policy,
        runners,
        is_change=target.is_change,
        accepted=accepted,
        other_bases=other_bases,
        problems=problems,
    )


def defers_to_others(target: CheckTarget, state: CheckState, sharing: Collection[CheckTarget]) -> bool:
    """Whether this target must leave the commit's check to the other targets that share the commit.

    Anyone can open a pull request from a fork with someone else's commit. Until it is approved, it may set
    the check only if all the others are from forks too, and are for other branches.
    """
    others = (other for other in sharing if other != target)
    return state == "approval" and any(not other.fork or other.branch == target.branch for other in others)


def worst_target(states: dict[CheckTarget, CheckState]) -> CheckTarget:
    """The target with the worst verdict. A commit has one check, even if several pull requests share it."""

    def rank(target: CheckTarget) -> tuple[bool, bool, int]:
        state = states[target]
        return not defers_to_others(target, state, states), target.event != "main", _BEST_FIRST.index(state)

    return max(states, key=rank)


def note_on_sharing(target: CheckTarget, decider: CheckTarget) -> list[str]:
    if decider == target or not decider.pr:
        return []
    return [f"Pull request {decider.pr} has the same commit, so the check shows its verdict."]
