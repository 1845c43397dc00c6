"""A libggml build in a suite file, for a fork that has types of its own."""

from collections.abc import Sequence
from pathlib import Path

from gate.runners.backends.ggml import suite


def declare(folder: str | Path, *, kv_cache: str | Sequence[str] = ()) -> None:
    """Declare the tests of `gate run --ggml`, and those for each `gate.block_format` declared so far.

    `folder` is a path from the project's root. `kv_cache` names the formats that attention must take too.
    """
    suite.declare(str(Path(folder).resolve()), kv_cache=[kv_cache] if isinstance(kv_cache, str) else kv_cache)
