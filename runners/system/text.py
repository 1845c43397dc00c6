"""Reading the text files that people save. A file that only gate or GitHub writes is UTF-8."""

from pathlib import Path

from charset_normalizer import from_bytes

_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]  # any bytes are valid Latin-1


def decode(data: bytes) -> str:
    """UTF-8, UTF-16 or Excel's Windows-1252, with any line endings."""
    # With so small a sample, the first encoding that decodes all of it wins. Judging how plausible the text
    # looks would misread valid UTF-8 such as "Intel® Arc™".
    best = from_bytes(data, steps=1, chunk_size=1, threshold=100, cp_isolation=_ENCODINGS).best()
    return str(best).replace("\r\n", "\n").replace("\r", "\n")


def read_source(path: Path) -> str:
    return decode(path.read_bytes())
