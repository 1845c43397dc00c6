"""Phrases that messages share."""

from collections.abc import Sequence

# The starter's one working kernel. It is none of the project's, and its name says so wherever it shows.
SOFTWARE_NOTE = "A software device runs on the CPU, and says nothing about any card."
PLACEHOLDER = "placeholder_not_your_kernel"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def listed(names: Sequence[str], *, most: int = 8) -> str:
    """As in "a, b and c"."""
    names = [*names[: most - 1], f"{len(names) - most + 1:,} more"] if len(names) > most else names
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
