"""How a server is set up. `gate serve` fills this from its options and the environment."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import quote


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    repositories: tuple[str, ...] = ()  # as owner/name
    folders: Mapping[str, str] = field(default_factory=dict)  # of projects not at the top, by repository
    public_url: str = ""  # where readers reach the pages, with no slash at the end
    webhook_secret: str = field(default="", repr=False)
    profile: Literal["smoke", "full"] = "smoke"
    poll_s: float = 60.0  # between two looks at a repository
    lease_s: float = 120.0  # that a runner, or the replica that talks to GitHub, may stay silent
    queue_s: float = 24 * 3600.0  # that a job may wait for its card
    job_s: float = 6 * 3600.0  # that one attempt may take
    attempts: int = 3
    write_gap_s: float = 1.0  # between two writes to GitHub
    forget_s: float = 7 * 24 * 3600.0  # after which a silent runner's cards get no more jobs

    @property
    def tick_s(self) -> float:
        """How long the background work rests when it has nothing to do."""
        return min(0.5, self.poll_s / 4, self.lease_s / 8)

    def folder_of(self, repository: str) -> str:
        return next((one for name, one in self.folders.items() if name.lower() == repository.lower()), "")

    def page(self, repository: str, kind: str, name: str) -> str:
        """The address of a commit's, a run's or a case's page, if readers can reach any."""
        return self.public_url and f"{self.public_url}/r/{repository}/{kind}/{quote(name, safe='')}"
