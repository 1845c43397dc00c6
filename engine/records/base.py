"""What every record shares."""

import hashlib
import json
from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict

Outcome = Literal[
    "pass", "fail", "crash", "timeout", "flaky", "known_failure", "unsupported", "skipped", "error"
]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
FAILING: frozenset[Outcome] = frozenset({"fail", "crash", "timeout", "flaky"})
JUDGED: frozenset[Outcome] = FAILING | {"pass", "known_failure"}  # the test ran, and has a result
BUILD = "build"  # the test, or the backend, under which a project's build is filed


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @property
    def digest(self) -> str:
        """A hash of the content. Fields at their default are left out, so adding one changes no hash."""
        content = self.model_dump(mode="json", exclude_defaults=True)
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
