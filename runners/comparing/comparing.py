"""A comparison from start to end: check out, build and test both sides, time them, and make the record."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial

from gate.engine.acceptance import accepting
from gate.engine.errors import Interrupted, Outage, UsageError
from gate.engine.records import FAILING, Run
from gate.engine.records.changes import CALIBRATION_ID, Change, Comparison
from gate.engine.records.timings import DECIDED
from gate.engine.selection import matcher
from gate.engine.timing.cells import Sweeps
from gate.runners.checkouts.sides import check_out, filed_under, has_file, settings_files
from gate.runners.checkouts.worktrees import Scratch, repository_of, scratch_for
from gate.runners.comparing import compiling
from gate.runners.comparing.correctness import Correctness
from gate.runners.comparing.coupling import Coupling
from gate.runners.comparing.references import References
from gate.runners.comparing.request import Request, read_policy
from gate.runners.comparing.speed import Speed, Timing
from gate.runners.comparing.testing import Tested, test_side
from gate.runners.config import Config
from gate.runners.git import git
from gate.runners.jobs import Observer
from gate.runners.process import Workplace
from gate.runners.timing import kernels
from gate.runners.timing.planning import with_private_locks
from gate.runners.timing.results import sweeps_of
from gate.runners.timing.settings import EVERY_KERNEL


def compare(request: Request, workplace: Workplace, observer: Observer) -> Run:
    """The head's run, with the base's inside it."""
    for expression in (request.selection, *request.accepted):  # bad usage is reported before a long build
        matcher(expression)
    began = datetime.now(UTC), time.monotonic()
    with scratch_for(repository_of(request.origin.root)) as scratch, ExitStack() as owned:
        run = _Comparing(request, scratch, owned, workplace, observer).run()
    run = accepting(run, request.accepted)
    return run.model_copy(
        update={"started_at": began[0], "duration_s": round(time.monotonic() - began[1], 2)}
    )


@dataclass
class _Comparing:
    request: Request
    scratch: Scratch
    owned: ExitStack
    workplace: Workplace
    observer: Observer
    policy: Config = field(default_factory=Config)
    notes: list[str] = field(default_factory=list)

    def run(self) -> Run:
        self._read_policy()
        base = self._test("base", self.request.commits.base, None)
        if not base.run.complete:
            raise Outage("interrupted before the head was tested")
        references = References(base, self.request, self.owned)
        head = self._test("head", self.request.commits.head, references)
        changes: list[Change] = []
        speed, complete = Speed(), False
        with suppress(Interrupted):
            if head.run.complete:
                results, changes = Correctness(base, head, references, self.observer).compare()
                head = replace(head, run=head.run.model_copy(update={"results": results}))
                speed = self._time(base, head, references, changes)
                # A compile check may run the project's build again, so it comes after the timing.
                base, head = self._compiled(base), self._compiled(head)
                complete = not self.workplace.stop.is_set()
        return self._record(base, head, changes, speed, complete=complete)

    def _read_policy(self) -> None:
        try:
            self.policy = read_policy(self.request, self.scratch.folder / "policy")
        except UsageError as error:
            self.notes.append(f"The base branch's policy cannot be read, so the defaults apply: {error}")
        self.workplace = replace(self.workplace, extra_env=(*self.workplace.extra_env, *self.policy.env))
        commits, origin = self.request.commits, self.request.origin
        if commits.base != commits.policy:
            self.notes.append(f"The base is the merge base with {commits.policy[:7]}.")
        if borrowed := self._borrowed():
            self.notes.append(f"Neither commit has {' or '.join(borrowed)}, so both took the working tree's.")
        elif git(origin.root, "rev-parse", "HEAD") == commits.head and git(
            origin.root, "status", "-s", "-uno"
        ):
            self.notes.append("Uncommitted changes in the working tree are no part of this comparison.")

    def _borrowed(self) -> list[str]:
        """Never a file that one side has: a fault in it would seem to be on both."""
        origin, commits = self.request.origin, self.request.commits
        both = (commits.base, commits.head)
        return [
            name for name in settings_files(origin) if not any(has_file(origin, one, name) for one in both)
        ]

    def _test(self, name: str, commit: str, references: References | None) -> Tested:
        request = self.request
        self.observer.note(f"{name}: {commit[:7]}")
        side = check_out(
            self.scratch, request.origin, commit, name, self.workplace, borrowed=self._borrowed()
        )
        tested = test_side(
            side,
            request,
            self.policy,
            self.observer,
            sweeps=self._sweeps,
            references=references.of_base if references else None,
        )
        self.owned.callback(tested.end_workers)
        return tested

    def _sweeps(self, own: Config) -> Sweeps | None:
        """A change may add to the base branch's sweeps, but not take from them."""
        wanted = [*(self.policy.sweep or [EVERY_KERNEL]), *own.sweep]
        return Sweeps(wanted, thorough=self.request.profile.full) if self.request.timed else None

    def _time(self, base: Tested, head: Tested, references: References, changes: list[Change]) -> Speed:
        if head.failed_build or not self.request.timed:
            return Speed()
        effort = kernels.THOROUGH if self.request.profile.full else kernels.SMOKE
        private = partial(with_private_locks, folder=str(self.scratch.folder / "locks"))
        coupling = Coupling(base, head, references, changes, effort, private)
        coupling.add_kernels()
        coupling.add_commands()
        coupling.add_controls(self.workplace, self.owned)
        base.end_workers()
        head.end_workers()
        return Timing(coupling, self.request, self.policy, self.workplace, self.observer).run()

    def _compiled(self, tested: Tested) -> Tested:
        compilations = compiling.compilations(tested, self.policy, self.observer)
        return replace(tested, run=tested.run.model_copy(update={"compilations": compilations}))

    def _record(
        self, base: Tested, head: Tested, changes: list[Change], speed: Speed, *, complete: bool
    ) -> Run:
        request, compiled = self.request, (base.run.compilations, head.run.compilations)
        changes = [*changes, *speed.changes, *compiling.changes(*compiled)]
        comparison = Comparison(
            base_commit=request.commits.base,
            policy_commit=request.commits.policy * (request.commits.policy != request.commits.base),
            calibration=request.calibration,
            changes=changes,
            sweeps=sweeps_of(speed.benchmarks),
            ratios=speed.ratios,
            resources=compiling.resources(*compiled),
            conditions=speed.conditions,
            notes=[*self.notes, *_notes(base, head), *speed.notes],
            gaps=list(dict.fromkeys([*_gaps(base, head, changes, speed), *speed.gaps])) if complete else [],
        )
        devices = {device.id: device for device in (*speed.devices, *head.run.devices)}
        added = {
            "id": CALIBRATION_ID * request.calibration + head.run.id,
            "complete": complete,
            "untested": [one for one in head.run.untested if one.tests or not _is_timed(one.backend, speed)],
            "devices": sorted(devices.values(), key=lambda device: device not in head.run.devices),
            "benchmarks": speed.benchmarks,
            "comparison": comparison,
            "base": filed_under(base.run, request.origin),
        }
        return filed_under(head.run, request.origin, pr=True).model_copy(update=added)


def _is_timed(backend: str, speed: Speed) -> bool:
    """A backend that was asked for may have only benchmarks."""
    decided = (cell for cell in speed.benchmarks if cell.verdict in DECIDED and not cell.control)
    return any(cell.device.startswith(f"{backend}:") for cell in decided)


def _notes(base: Tested, head: Tested) -> Iterator[str]:
    if base.failed_build in FAILING:
        cause = (base.run.results[0].reason or "").partition("\n")[0]
        yield f"The base does not build, so the head is judged alone: {cause}"
    commands = [{one.name: one.command for one in side.job.project.config.bench} for side in (base, head)]
    for name, command in commands[1].items():
        if commands[0].get(name, command) != command:
            yield f"The change edits the command of the benchmark {name}, and each side ran its own."
    for reason in dict.fromkeys(one.reason for one in head.run.compilations if one.status == "error"):
        yield f"Some compile checks could not run here: {reason}"


def _gaps(base: Tested, head: Tested, changes: list[Change], speed: Speed) -> Iterator[str]:
    if base.failed_build == "error":
        yield f"the base could not be tested: {base.run.results[0].reason}"
    yield from (f"{c.test} is undecided: {c.reason}" for c in changes if c.kind == "undecided")
    if head.failed_build:
        return
    yield from (f"nothing passes on {place}" for place in _without_a_pass(head.run))
    timed = any(cell.verdict in DECIDED and not cell.control for cell in speed.benchmarks)
    if not (
        head.run.judged or timed or speed.gaps or any(ratio.verdict == "inside" for ratio in speed.ratios)
    ):
        configured = head.job.suite or head.job.project.config.test or head.job.project.config.bench
        yield "nothing was tested" + ": the head has no suite, [[test]] or [[bench]]" * (not configured)


def _without_a_pass(run: Run) -> list[str]:
    """Each device that only fails, and each backend that runs nothing on any of its devices."""
    passing = [result for result in run.results if result.outcome == "pass"]
    failing = {result.device for result in run.judged} - {result.device for result in passing}
    judging = {result.backend for result in run.judged}
    return sorted(failing | {result.backend for result in run.results if result.backend not in judging})
