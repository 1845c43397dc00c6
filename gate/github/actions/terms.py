"""The terms on which a commit is judged: the base branch's policy, and what maintainers have said."""

from dataclasses import dataclass
from functools import cache, partial

from gate.engine.errors import UsageError
from gate.github.actions.events import Subject, commands_in
from gate.github.client import GitHub
from gate.runners.config import Config, parse_config
from gate.runners.text import decode


@dataclass(frozen=True)
class Terms:
    config: Config
    base: str = ""  # the commit to compare with, for a change
    approved: bool = True  # its code may run
    accepted: tuple[tuple[str, str], ...] = ()  # who accepted, and the expression
    problems: tuple[str, ...] = ()


def terms_of(github: GitHub, subject: Subject, policy_file: str) -> Terms:
    tip = github.branch_tip(subject.repository, subject.branch) if subject.is_change else ""
    source = github.file(subject.repository, policy_file, tip or subject.commit) or b""
    config, problems = Config(), []
    try:
        config = parse_config(decode(source))
    except UsageError as error:
        problems.append(f"the policy on {subject.branch or 'this commit'} cannot be read: {error}")
    commands = _commands(github, subject)
    is_fork = subject.kind == "pr" and subject.pull is not None and subject.pull.fork
    return Terms(
        config,
        base=subject.parent or tip,
        approved=not is_fork or any(verb == "ok" for verb, _, _ in commands),
        accepted=tuple(dict.fromkeys((who, what) for verb, who, what in commands if verb == "accept")),
        problems=(*problems, *_rivals(github, subject)),
    )


def _rivals(github: GitHub, subject: Subject) -> list[str]:
    """A commit has one check, and the workflow tests it against one branch. A stranger's fork is no rival."""
    if subject.kind != "pr" or not (own := subject.pull):
        return []
    return [
        f"this commit also heads pull request {pull.number}, for another branch; each needs its own"
        for pull in github.open_pull_requests(subject.repository)
        if pull.head == subject.commit and pull.base_branch != own.base_branch and (own.fork or not pull.fork)
    ]


def _commands(github: GitHub, subject: Subject) -> list[tuple[str, str, str]]:
    """Each verb, author and expression. What was accepted of a pull request goes with it into the queue."""
    if not subject.pull:
        return []
    commit = subject.pull.head if subject.kind == "queue" else subject.commit
    can_write = cache(partial(github.can_write, subject.repository))
    return [
        (command.verb, comment.author, command.text)
        for comment in github.comments(subject.repository, subject.pull.number)
        for command in commands_in(comment)[0]
        if command.commit == commit and can_write(comment.author)
    ]
