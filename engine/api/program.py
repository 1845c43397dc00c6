"""`gate.program`: a kernel that lives in a program of any language. docs/programs.md has the protocol."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gate.engine.api.declaration import Limit, Override, Route
from gate.engine.api.kernel import Names, calling_place, checked_name, kernel
from gate.engine.errors import UsageError
from gate.reference.block_formats import SUPERBLOCK

MAX_GREETING_S = 120  # a worker's own time to open a device must outlast it


@dataclass(frozen=True)
class Program:
    """How to start a program. Kernels that agree on all of this share one process."""

    backend: str
    folder: str  # where it runs
    greeting_timeout_s: float
    command: tuple[str, ...]

    @property
    def route(self) -> Route:
        return Route("program", (self.backend, self.folder, str(self.greeting_timeout_s), *self.command))

    @classmethod
    def of(cls, target: Sequence[str]) -> Self:
        backend, folder, greeting_timeout_s, *command = target
        return cls(backend, folder, float(greeting_timeout_s), tuple(command))

    @property
    def name(self) -> str:
        """The file's name; for an interpreter, that of its script."""
        first, *rest = self.command
        scripts = (word for word in rest[:1] if os.path.isfile(Path(self.folder, word)))  # noqa: PTH113
        own = not Path(first).is_absolute() and "/" in first
        return Path(first if own else next(scripts, first)).name


def program(
    *,
    command: Sequence[str | os.PathLike[str]],
    op: str,
    backend: str,
    name: str | None = None,
    types: Names | None = None,
    operands: Names = "f32",
    accumulate: str = "f32",
    activation_block: int = SUPERBLOCK,
    overrides: Sequence[Override] = (),
    layouts: Names = "contiguous",
    needs: Names = (),
    limits: Mapping[str, Limit] | None = None,
    params: Mapping[str, Sequence[int | float | str] | int | float | str] | None = None,
    matches: str | None = None,
    greeting_timeout_s: float = 60,
) -> None:
    """Declare a kernel that `command` serves. It runs, without a shell, in the declaring file's folder.

    `name` is the op's unless given. The other keywords are those of `gate.kernel`.
    """
    if not isinstance(greeting_timeout_s, int | float) or not 0 < greeting_timeout_s <= MAX_GREETING_S:
        raise UsageError(
            f"greeting_timeout_s is {greeting_timeout_s!r}; it must be above 0, up to {MAX_GREETING_S}"
        )
    folder = Path(calling_place()[0]).absolute().parent
    backend = checked_name("backend", backend).lower()
    declare = kernel(
        op=op,
        backend=backend,
        name=op if name is None else name,
        types=types,
        operands=operands,
        accumulate=accumulate,
        activation_block=activation_block,
        overrides=overrides,
        layouts=layouts,
        needs=needs,
        limits=limits,
        params=params,
        matches=matches,
        route=Program(backend, str(folder), float(greeting_timeout_s), _words(command)).route,
    )
    declare(_in_the_program)


def _words(command: object) -> tuple[str, ...]:
    given = command if isinstance(command, list | tuple) else ()
    words = tuple(os.fspath(word) if isinstance(word, os.PathLike) else word for word in given)
    if not words or not words[0] or not all(isinstance(word, str) and "\0" not in word for word in words):
        raise UsageError(
            f'command is {command!r}; it must be a list of strings, such as ["build/kernels", "--serve"]'
        )
    return words


def _in_the_program(*_: object) -> None:
    raise UsageError("a program's kernel has no Python function to call")
