"""Reading text files as people save them."""

import codecs
from pathlib import Path


def decode(data: bytes) -> str:
    """UTF-8, or UTF-16 with its byte order mark, with any line endings."""
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return (
        data.decode("utf-16" if utf16 else "utf-8-sig", errors="replace")
        .replace("\r\n", "\n")
        .replace("\r", "\n")
    )


def read_source(path: Path) -> str:
    return decode(path.read_bytes())
