"""Run files that outlast their workflow, under refs/gate/ in the repository itself.

Only a token with write access can change those refs, and a clone does not fetch them. Each is one commit
with no parent, whose files are named STACKS-TIME-COMMIT-WORKFLOW_RUN-DIGEST.json.gz.
"""

import gzip
import hashlib
import os
import subprocess
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from gate.engine.errors import Outage
from gate.engine.records import Run
from gate.github.actions.events import Subject

KEPT_PER_STACK = 50
ATTEMPTS = 5
_IDENTITY = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "gate"), ("EMAIL", "gate@invalid"))
}


@dataclass(frozen=True)
class Kept:
    run: Run
    workflow_run: str  # whose artifacts hold its saved cases

    @property
    def name(self) -> str:
        run = self.run
        stacks = _short(" ".join(sorted(device.stack.digest for device in run.devices)))
        time = f"{max(0, run.started_at.timestamp()):012.0f}"
        return f"{stacks}-{time}-{run.commit}-{self.workflow_run}-{run.digest[:12]}.json.gz"


@dataclass(frozen=True)
class Shelf:
    """The runs of one pull request against one base branch, of the merge queue, or of one branch."""

    folder: Path  # a clone whose origin is the repository
    ref: str

    @classmethod
    def of(cls, folder: Path, subject: Subject) -> "Shelf":
        if subject.kind == "pr" and subject.pull:
            return cls(folder, f"refs/gate/pr-{subject.pull.number}-{_short(subject.branch)}")
        suffix = f"-{_short(subject.branch)}" * (subject.kind == "branch")
        return cls(folder, f"refs/gate/{subject.kind}{suffix}")

    def read(self, commit: str = "") -> list[Kept]:
        """The runs of one commit, or of all."""
        _, files = self._fetch()
        return [
            Kept(
                Run.model_validate_json(gzip.decompress(self._git("cat-file", "blob", blob))),
                name.split("-")[3],
            )
            for name, blob in files.items()
            if commit in ("", name.split("-")[2])
        ]

    def add(self, runs: Sequence[Kept]) -> None:
        """Another workflow may add to it meanwhile, so the push holds only if the ref has not moved."""
        blobs = {one.name: self._blob(one.run) for one in runs}
        for left in reversed(range(ATTEMPTS if blobs else 0)):
            old, files = self._fetch()
            known = {name.rpartition("-")[2] for name in files}
            new = {name: blob for name, blob in blobs.items() if name.rpartition("-")[2] not in known}
            try:
                if new:
                    self._replace(old, {name: files[name] for name in _newest(files)} | new)
                return
            except Outage:
                if not left:
                    raise

    def _blob(self, run: Run) -> str:
        packed = gzip.compress(run.model_dump_json().encode(), mtime=0)
        return self._git("hash-object", "-w", "--stdin", given=packed).decode().strip()

    def _fetch(self) -> tuple[str, dict[str, str]]:
        """The ref's commit, and each file's blob."""
        if not self._git("ls-remote", "origin", self.ref):
            return "", {}
        own = f"refs/gate-fetched/{uuid.uuid4().hex}"
        self._git("fetch", "--quiet", "--no-tags", "origin", f"{self.ref}:{own}")
        commit = self._git("rev-parse", own).decode().strip()
        self._git("update-ref", "-d", own)
        rows = map(str.split, self._git("ls-tree", "--full-tree", commit).decode().splitlines())
        return commit, {name: blob for _, _, blob, name in rows}

    def _replace(self, old: str, files: dict[str, str]) -> None:
        listing = "".join(f"100644 blob {blob}\t{name}\n" for name, blob in files.items())
        tree = self._git("mktree", given=listing.encode()).decode().strip()
        commit = self._git("commit-tree", "--no-gpg-sign", "-m", "Keep run files", tree).decode().strip()
        self._git("push", "--quiet", f"--force-with-lease={self.ref}:{old}", "origin", f"{commit}:{self.ref}")

    def _git(self, *arguments: str, given: bytes = b"") -> bytes:
        env = {**os.environ, **_IDENTITY, "GIT_TERMINAL_PROMPT": "0"}
        try:
            done = subprocess.run(
                ["git", *arguments], cwd=self.folder, input=given, env=env, capture_output=True, timeout=600
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise Outage(f"git {arguments[0]} did not run to its end: {type(error).__name__}") from None
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip().partition("\n")[0]
            raise Outage(f"git {arguments[0]} failed for {self.ref}: {said}")
        return done.stdout


def _newest(names: Iterable[str]) -> list[str]:
    by_stack = groupby(sorted(names), key=lambda name: name.partition("-")[0])
    return [name for _, group in by_stack for name in list(group)[-KEPT_PER_STACK:]]


def _short(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
