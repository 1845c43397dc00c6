"""What a reader should know of a comparison, and why it may have no answer."""

from collections.abc import Iterator
from functools import partial

from gate.engine.records import FAILING, Gap, Note
from gate.engine.timing.cells import flaws
from gate.engine.words import listed
from gate.runners.comparing.baseline import Baseline
from gate.runners.comparing.request import CompareRequest
from gate.runners.comparing.speed import TimingResults
from gate.runners.comparing.testing import TestedRevision
from gate.runners.config import Config
from gate.runners.git import git


def on_commits(request: CompareRequest, borrowed: list[str]) -> Iterator[Note]:
    commits, root = request.commits, request.origin.root
    note = partial(Note, kind="commits")
    if commits.base == commits.head and not request.calibration:
        yield note(message="Base and head are the same commit.")
    elif commits.base != commits.head == git(root, "merge-base", commits.base, commits.head):
        yield note(message="The head is older than the base, so this shows what going back would do.")
    if commits.base != commits.policy:
        yield note(message=f"The base is the merge base with {commits.policy[:7]}.")
    if borrowed:
        yield note(message=f"Neither commit has {' or '.join(borrowed)}, so both took the working tree's.")
    elif git(root, "rev-parse", "HEAD") == commits.head and request.origin.describe_code({}).dirty:
        message = "Uncommitted changes in the working tree are no part of this comparison."
        yield Note(kind="uncommitted", message=message)


def on_baseline(baseline: Baseline) -> Iterator[Note]:
    if ancestor := baseline.ancestor:
        message = f"Lost coverage is also measured against {ancestor.side.commit[:7]}, which still builds."
        yield Note(kind="baseline", message=message)


def on_sides(base: TestedRevision, head: TestedRevision, policy: Config) -> Iterator[Note]:
    if base.failed_build in FAILING:
        cause = (base.run.results[0].reason or "").partition("\n")[0]
        yield Note(kind="baseline", message=f"The base does not build, so the head is judged alone: {cause}")
    if not head.failed_build and head.job.project.config.compare != policy.compare:
        message = "The base branch's [compare] settings apply. The head's count once they are merged."
        yield Note(kind="policy", message=message)
    on_base = {result.test for result in base.run.results} | {result.test for result in head.run.judged}
    unrun = [r for r in head.run.results if r.kernel and r.outcome == "unsupported" and r.test not in on_base]
    if unrun:
        names = listed(list(dict.fromkeys(result.test for result in unrun)))
        yield Note(kind="coverage", message=f"New, and not run here: {names} ({unrun[0].reason}).")
    commands = [{one.name: one.command for one in side.job.project.config.bench} for side in (base, head)]
    for name, command in commands[1].items():
        if commands[0].get(name, command) != command:
            message = f"The change edits the command of the benchmark {name}, and each side ran its own."
            yield Note(kind="timing", message=message)
    for reason in dict.fromkeys(one.reason for one in head.run.compilations if one.status == "error"):
        yield Note(kind="compile_check", message=f"Some compile checks could not run here: {reason}")


def gaps(
    request: CompareRequest, base: TestedRevision, head: TestedRevision, speed: TimingResults
) -> Iterator[Gap]:
    """Those that the run's results cannot show."""
    if base.failed_build == "error":
        yield Gap(kind="no_baseline", message=f"the base could not be tested: {base.run.results[0].reason}")
    if head.failed_build:
        return
    config, declared = head.job.project.config, head.plan.declarations
    if request.timed:
        for flaw in flaws(config.sweep, declared.kernels, declared.catalog):
            yield Gap(kind="bad_sweep", message=flaw)
    if not (head.run.results or head.run.untested or speed.benchmarks):
        yield Gap(kind="nothing_tested", message=f"nothing was tested{_why_nothing(request, head)}")


def _why_nothing(request: CompareRequest, head: TestedRevision) -> str:
    config = head.job.project.config
    if not (head.job.suite or config.test or config.bench):
        return ": the head has no suite, [[test]] or [[bench]]"
    if request.selection:
        return f": nothing here matches -k {request.selection!r}"
    if not (request.timed or head.job.suite or config.test):
        return ": the head has only benchmarks"
    return ""
