"""What one checkout has compiled, so that its many fresh processes compile each thing once."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

FOLDER_VARIABLE = "GATE_COMPILED"


def kept(source: Path, settings: tuple[object, ...], compile_it: Callable[[], bytes]) -> bytes:
    """Only a temporary checkout keeps anything, since only its headers are sure not to change."""
    if not (folder := os.environ.get(FOLDER_VARIABLE)):
        return compile_it()
    path = Path(folder, hashlib.sha256(repr((source, source.read_bytes(), settings)).encode()).hexdigest())
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        (partial := path.with_suffix(f".{os.getpid()}")).write_bytes(compile_it())
        partial.replace(path)
    return path.read_bytes()
