"""What every record shares."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, field_validator

from gate.engine.masking import masked_within

Outcome = Literal[
    "pass", "fail", "crash", "timeout", "flaky", "known_failure", "unsupported", "skipped", "error"
]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
FAILING: frozenset[Outcome] = frozenset({"fail", "crash", "timeout", "flaky"})
JUDGED: frozenset[Outcome] = FAILING | {"pass", "known_failure"}  # the test ran, and has a result
BUILD = "build"  # the test, or the backend, under which a project's build is filed


class Record(BaseModel):
    """Its text holds no URL's password, even if it is read from a file or a database that does."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    _masked = field_validator("*")(masked_within)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """pydantic runs no validator on an update."""
        return super().model_copy(update=masked_within(dict(update or {})), deep=deep)

    @property
    def digest(self) -> str:
        """A hash of the content. Fields at their default are left out, so adding one changes no hash."""
        content = self.model_dump(mode="json", exclude_defaults=True)
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
