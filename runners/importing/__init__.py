"""Turning files into runs. What other programs and people report is marked as reported."""

from gate.runners.importing.claims import Given
from gate.runners.importing.files import Imported, Refused, read_file, read_input

__all__ = ["Given", "Imported", "Refused", "read_file", "read_input"]
