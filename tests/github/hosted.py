"""A repository on the fake GitHub: what people do to it, what gate wrote, and its webhooks."""

import hashlib
import hmac
import json
import subprocess
import uuid
import zlib
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import count

from tests.github import schemas

_numbers = count(1000)


def new_id():
    return next(_numbers)


def moment():
    """Later than every earlier one, though GitHub's times have whole seconds."""
    return f"{datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=new_id()):%Y-%m-%dT%H:%M:%SZ}"


def user(login):
    kind = "Bot" if login and login.endswith("[bot]") else "User"
    return login and {"login": login, "id": zlib.crc32(login.encode()) >> 1, "type": kind}


@dataclass(frozen=True)
class Delivery:
    """Post `body` with `headers(secret)`. Posting it again is a redelivery."""

    event: str
    payload: dict
    guid: str = field(default_factory=lambda: str(uuid.uuid4()))

    @property
    def body(self):
        return json.dumps(self.payload).encode()

    def headers(self, secret):
        digest = hmac.new(secret.encode(), self.body, hashlib.sha256).hexdigest()
        return {
            "Content-Type": "application/json",
            "X-GitHub-Event": self.event,
            "X-GitHub-Delivery": self.guid,
            "X-Hub-Signature-256": f"sha256={digest}",
        }


class Hosted:
    """Branches, commits and files are those of the real git repository at `path`."""

    def __init__(self, name, path, *, private=False, default_branch="main"):
        self.name, self.path, self.private, self.default_branch = name, path, private, default_branch
        self.id = zlib.crc32(name.encode()) >> 1
        self.permissions = {"maintainer": "write"}  # by login: admin, write, read or none
        self.pulls, self.comments, self.check_runs, self.statuses = {}, [], [], []

    def git(self, *args):
        done = subprocess.run(["git", *args], cwd=self.path, capture_output=True)
        return None if done.returncode else done.stdout

    def resolve(self, revision):
        found = self.git("rev-parse", "--verify", "--quiet", f"{revision}^{{commit}}")
        return found and found.decode().strip()

    # What people do.

    def open_pull(self, head, *, fork=False, author=None, draft=False, base=None):
        """`head` is any revision. Returns the number."""
        number, base = len(self.pulls) + 1, base or self.default_branch
        origin = Hosted(f"stranger/{self.name.partition('/')[2]}", self.path) if fork else self
        self.pulls[number] = {
            "id": new_id(),
            "number": number,
            "state": "open",
            "draft": draft,
            "title": f"Change {number}",
            "html_url": f"https://github.invalid/{self.name}/pull/{number}",
            "user": user(author or ("stranger" if fork else "maintainer")),
            "head": {"ref": f"change-{number}", "repo": origin.as_json()},
            "base": {"ref": base, "sha": self.resolve(base), "repo": self.as_json()},
        }
        self.push(number, head)
        return number

    def push(self, number, head):
        pull = self.pulls[number]
        pull["head"] = {**pull["head"], "sha": self.resolve(head)}
        self.git("update-ref", f"refs/pull/{number}/head", pull["head"]["sha"])
        self.edit(number)

    def edit(self, number, *, base=None, **fields):
        """Such as state="closed", draft=True or base="release"."""
        pull = self.pulls[number]
        if base:
            pull["base"] = {**pull["base"], "ref": base, "sha": self.resolve(base)}
        pull.update(fields, updated_at=moment())

    def comment(self, number, body, *, author="maintainer"):
        """An `author` of None is a deleted account."""
        times = dict.fromkeys(("created_at", "updated_at"), moment())
        self.comments.append(
            made := {"id": new_id(), "number": number, "user": user(author), "body": body, **times}
        )
        if number in self.pulls:
            self.edit(number)
        return made

    # What gate wrote.

    def reports(self, number):
        """The comments that carry gate's marker, whoever wrote them."""
        return [c for c in self.comments if c["number"] == number and c["body"].startswith("<!-- gate")]

    def check(self, commit):
        """The newest check run on the commit, or None."""
        return next((run for run in reversed(self.check_runs) if run["head_sha"] == commit), None)

    def verdict(self, commit):
        """What branch protection sees: a conclusion, "in_progress", a commit status's state, or None."""
        status = self.status(commit)
        run = self.check(commit)
        if run and not (status and run["conclusion"] == "success"):  # with both, both must pass
            return run["conclusion"] or run["status"]
        return status and status["state"]

    def status(self, commit):
        """The newest commit status, or None."""
        return next((one for one in reversed(self.statuses) if one["sha"] == commit), None)

    def as_json(self):
        owner, _, name = self.name.partition("/")
        return {
            "id": self.id,
            "name": name,
            "full_name": self.name,
            "owner": user(owner),
            "private": self.private,
            "default_branch": self.default_branch,
            "clone_url": self.path.as_uri(),
            "html_url": f"https://github.invalid/{self.name}",
        }

    # Webhooks, each as things stand when it is made.

    def event(self, name, *, sender="maintainer", **fields):
        given = {"repository": self.as_json(), "sender": user(sender), **fields}
        return Delivery(name, schemas.payload(name, given))

    def pull_request_event(self, number, action="opened", **fields):
        pull = self.pulls[number]
        fields |= {"after": pull["head"]["sha"]} if action == "synchronize" else {}
        return self.event("pull_request", action=action, number=number, pull_request=pull, **fields)

    def workflow_run_event(self, number):
        """The end of a workflow that the pull request's head started."""
        head = self.pulls[number]["head"]
        run = {"event": "pull_request", "conclusion": "success", "head_sha": head["sha"]}
        run |= {"head_branch": head["ref"], "head_repository": {"owner": head["repo"]["owner"]}}
        return self.event("workflow_run", action="completed", workflow_run=run)

    def push_event(self, branch=None, *, before="0" * 40):
        branch = branch or self.default_branch
        return self.event("push", ref=f"refs/heads/{branch}", before=before, after=self.resolve(branch))

    def comment_event(self, comment, action="created"):
        """For what `comment` returned."""
        number = comment["number"]
        issue = {"number": number, "state": "open", "locked": False, "labels": [], "assignee": None}
        if number in self.pulls:
            issue |= {
                "state": self.pulls[number]["state"],
                "pull_request": {"html_url": self.pulls[number]["html_url"]},
            }
        written = {name: value for name, value in comment.items() if name != "number"}
        sender = (comment["user"] or {"login": "ghost"})["login"]
        return self.event("issue_comment", action=action, issue=issue, comment=written, sender=sender)

    def check_run_event(self, commit, action="rerequested", **fields):
        run = {name: self.check(commit)[name] for name in ("id", "name", "head_sha", "external_id", "app")}
        run["check_suite"] = {"head_sha": commit}
        return self.event("check_run", action=action, check_run=run, **fields)

    def check_suite_event(self, commit, action="rerequested", **fields):
        return self.event("check_suite", action=action, check_suite={"head_sha": commit}, **fields)

    def merge_group_event(self, head, action="checks_requested", *, number=1, base=None):
        """The queue's commit `head` holds pull request `number`, on top of `base` or the default branch."""
        head, base = self.resolve(head), self.resolve(base or self.default_branch)
        ref = f"refs/heads/gh-readonly-queue/{self.default_branch}/pr-{number}-{base}"
        self.git("update-ref", ref, head)
        group = {
            "head_sha": head,
            "head_ref": ref,
            "base_sha": base,
            "base_ref": f"refs/heads/{self.default_branch}",
        }
        return self.event("merge_group", action=action, merge_group=group)
