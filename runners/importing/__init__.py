"""Turning files into runs. What other programs and people report is marked as reported."""

from gate.runners.importing.claims import ImportOptions
from gate.runners.importing.files import Imported, ImportRefused, read_file, read_input

__all__ = ["ImportOptions", "ImportRefused", "Imported", "read_file", "read_input"]
