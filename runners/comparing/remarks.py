"""What a reader should know of a comparison, and why it may not vouch for the change."""

from collections.abc import Iterator

from gate.engine.records import FAILING, Run
from gate.engine.records.changes import Change
from gate.engine.records.timings import DECIDED
from gate.engine.timing.cells import flaws
from gate.runners.comparing.request import Request
from gate.runners.comparing.speed import Speed
from gate.runners.comparing.testing import Tested
from gate.runners.config import Config
from gate.runners.git import git

UNCOMMITTED = "Uncommitted changes in the working tree are no part of this comparison."


def on_commits(request: Request, borrowed: list[str]) -> Iterator[str]:
    commits, root = request.commits, request.origin.root
    if commits.base == commits.head and not request.calibration:
        yield "Base and head are the same commit."
    elif commits.base != commits.head == git(root, "merge-base", commits.base, commits.head):
        yield "The head is older than the base, so this shows what going back would do."
    if commits.base != commits.policy:
        yield f"The base is the merge base with {commits.policy[:7]}."
    if borrowed:
        yield f"Neither commit has {' or '.join(borrowed)}, so both took the working tree's."
    elif git(root, "rev-parse", "HEAD") == commits.head and git(root, "status", "-s", "-uno"):
        yield UNCOMMITTED


def on_sides(base: Tested, head: Tested, policy: Config) -> Iterator[str]:
    if base.failed_build in FAILING:
        cause = (base.run.results[0].reason or "").partition("\n")[0]
        yield f"The base does not build, so the head is judged alone: {cause}"
    if not head.failed_build and head.job.project.config.compare != policy.compare:
        yield "The base branch's [compare] settings apply. The head's count once they are merged."
    if head.run.judged_only_the_placeholder:
        yield "Only the placeholder from `gate init` was tested, which is none of your kernels."
    commands = [{one.name: one.command for one in side.job.project.config.bench} for side in (base, head)]
    for name, command in commands[1].items():
        if commands[0].get(name, command) != command:
            yield f"The change edits the command of the benchmark {name}, and each side ran its own."
    for reason in dict.fromkeys(one.reason for one in head.run.compilations if one.status == "error"):
        yield f"Some compile checks could not run here: {reason}"


def gaps(request: Request, base: Tested, head: Tested, changes: list[Change], speed: Speed) -> Iterator[str]:
    if base.failed_build == "error":
        yield f"the base could not be tested: {base.run.results[0].reason}"
    yield from (f"{one.test} is undecided: {one.reason}" for one in changes if one.kind == "undecided")
    if head.failed_build:
        return
    yield from (f"nothing passes on {place}" for place in _without_a_pass(head.run))
    config, declared = head.job.project.config, head.plan.declarations
    if request.timed:
        yield from flaws(config.sweep, declared.kernels, declared.catalog)
    timed = any(cell.verdict in DECIDED and not cell.control for cell in speed.benchmarks)
    if not (head.run.judged or timed or speed.gaps or any(one.verdict == "inside" for one in speed.ratios)):
        causes = {
            ": the head has no suite, [[test]] or [[bench]]": not (
                head.job.suite or config.test or config.bench
            ),
            f": nothing here matches -k {request.selection!r}": bool(request.selection),
            ": the head has only benchmarks": not (request.timed or head.job.suite or config.test),
        }
        yield "nothing was tested" + next((cause for cause, holds in causes.items() if holds), "")


def _without_a_pass(run: Run) -> list[str]:
    """Each device that only fails, and each backend that runs nothing on any of its devices."""
    passing = {result.device for result in run.results if result.outcome == "pass"}
    judging = {result.backend for result in run.judged}
    idle = {result.backend for result in run.results if result.backend not in judging}
    return sorted(({result.device for result in run.judged} - passing) | idle)
