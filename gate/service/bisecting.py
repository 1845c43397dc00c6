"""Sending a commit bisection to a card. It runs only code that an ordinary job could have run."""

from sqlalchemy import Connection

from gate.checks.commands import BisectCommand
from gate.db.runs import load_in
from gate.db.service import jobs, repositories, targets
from gate.db.service.targets import Target
from gate.engine import rigs
from gate.engine.errors import UsageError
from gate.engine.leases import JobSpec
from gate.engine.selection import matcher
from gate.engine.words import listed
from gate.github.client import GitHub
from gate.github.errors import GitHubRefused
from gate.service.context import Service
from gate.service.planning import Planner, needs_approval, unapproved


def order_for(
    service: Service, github: GitHub, repository: str, asked: BisectCommand, pull: Target | None
) -> JobSpec:
    """The good end is taken back to its merge base with the bad one, so only the bad one needs vetting."""
    matcher(asked.selection)
    good, bad = asked.good or (pull and pull.base), asked.bad or (pull and pull.head)
    if not (good and bad):
        raise UsageError("a bisection needs --good and --bad, or a pull request")
    try:
        bad = github.merge_base(repository, bad, bad)
        good = github.merge_base(repository, good, bad)
    except GitHubRefused as error:
        if error.status not in (404, 422):
            raise
        raise UsageError(f"{repository} has no history that holds both {good} and {bad}") from None
    if good == bad:
        raise UsageError(f"the good commit must come before the bad one, {bad[:7]}")
    return JobSpec(
        kind="bisect",
        repository=repository,
        folder=service.settings.folder_of(repository),
        head=bad,
        base=good,
        event="pr" if pull else "branch",
        pr=pull.pr if pull else None,
        fork=_is_from_a_fork(service, github, repository, bad),
        profile=service.settings.profile,
        selection=asked.selection,
    )


def _is_from_a_fork(service: Service, github: GitHub, repository: str, commit: str) -> bool:
    """GitHub serves every fork's commits under the repository's name, so being there proves nothing."""
    with service.database.reading() as connection:
        known = targets.at(connection, repository, commit)
        allowed = [target.fork for target in known if not needs_approval(connection, target)]
        main = repositories.find(connection, repository).default_branch
    if allowed:
        return all(allowed)
    if main and github.merge_base(repository, commit, github.branch_tip(repository, main)) == commit:
        return False
    if known:
        raise unapproved(commit)
    raise UsageError(f"{commit[:7]} is neither on the main branch nor the head of a pull request")


def queue(planner: Planner, order: JobSpec, card: str, *, reason: str) -> int:
    """Where several cards fit the name, it goes to one on which the bad commit has failed."""
    fitting = rigs.named(card, planner.rigs(fork=order.fork))
    failing = _failing_rigs(planner.connection, order) if fitting[1:] else {fitting[0].key}
    if not (chosen := [rig for rig in fitting if rig.key in failing]):
        raise UsageError(f"name one card of {listed([rig.label for rig in fitting])}")
    order = order.model_copy(update={"margins": planner.margins_on(chosen[0])})
    queue_s = planner.service.settings.queue_s
    return jobs.add(planner.connection, order, chosen[0], target=None, queue_s=queue_s, reason=reason)


def _failing_rigs(connection: Connection, order: JobSpec) -> set[str]:
    known = targets.at(connection, order.repository, order.head)
    done = (job for target in known for job in jobs.of_target(connection, target.number))
    return {job.rig for job in done if job.run and (run := load_in(connection, job.run)) and run.failed}
