"""Run files that outlast their workflow, under refs/gate/ in the repository itself.

Only a token with write access can change those refs, and a clone does not fetch them. Each is one commit
with no parent, whose files are named STACKS-TIME-COMMIT-WORKFLOW_RUN-RUNNER.DIGEST.json.gz.
"""

import gzip
import hashlib
import re
import uuid
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path

from tenacity import retry, retry_if_exception_type, stop_after_attempt

from gate.checks.evaluate import CheckTarget
from gate.engine.errors import InfrastructureError
from gate.engine.records import Run
from gate.runners.system.git import run_git

MAX_RUNS_PER_STACK = 50
MAX_PULLS = 100  # whose runs a site shows
PUSH_ATTEMPTS = 5
_IDENTITY = ("user.name=gate", "user.email=gate@invalid")


class _PushFailed(InfrastructureError):
    """Usually another workflow has moved the ref since it was fetched."""


@dataclass(frozen=True)
class StoredRun:
    run: Run
    workflow_run: str  # the id of the workflow run whose artifacts hold its saved cases
    runner: str = ""  # key_of(its label)

    @property
    def name(self) -> str:
        run = self.run
        stacks = key_of(" ".join(sorted(device.stack.digest for device in run.devices)))
        time = f"{max(0, run.started_at.timestamp()):012.0f}"
        return f"{stacks}-{time}-{run.commit}-{self.workflow_run}-{self.runner}.{run.digest[:12]}.json.gz"


@dataclass(frozen=True)
class GitRefRunStore:
    """The runs of one pull request against one base branch, of the merge queue, or of one branch."""

    folder: Path  # a clone whose origin is the repository
    ref: str

    @classmethod
    def of(cls, folder: Path, target: CheckTarget) -> "GitRefRunStore":
        if target.pr:
            return cls(folder, f"refs/gate/pr-{target.pr}-{key_of(target.branch)}")
        if target.event == "branch":
            return cls(folder, f"refs/gate/branch-{key_of(target.branch)}")
        return cls(folder, f"refs/gate/{target.event}")

    def names(self) -> list[list[str]]:
        """The parts of each file's name."""
        return [name.split("-") for name in self._fetch()[1]]

    def read(self, commit: str = "") -> list[StoredRun]:
        """The runs of one commit, or of all."""
        _, files = self._fetch()
        return [self._load(name, blob) for name, blob in files.items() if commit in ("", name.split("-")[2])]

    def _load(self, name: str, blob: str) -> StoredRun:
        *_, workflow_run, rest = name.removesuffix(".json.gz").split("-")
        try:
            run = Run.model_validate_json(gzip.decompress(self._git("cat-file", "blob", blob)))
        except (EOFError, OSError, ValueError, zlib.error):
            raise InfrastructureError(f"this version of gate cannot read {name} in {self.ref}") from None
        return StoredRun(run, workflow_run, rest.rpartition(".")[0])

    @retry(retry=retry_if_exception_type(_PushFailed), stop=stop_after_attempt(PUSH_ATTEMPTS), reraise=True)
    def add(self, runs: Sequence[StoredRun]) -> None:
        """Store new runs. The push succeeds only if no other workflow has moved the ref meanwhile."""
        if not runs:
            return
        old, files = self._fetch()
        known = {name.rpartition("-")[2] for name in files}
        new = {entry.name: entry.run for entry in runs if entry.name.rpartition("-")[2] not in known}
        if new:
            blobs = {name: self._blob(run) for name, run in new.items()}
            self._replace(old, {name: files[name] for name in _newest(files)} | blobs)

    def _blob(self, run: Run) -> str:
        packed = gzip.compress(run.model_dump_json().encode(), mtime=0)
        return self._git("hash-object", "-w", "--stdin", stdin=packed).decode().strip()

    def _fetch(self) -> tuple[str, dict[str, str]]:
        """The ref's commit, and each file's blob."""
        if not self._git("ls-remote", "origin", self.ref):
            return "", {}
        temporary = f"refs/gate-fetched/{uuid.uuid4().hex}"
        self._git("fetch", "--quiet", "--no-tags", "origin", f"{self.ref}:{temporary}")
        commit = self._git("rev-parse", temporary).decode().strip()
        self._git("update-ref", "-d", temporary)
        return commit, self._files(commit)

    def _files(self, commit: str) -> dict[str, str]:
        rows = map(str.split, self._git("ls-tree", "--full-tree", commit).decode().splitlines())
        return {name: blob for _, _, blob, name in rows}

    def read_fetched(self, commit: str) -> list[StoredRun]:
        """The runs in one of the ref's commits, which the clone has already."""
        return [self._load(name, blob) for name, blob in self._files(commit).items()]

    def _replace(self, old: str, files: dict[str, str]) -> None:
        listing = "".join(f"100644 blob {blob}\t{name}\n" for name, blob in files.items())
        tree = self._git("mktree", stdin=listing.encode()).decode().strip()
        commit = self._git("commit-tree", "--no-gpg-sign", "-m", "Keep run files", tree).decode().strip()
        if_unmoved = f"--force-with-lease={self.ref}:{old}"
        try:
            self._git("push", "--quiet", if_unmoved, "origin", f"{commit}:{self.ref}")
        except InfrastructureError as error:
            raise _PushFailed(str(error)) from None

    def _git(self, *arguments: str, stdin: bytes = b"") -> bytes:
        return run_git(self.folder, *arguments, config=_IDENTITY, stdin=stdin, timeout_s=600)


def store(clone: Path, target: CheckTarget, runs: Sequence[StoredRun]) -> None:
    of_commit = [entry for entry in runs if entry.run.commit == target.commit]
    if target.pr:
        _failures(clone, target).add([entry for entry in of_commit if entry.run.failed])
    GitRefRunStore.of(clone, target).add(of_commit)


def load(clone: Path, target: CheckTarget) -> list[StoredRun]:
    failures = _failures(clone, target).read() if target.pr else []
    return [*failures, *GitRefRunStore.of(clone, target).read(target.commit)]


def _failures(clone: Path, target: CheckTarget) -> GitRefRunStore:
    """Failing runs are also stored by commit, so that a new pull request for it does not erase them."""
    return GitRefRunStore(clone, f"refs/gate/failed-{target.commit}-{key_of(target.branch)}")


def newest_commit(clone: Path, target: CheckTarget) -> str | None:
    """The last commit of the target's branch that was tested."""
    names = GitRefRunStore.of(clone, target).names()
    return max(names, key=lambda parts: parts[1])[2] if names else None


def calibrations(clone: Path) -> GitRefRunStore:
    return GitRefRunStore(clone, "refs/gate/calibration")


def drifts(clone: Path) -> GitRefRunStore:
    return GitRefRunStore(clone, "refs/gate/drift")


def for_pages(clone: Path) -> Iterator[StoredRun]:
    """The runs of main, of its drift checks and of the newest pull requests. One fetch brings them all."""
    git = partial(run_git, clone, timeout_s=600)
    wanted = ("refs/gate/main", drifts(clone).ref, "refs/gate/pr-*")
    refs = [line.split()[1] for line in git("ls-remote", "origin", *wanted).decode().splitlines()]
    numbers = {
        ref: int(match[1]) for ref in refs if (match := re.fullmatch(r"refs/gate/pr-(\d{1,9})-\w+", ref))
    }
    chosen = [ref for ref in refs if ref in wanted] + sorted(numbers, key=numbers.__getitem__)[-MAX_PULLS:]
    copies = {ref: f"refs/gate-fetched/{uuid.uuid4().hex}" for ref in chosen}
    if copies:
        git("fetch", "--quiet", "--no-tags", "origin", *(f"{ref}:{copy}" for ref, copy in copies.items()))
    commits = {ref: git("rev-parse", copy).decode().strip() for ref, copy in copies.items()}
    git("update-ref", "--stdin", stdin="".join(f"delete {copy}\n" for copy in copies.values()).encode())
    for ref, commit in commits.items():
        yield from GitRefRunStore(clone, ref).read_fetched(commit)


def margins(clone: Path) -> dict[str, dict[str, float]]:
    """The calibrated margins by card and benchmark, from the newest calibration of each."""
    by_card: dict[str, dict[str, float]] = {}
    for run in sorted((entry.run for entry in calibrations(clone).read()), key=lambda run: run.started_at):
        for benchmark in run.benchmarks:
            if benchmark.verdict == "same" and benchmark.margin:
                card = run.stack_of(benchmark).card
                by_card.setdefault(card, {})[benchmark.name] = round(benchmark.margin, 5)
    return by_card


def _newest(names: Iterable[str]) -> list[str]:
    by_stack = groupby(sorted(names), key=lambda name: name.partition("-")[0])
    return [name for _, group in by_stack for name in list(group)[-MAX_RUNS_PER_STACK:]]


def key_of(text: str) -> str:
    """A short hash, which stands for a label or a branch in the name of a file or a ref."""
    return hashlib.sha256(text.encode()).hexdigest()[:8]
