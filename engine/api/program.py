"""`gate.program`: a kernel in a program of any language, which implements gate's program protocol."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gate.engine.api.declaration import Limit, Override, Route
from gate.engine.api.kernel import Names, Params, caller_location, checked_name, kernel
from gate.engine.errors import UsageError
from gate.reference.block_formats import SUPERBLOCK

MAX_HANDSHAKE_S = 120  # must be less than the time that a worker gets to open a device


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
        is_relative_path = not Path(first).is_absolute() and "/" in first
        return Path(first if is_relative_path else next(scripts, first)).name


def program(
    *,
    command: Sequence[str | os.PathLike[str]],
    op: str,
    backend: str,
    name: str | None = None,
    types: Names | None = None,
    dtypes: Names | None = None,
    compute: str | None = None,
    fast_math: bool = False,
    declines: Names = (),
    operands: Names = "f32",
    accumulate: str = "f32",
    activation_block: int = SUPERBLOCK,
    overrides: Sequence[Override] = (),
    layouts: Names = "contiguous",
    needs: Names = (),
    limits: Mapping[str, Limit] | None = None,
    params: Params | None = None,
    matches: str | None = None,
    greeting_timeout_s: float = 60,
) -> None:
    """Declare a kernel that a separate program runs, in any language and on any backend.

    Declarations in one folder with the same `command`, `backend` and `greeting_timeout_s` share one process.

    - `command`: the program and its arguments, as a list. It runs without a shell, in the folder of the
      declaring file. A bare name is looked up on `PATH`.
    - `backend`: any name, such as `"rocm"`, `"metal"` or `"cpu"`.
    - `name`: the kernel's name, which is sent with each request. The default is the op's name.
    - `needs`: each must be the `architecture` or one of the `features` in the program's handshake.
      A later CUDA architecture meets `"sm_75"` too.
    - `greeting_timeout_s`: how long the program may take to send its handshake, at most 120.
    - `op`, `types`, `dtypes`, `compute`, `fast_math`, `declines`, `operands`, `accumulate`,
      `activation_block`, `overrides`, `layouts`, `limits`, `params`, `matches`: as in `gate.kernel`.
    """
    if not isinstance(greeting_timeout_s, int | float) or not 0 < greeting_timeout_s <= MAX_HANDSHAKE_S:
        raise UsageError(
            f"greeting_timeout_s is {greeting_timeout_s!r}; it must be above 0, up to {MAX_HANDSHAKE_S}"
        )
    folder = Path(caller_location()[0]).absolute().parent
    backend = checked_name("backend", backend).lower()
    declare = kernel(
        op=op,
        backend=backend,
        name=op if name is None else name,
        types=types,
        dtypes=dtypes,
        compute=compute,
        fast_math=fast_math,
        declines=declines,
        operands=operands,
        accumulate=accumulate,
        activation_block=activation_block,
        overrides=overrides,
        layouts=layouts,
        needs=needs,
        limits=limits,
        params=params,
        matches=matches,
        route=Program(backend, str(folder), float(greeting_timeout_s), _checked_command(command)).route,
    )
    declare(_in_the_program)


def _checked_command(command: object) -> tuple[str, ...]:
    given = command if isinstance(command, list | tuple) else ()
    words = tuple(os.fspath(word) if isinstance(word, os.PathLike) else word for word in given)
    if not words or not words[0] or not all(isinstance(word, str) and "\0" not in word for word in words):
        raise UsageError(
            f'command is {command!r}; it must be a list of strings, such as ["build/kernels", "--serve"]'
        )
    return words


def _in_the_program(*_: object) -> None:
    raise UsageError("a program's kernel has no Python function to call")
