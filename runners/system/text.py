"""Reading text files as people save them."""

import codecs
from pathlib import Path


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", errors="replace"), error.end


codecs.register_error("gate.windows-1252", _as_windows_1252)


def decode(data: bytes) -> str:
    """UTF-8, UTF-16 with its byte order mark, or Excel's Windows-1252, with any line endings."""
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16", "replace") if utf16 else data.decode("utf-8-sig", "gate.windows-1252")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_source(path: Path) -> str:
    return decode(path.read_bytes())
