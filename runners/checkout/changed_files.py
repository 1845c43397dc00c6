"""From the files that a change touches to what it can affect. In doubt, that is everything."""

from collections.abc import Sequence
from pathlib import Path

from gate.engine.gating.scope import Affected, Scope
from gate.engine.hardware.devices import api_of
from gate.runners.checkout.documents import FileChange, documents, settings_paths
from gate.runners.config.project import SOURCE_BACKENDS
from gate.runners.config.schema import Config
from gate.runners.system.git import run_git

_BY_MODES: dict[tuple[str, ...], FileChange] = {
    ("100644", "100644"): "edited",
    ("000000", "100644"): "added",
    ("100644", "000000"): "deleted",
}


def changed_files(root: Path, base: str, head: str, patterns: Sequence[str] = ()) -> dict[str, FileChange]:
    """By its path from the top of the repository. `patterns` are globs from `root`, and `!` excludes one."""
    globs = [f":(glob,exclude){p[1:]}" if p.startswith("!") else f":(glob){p}" for p in patterns]
    options = ("-r", "-z", "--raw", "--no-renames", "--no-relative", "--ignore-submodules=none")
    output = run_git(root, "diff", *options, base, head, "--", *globs)
    fields = output.decode(errors="surrogateescape").split("\0")[:-1]
    modes = (tuple(status[1:].split()[:2]) for status in fields[::2])
    return {path: _BY_MODES.get(mode, "other") for path, mode in zip(fields[1::2], modes, strict=True)}


def scope_of(root: Path, base: str, head: str, policy: Config) -> Scope:
    changed = changed_files(root, base, head)
    settings = settings_paths(root, policy)
    if not changed or changed.keys() & settings:
        return Scope()
    parts, unmapped = [], set(changed)
    for rule in policy.affects:
        if matched := changed_files(root, base, head, rule.paths):
            unmapped -= matched.keys()
            if not set(map(api_of, rule.backends)) <= _known_backends(policy):  # it may be a misspelling
                return Scope()
            if not rule.nothing:
                parts.append(Affected(rule.backends, rule.tests or ""))
    if unmapped - documents(root, head, {path: changed[path] for path in unmapped}, policy):
        return Scope()
    # A ratio needs both of its benchmarks, and so both of their tests.
    return Scope() if parts and policy.ratio else Scope(parts)


def _known_backends(config: Config) -> set[str]:
    named = (backend for test in config.test for backend in test.backends)
    return {*map(api_of, named), *SOURCE_BACKENDS.values(), "cpu", "blas", "sycl", "musa", "cann"}
