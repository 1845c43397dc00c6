"""From claims to runs. A run's id follows from what was claimed, and from nothing else."""

import hashlib
import json
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from gate.engine.errors import UsageError
from gate.engine.records import FORMAT, Code, Run, TestedDevice
from gate.runners.git import git, is_off_main, repository_name, top_level
from gate.runners.importing import spellings
from gate.runners.importing.claims import ImportedFile, ImportedResults, ImportOptions, clean_name

ID_PREFIX = "reported-"
MAX_COMMIT_CHARS = 64


def as_runs(found: ImportedFile, given: ImportOptions, root: Path) -> list[Run]:
    repository = repository_name(root) if top_level(root) else ""
    date = spellings.moment(given.date) if given.date else None
    shared = {"repository": repository, "suite": found.format, "gate_version": version("gpu-kernel-gate")}

    @cache
    def code(printed: str) -> tuple[Code, str]:
        """With its name in ids, which stays the same once a hash can be resolved, but follows HEAD."""
        spelling = clean_name(printed or given.commit or "")
        name = spelling.removesuffix("-dirty")  # as `git describe` marks uncommitted changes
        is_hash = spellings.is_hash(name)
        # In someone's file, "main" or "HEAD" does not mean what it means here today.
        described = _code(root, name, f"refs/tags/{name}" if printed and not is_hash else name)
        lasting = name.lower() if is_hash else printed or described.commit or ""
        return described.model_copy(update={"dirty": name != spelling}), lasting + spelling[len(name) :]

    runs = (_run(claim, *code(claim.commit), claim.time or date, shared) for claim in found.claims)
    return list({run.id: run for run in runs}.values())


def _code(root: Path, name: str, revision: str) -> Code:
    """A commit that is not in the repository is kept as given."""
    if len(name) > MAX_COMMIT_CHARS:
        raise UsageError(f"the commit {name[:40]!r}... is longer than a hash")
    if not name:
        return Code()
    show = ("show", "--no-patch", "--no-show-signature", "--format=%H %T %cI", "--end-of-options")
    described = (git(root, *show, f"{revision}^{{commit}}", "--") or "").split()
    if len(described) != 3 or ".." in name:
        return Code(commit=spellings.commit(name))
    commit, tree, committed_at = described
    # Whoever reads the record may have no repository in which to look this up.
    event: Literal["branch", "local"] = "branch" if is_off_main(root, commit) else "local"
    return Code(commit=commit, tree=tree, committed_at=datetime.fromisoformat(committed_at), event=event)


def _run(
    claim: ImportedResults, code: Code, commit: str, time: datetime | None, shared: dict[str, str]
) -> Run:
    backend = claim.stack.backend
    device = TestedDevice(id=f"{backend}:0", uuid=clean_name(claim.uuid), stack=claim.stack)
    fields = {
        "format": FORMAT,
        "id": _id(claim, commit, time),
        "started_at": time or datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0),
        "duration_s": 0.0,
        "bundled": False,
        "profile": "",
        "seed": 0,
        "source": "reported",
        "complete": claim.complete,
        "partial": claim.partial,
        "selection": claim.selection,
        "devices": [device],
        "results": [
            one.model_copy(update={"backend": backend, "device": device.id}) for one in claim.results
        ],
        "benchmarks": [one.model_copy(update={"device": device.id}) for one in claim.benchmarks],
    }
    return Run.model_validate(dict(code) | shared | fields)


def _id(claim: ImportedResults, commit: str, time: datetime | None) -> str:
    """The same in whatever order the rows stand. A row's note names its reporter."""
    claimed = (*claim.results, *claim.benchmarks)
    rows = sorted(one.model_dump_json(exclude_defaults=True, exclude={"reporter"}) for one in claimed)
    content = [claim.stack.digest, claim.uuid, commit, time and time.isoformat(), claim.complete, rows]
    return ID_PREFIX + hashlib.sha256(json.dumps(content).encode()).hexdigest()[:32]
