"""`gate.ggml.declare`: testing a libggml build from a suite file, for a fork that has types of its own."""

from collections.abc import Sequence
from pathlib import Path

from gate.runners.backends.ggml import suite


def declare(folder: str | Path, *, kv_cache: str | Sequence[str] = ()) -> None:
    """Declare the tests of `gate run --ggml`, and more for each `gate.block_format` declared so far.

    Each such format gets `dequantize`, `matmul` and `moe` tests. Its name must be the one that
    `ggml_type_name` gives, and the build must pack it in blocks of the same size.

    - `folder`: the build folder or install prefix of libggml, as a path from the project's root.
    - `kv_cache`: the formats that get an `attention` test too.
    """
    suite.declare(str(Path(folder).resolve()), kv_cache=[kv_cache] if isinstance(kv_cache, str) else kv_cache)
