"""Cargo can be set to build every project in one folder, where the head would overwrite the base."""

import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from gate.engine.errors import InfrastructureError
from gate.runners.git import git_fields

SHARED = "GATE_SHARED_CARGO_FOLDERS"
_VARIABLES = {"target-dir": "CARGO_TARGET_DIR", "build-dir": "CARGO_BUILD_BUILD_DIR"}


def variables(checkout: Path, root: Path, env: Mapping[str, str]) -> dict[str, str]:
    """If a setting leads out of this side's folder, cargo builds in `target` under the project's root."""
    settings = [(name, Path(env[name])) for name in _VARIABLES.values() if name in env]
    settings += _configured(checkout, env)
    shared = [
        (name, folder)
        for name, folder in settings
        if not (root / folder).resolve().is_relative_to(checkout.parent)
    ]
    if not shared:
        return {}
    own = {name: str(root / "target") for name, _ in shared}
    return own | {SHARED: "\n".join(str(folder) for _, folder in shared)}


def refuse_shared(command: str, variables: Mapping[str, str]) -> None:
    """What is in such a folder belongs to neither side."""
    for folder in variables.get(SHARED, "").splitlines():
        if folder in command:
            raise InfrastructureError(
                f"a command names cargo's shared folder {Path(folder).name}; use $CARGO_TARGET_DIR"
            )


def _configured(checkout: Path, env: Mapping[str, str]) -> Iterator[tuple[str, Path]]:
    committed = git_fields(checkout, "ls-files", "-z", "--", "*.cargo/config", "*.cargo/config.toml")
    folders = [(checkout / name).parent for name in committed]
    folders += [parent / ".cargo" for parent in checkout.parents]
    folders.append(Path(env.get("CARGO_HOME") or Path.home() / ".cargo"))
    for file in (folder / name for folder in folders for name in ("config", "config.toml")):
        with suppress(OSError, ValueError, TypeError, AttributeError):  # cargo reports a bad file itself
            build = tomllib.loads(file.read_text(encoding="utf-8-sig")).get("build", {})
            for key in _VARIABLES.keys() & build.keys():
                yield _VARIABLES[key], file.parent.parent / build[key]
