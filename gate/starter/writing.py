"""Putting the starter's files in place."""

import os
from pathlib import Path

from gate.engine.errors import UsageError
from gate.runners.config import read_config
from gate.runners.git import main_names, top_level
from gate.runners.project import CONFIG_FILE, SUITE_FILE
from gate.starter.rendering import render
from gate.starter.survey import Survey, survey

WORKFLOW_FILE = ".github/workflows/gate.yml"
REQUEST_FILE = ".github/workflows/gate-request.yml"
RUNNER_FILE = ".github/workflows/gate-runner.yml"
_WORKFLOWS = {WORKFLOW_FILE: "workflow.yml", REQUEST_FILE: "request.yml", RUNNER_FILE: "runner.yml"}
# The outputs of `gate plan` that a runner's jobs need.
_PLANNED = ["test", "head", "base", "fork", "cards", "main", "group", "calibrate", "margins"]


def write_starter(root: Path, *, force: bool) -> str:
    """Return what to tell the user."""
    root = root.resolve()
    top = (top_level(root) or root).resolve()  # GitHub reads workflows only there
    found = survey(root)
    keeps_config = not force and os.path.lexists(root / CONFIG_FILE)
    needs_ggml_option = found.ggml and keeps_config and not read_config(root / CONFIG_FILE).ggml
    files = {
        root / CONFIG_FILE: render("gate.toml", found),
        root / SUITE_FILE: render("gate_suite.py", found),
        **_workflows(found, root, top, needs_ggml_option=needs_ggml_option),
    }
    has_suite = os.path.lexists(root / SUITE_FILE)
    if found.ggml or (keeps_config and not has_suite and _has_own_tests(root)):
        del files[root / SUITE_FILE]  # a placeholder would only add a pass that means nothing
    kept = [path for path in files if not force and os.path.lexists(path)]
    written = [path for path in files if path not in kept]
    if not written:
        raise UsageError(f"{', '.join(_names(kept, root))} are already there; --force overwrites them")
    for path in written:
        _write(path, files[path], root)
    return render(
        "next_steps.txt",
        found,
        written=_names(written, root),
        kept=_names(kept, root),
        below_the_top=root != top,
        needs_ggml_option=needs_ggml_option,
        shadows_a_suite=found.ggml and has_suite and not keeps_config,
        wrote_suite=root / SUITE_FILE in written,
        wrote_config=root / CONFIG_FILE in written,
        wrote_workflow=top / WORKFLOW_FILE in written,
    )


def _workflows(found: Survey, root: Path, top: Path, *, needs_ggml_option: bool) -> dict[Path, str]:
    folder = os.path.relpath(root, top)
    values = {
        "folder": folder,
        "prefix": "" if root == top else f"{folder}/",
        "branches": main_names(top),
        "planned": _PLANNED,
        "needs_ggml_option": needs_ggml_option,
    }
    return {top / name: render(template, found, **values) for name, template in _WORKFLOWS.items()}


def _has_own_tests(root: Path) -> bool:
    config = read_config(root / CONFIG_FILE)
    return bool(config.suite or config.ggml or config.test)


def _names(paths: list[Path], root: Path) -> list[str]:
    return [os.path.relpath(path, root) for path in paths]


def _write(path: Path, text: str, root: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink():  # replace the link, and not the file that it leads to
            path.unlink()
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {os.path.relpath(path, root)}: {error.strerror}") from None
