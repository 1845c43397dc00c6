"""Which of a project's tests one job runs: those that a change can affect, and its shard of them."""

import re
import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from gate.engine.errors import UsageError
from gate.engine.hardware.devices import api_of
from gate.engine.selection import matcher, words_in

MAX_SHARDS = 256


@dataclass(frozen=True)
class Affected:
    """The kernels that a -k expression selects, on some backends. Either may be empty, for all."""

    backends: Sequence[str] = ()
    tests: str = ""

    def has_backend(self, backend: str) -> bool:
        return not self.backends or api_of(backend) in map(api_of, self.backends)


@dataclass(frozen=True)
class Scope:
    """What a change can affect. With no parts, that is nothing."""

    parts: Sequence[Affected] = (Affected(),)

    @property
    def is_everything(self) -> bool:
        return any(not (part.backends or part.tests) for part in self.parts)

    def checked(self, tests: Collection[str]) -> "Scope":
        """Everything, if a part or one of its words selects no test, as after a misspelling or a new name."""
        expressions = (each for part in self.parts for each in (part.tests, *words_in(part.tests)))
        return self if all(any(map(matcher(expression), tests)) for expression in expressions) else Scope()

    def has_kernel(self, test: str, backend: str) -> bool:
        return any(part.has_backend(backend) and matcher(part.tests)(test) for part in self.parts)

    def has_command(self, backends: Sequence[str]) -> bool:
        """A command that names no backend may use any. Its tests have no names until it has run."""
        return any(not backends or any(map(part.has_backend, backends)) for part in self.parts)


@dataclass(frozen=True)
class Shard:
    """One of `count` jobs that share a suite. A name lands in the same one on every machine and commit."""

    number: int = 1
    count: int = 1

    @classmethod
    def parse(cls, text: str) -> "Shard":
        match = re.fullmatch(r"\s*(\d{1,4})\s*/\s*(\d{1,4})\s*", text or "1/1")
        if not (match and 1 <= int(match[1]) <= int(match[2]) <= MAX_SHARDS):
            raise UsageError(f"--shard or GATE_SHARD is {text!r}; write it as 2/4, with at most {MAX_SHARDS}")
        return cls(int(match[1]), int(match[2]))

    def has(self, name: str) -> bool:
        return zlib.crc32(name.encode()) % self.count == self.number - 1

    def has_kernel(self, op: str, type: str) -> bool:
        """The kernels of one op and type stay together, since they share references."""
        return self.has(f"{op} {type}")
