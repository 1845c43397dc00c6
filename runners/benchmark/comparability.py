"""Whether two revisions were built and run in the same environment.

A flag or toolchain that the change itself sets is not a mismatch: it is part of what is measured.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from gate.runners.benchmark.measurements import describe_mismatch
from gate.runners.checkout.revision import BuiltRevision
from gate.runners.system.environment import WorkerContext
from gate.runners.system.git import git

_CHANGE_MAY_SET = ("build flags", "toolchain")
_CMAKE_CACHES = ("CMakeCache.txt", "*/CMakeCache.txt", "*/*/CMakeCache.txt")
_CMAKE_ENTRY = re.compile(r"^(\w+):(\w+)=(.*)", re.M)
_FLAGS = re.compile(r"CMAKE_(BUILD_TYPE|\w+_ARCHITECTURES|(C|CXX|CUDA|HIP)_FLAGS(_\w+)?)|(AMD)?GPU_TARGETS")
_COMPILERS = re.compile(r"CMAKE_(C|CXX|CUDA|HIP)_COMPILER")


class ComparabilityCheck:
    def __init__(self, base: BuiltRevision, head: BuiltRevision) -> None:
        self._base, self._head = base, head
        self._of_builds = self._first_mismatch(_cmake_settings(base.context), _cmake_settings(head.context))

    def mismatch(self, base: Mapping[str, str], head: Mapping[str, str]) -> str:
        """Describe a difference between the builds, or between two processes' environments. Empty if none."""
        return self._of_builds or self._first_mismatch(base, head)

    def _first_mismatch(self, base: Mapping[str, str], head: Mapping[str, str]) -> str:
        for field, before in base.items():
            after = head.get(field, before)
            unseen = field == "card UUID" and not (before and after)  # a short process can be missed
            if after != before and not unseen and not self._change_sets(field, before, after):
                return describe_mismatch(field, repr(before or "none"), repr(after or "none"))
        return ""

    def _change_sets(self, field: str, before: str, after: str) -> bool:
        """Whether the changed lines name the setting, or each flag that differs."""
        if not field.startswith(_CHANGE_MAY_SET):
            return False
        if any(map(self._diff_names, re.findall(r"\((\w+)\)", field))):
            return True
        old, new = (set(re.split(r"[\s;,]+", flags)) - {""} for flags in (before, after))
        return all(any(map(self._diff_names, _distinctive_parts(flag))) for flag in new - old or old - new)

    def _diff_names(self, word: str) -> bool:
        pattern = rf"(?:(?<![A-Za-z0-9])|(?<=-D)){re.escape(word)}(?![A-Za-z0-9])"
        return re.search(pattern, self._changed_lines, re.I) is not None

    @cached_property
    def _changed_lines(self) -> str:
        options = ("--no-ext-diff", "--no-color", "--unified=0")
        diff = git(self._head.job.project.home, "diff", *options, self._base.commit, self._head.commit)
        return "\n".join(line[1:] for line in (diff or "").split("\n") if re.match(r"[+-](?![+-]{2} )", line))


def _cmake_settings(context: WorkerContext) -> dict[str, str]:
    """The compilers, flags and options that CMake recorded in a checkout."""
    settings = {}
    for path in (path for pattern in _CMAKE_CACHES for path in sorted(context.root.glob(pattern))):
        with suppress(OSError):
            for key, type, value in _CMAKE_ENTRY.findall(path.read_text("utf-8", "replace")):
                if _COMPILERS.fullmatch(key):
                    settings[f"toolchain ({key})"] = Path(value).resolve().name
                elif _FLAGS.fullmatch(key) or (type == "BOOL" and not key.startswith("CMAKE_")):
                    settings[f"build flags ({key})"] = context.clean(value)
    return settings


def _distinctive_parts(flag: str) -> list[str]:
    """A flag's name and value, without values such as ON or 1, which occur in almost any diff."""
    parts = flag.removeprefix("-D").split("=")
    return [part for part in parts if len(part) > 2 and part.upper() not in ("OFF", "TRUE", "FALSE")]
