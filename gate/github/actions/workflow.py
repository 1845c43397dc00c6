"""What a step of a workflow is given, and how it answers."""

import json
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import sleep
from typing import TypeVar

from gate.engine.errors import InfrastructureError, UsageError
from gate.github import limits
from gate.github.client import GitHub
from gate.github.credentials import from_environment
from gate.github.errors import RateLimited, Transient

T = TypeVar("T")
FIRST_PAUSE_S = 1.0
MAX_TRIES = 8


@dataclass(frozen=True)
class Workflow:
    environ: Mapping[str, str]

    def github(self) -> GitHub:
        if not (credentials := from_environment(self.environ)):
            ways = "GITHUB_TOKEN, GATE_GITHUB_TOKEN, or GATE_GITHUB_APP_ID and GATE_GITHUB_APP_KEY"
            raise UsageError(f"there is no GitHub credential; set {ways}")
        return GitHub(credentials, api_url=self.environ.get("GITHUB_API_URL") or limits.API_URL)

    @property
    def run_id(self) -> str:
        return given if (given := self.environ.get("GITHUB_RUN_ID", "")).isdecimal() else ""

    def page(self, repository: str, run_id: str) -> str:
        server = self.environ.get("GITHUB_SERVER_URL", "")
        return f"{server}/{repository}/actions/runs/{run_id}" if server and run_id else ""

    def append(self, variable: str, text: str) -> None:
        """To the file that GITHUB_OUTPUT or GITHUB_STEP_SUMMARY names."""
        if path := self.environ.get(variable):
            try:
                with Path(path).open("a", encoding="utf-8") as file:
                    file.write(text)
            except OSError as error:
                raise InfrastructureError(f"cannot write to {variable}: {error.strerror}") from None


def runner_labels(lists: Sequence[str]) -> list[str]:
    """Each list is JSON, as a workflow's matrix takes it. A label becomes part of a file's name."""
    labels: list[str] = []
    for text in filter(str.strip, lists):
        try:
            found = json.loads(text)
        except (ValueError, RecursionError):
            found = None
        if not isinstance(found, list) or not all(
            isinstance(label, str) and re.fullmatch(r"\w[\w .+-]*", label) for label in found
        ):
            raise UsageError(
                f'the runners are {text[:200]!r}; list one label for each, as in ["rtx-3090", "v100"]'
            )
        labels += found
    return labels


class Retry:
    """Waits for GitHub, up to a total. A wait that would pass it is not begun."""

    def __init__(self, total_s: float) -> None:
        self._left_s = total_s

    def __call__(self, action: Callable[[], T]) -> T:
        for tries in range(MAX_TRIES - 1):
            try:
                return action()
            except (RateLimited, Transient) as error:
                pause_s = max(FIRST_PAUSE_S * 2**tries, getattr(error, "retry_after_s", 0))
                if pause_s > self._left_s:
                    raise InfrastructureError(
                        f"{error}; waiting {pause_s:.0f} s more would pass the limit of --wait"
                    ) from None
                print(f"gate: {error}; trying again in {pause_s:.0f} s", file=sys.stderr)
                self._left_s -= pause_s
                sleep(pause_s)
        return action()
