"""The commit that a check is about. GitHub says what it is, and never a run file."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from gate.github.items import QueueEntry


@dataclass(frozen=True)
class CheckTarget:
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
    """The last entry's pass can merge the whole group, so it answers for all of these."""
    left, group = {one.head: one for one in queue if one.head != entry.head}, [entry]
    while ahead := left.pop(group[-1].base, None):
        group.append(ahead)
    return group
