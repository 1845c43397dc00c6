"""Whether two sides were built and run alike. Flags that the change itself sets are part of it."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gate.runners.git import git
from gate.runners.process import WorkerContext
from gate.runners.text import read_source

_MAY_BE_THE_CHANGE = ("build flags", "toolchain")
_CACHES = ("CMakeCache.txt", "*/CMakeCache.txt", "*/*/CMakeCache.txt")
_ENTRY = re.compile(r"^(\w+):(\w+)=(.*)", re.M)
_FLAGS = re.compile(r"CMAKE_(BUILD_TYPE|\w+_ARCHITECTURES|(C|CXX|CUDA|HIP)_FLAGS(_\w+)?)|(AMD)?GPU_TARGETS")
_COMPILERS = re.compile(r"CMAKE_(C|CXX|CUDA|HIP)_COMPILER")

BuildEnvironment = Mapping[str, str]


def of_build(context: WorkerContext) -> dict[str, str]:
    """What CMake recorded in a checkout: its compilers, its flags and its switches."""
    facts = {}
    for path in (path for pattern in _CACHES for path in sorted(context.root.glob(pattern))):
        with suppress(OSError):
            for key, type, value in _ENTRY.findall(read_source(path)):
                if _COMPILERS.fullmatch(key):
                    facts[f"toolchain ({key})"] = Path(value).resolve().name
                elif _FLAGS.fullmatch(key) or (type == "BOOL" and not key.startswith("CMAKE_")):
                    facts[f"build flags ({key})"] = context.clean(value)
    return facts


@dataclass(frozen=True)
class ComparabilityCheck:
    repository: Path
    base: str
    head: str

    def unlike(self, base: BuildEnvironment, head: BuildEnvironment) -> str:
        """The first difference that the change does not explain, in words; else nothing."""
        for field in (field for field in base if head.get(field, base[field]) != base[field]):
            before, after = base[field], head[field]
            unseen = field == "card UUID" and not (before and after)  # a short process can be missed
            if not unseen and not (field.startswith(_MAY_BE_THE_CHANGE) and self._sets(field, before, after)):
                return f"unlike {field}: {before or 'none'!r} on the base, {after or 'none'!r} on the head"
        return ""

    def _sets(self, field: str, before: str, after: str) -> bool:
        """Whether the changed lines name the setting, or each flag that is new."""
        old, new = (set(re.split(r"[\s;,]+", flags)) - {""} for flags in (before, after))
        flags = new - old or old - new
        return any(map(self._names, re.findall(r"\((\w+)\)", field))) or all(
            any(map(self._names, _telling_parts(flag))) for flag in flags
        )

    def _names(self, word: str) -> bool:
        pattern = rf"(?:(?<![A-Za-z0-9])|(?<=-D)){re.escape(word)}(?![A-Za-z0-9])"
        return re.search(pattern, self._changed_lines, re.I) is not None

    @cached_property
    def _changed_lines(self) -> str:
        diff = git(
            self.repository, "diff", "--no-ext-diff", "--no-color", "--unified=0", self.base, self.head
        )
        return "\n".join(line[1:] for line in (diff or "").split("\n") if re.match(r"[+-](?![+-]{2} )", line))


def _telling_parts(flag: str) -> list[str]:
    """A value such as ON or 1 stands in almost any diff."""
    parts = flag.removeprefix("-D").split("=")
    return [part for part in parts if len(part) > 2 and part.upper() not in ("OFF", "TRUE", "FALSE")]
