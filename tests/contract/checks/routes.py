"""GitHub Actions and the server behind one interface, so that one test can hold both to a verdict.

A runner is named by its label. `send` takes a run, a file's text, or None for a job that died with no file.
"""

import json
import os
import subprocess
from contextlib import suppress
from itertools import count

from typer.testing import CliRunner

from gate.cli import app
from gate.engine.errors import InfrastructureError, UsageError
from gate.engine.gating.jobs import Slot
from gate.runners.config.load import parse_config
from tests.support.records import on
from tests.support.runs import compared
from tests.support.server import SimulatedRunner
from tests.support.simulated_runner import NAME, offer_of

CARDS = {"turing": "RTX 2080 Ti", "ampere": "RTX 3090"}
_STATES = {"in_progress": "pending", "action_required": "no_answer", "error": "no_answer"}


class Route:
    """A commit that waits for approval shows as `no_answer` or `pending`, by the kind of credential."""

    folder = ""

    def __init__(self, project, hosted):
        self.project, self.hosted = project, hosted

    def new_commit(self, parent="main"):
        return self.project.git("commit-tree", f"{parent}^{{tree}}", "-p", parent, "-m", os.urandom(8).hex())

    def head(self, number):
        return self.hosted.pulls[number]["head"]["sha"]

    def verdict(self, commit):
        shown = self.hosted.verdict(self.head(commit) if isinstance(commit, int) else commit)
        return _STATES.get(shown, shown)

    def push_policy(self, text):
        self.pushed(self.write_policy(text))

    def push(self, commit):
        before = self.hosted.resolve("main")
        self.project.git("reset", "--quiet", "--hard", commit)
        self.pushed(before)

    def write_policy(self, text):
        before = self.hosted.resolve("main")
        self.project.write(f"./{self.folder}/gate.toml", text)
        self.project.commit()
        return before

    def run(self, commit, runner="turing", make=compared, *, branch="main", **fields):
        """A made-up comparison of a pull request's head or a commit, as an honest runner sends it."""
        commit = self.head(commit) if isinstance(commit, int) else commit
        run = make(commit=commit, devices=on(CARDS[runner]), folder=self.folder, **fields)
        tip = self.hosted.resolve(branch)
        text = self.hosted.git("cat-file", "blob", f"{tip}:{self.folder}/gate.toml".replace(":/", ":")) or b""
        settings = {"base_commit": tip, "policy_digest": _digest(text.decode())}
        return run.model_copy(update={"comparison": run.comparison.model_copy(update=settings)})

    def answer(self, number, **runs):
        """Every runner's job ends. Those that are not named pass."""
        branch = self.hosted.pulls[number]["base"]["ref"]
        passing = {name: self.run(number, name, branch=branch) for name in self.runners if name not in runs}
        self.send(number, passing | runs)


def _digest(text):
    try:
        return parse_config(text).policy_digest
    except UsageError:
        return ""


class Actions(Route):
    def __init__(self, project, github, folder):
        super().__init__(project, github.host(NAME, project.root))
        self.github, self.scratch, self.numbers = github, folder, count()
        subprocess.run(["git", "clone", "--quiet", project.root, folder / "clone"], check=True)

    def set_up(self, policy="", runners=("turing",), optional=(), *, folder="", stacks=None):
        self.folder, self.runners = folder, [*runners, *optional]
        self.options = [
            "--runners",
            json.dumps(runners),
            "--optional-runners",
            json.dumps(optional),
            "--keep",
        ]
        self.options += ["--policy", f"./{folder}/gate.toml"]
        self.write_policy(policy)

    def gate(self, delivery, *arguments):
        (self.scratch / "event").write_bytes(delivery.body)
        env = {"GITHUB_EVENT_NAME": delivery.event, "GITHUB_EVENT_PATH": str(self.scratch / "event")}
        env |= self.github.environment("actions")
        return CliRunner().invoke(app, [*arguments, *self.options], env=env, catch_exceptions=False)

    def plan(self, delivery):
        return dict(line.split("=", 1) for line in self.gate(delivery, "plan").stdout.splitlines())

    def publish(self, delivery, runs, *options):
        (folder := self.scratch / f"runs-{next(self.numbers)}").mkdir()
        for name, run in runs.items():
            if run is not None:
                (folder / f"{name}.1.json").write_text(run if isinstance(run, str) else run.model_dump_json())
        return self.gate(delivery, "publish", str(folder), *options)

    def open(self, head=None, **options):
        number = self.hosted.open_pull(head or self.new_commit(), **options)
        self.plan(self.hosted.workflow_run_event(number))
        return number

    def close(self, number):
        self.hosted.edit(number, state="closed")

    def send(self, number, runs):
        self.publish(self.hosted.workflow_run_event(number), runs)

    def say(self, number, text):
        comment = self.hosted.comment(number, text)
        event = self.hosted.comment_event(comment)
        if (planned := self.plan(event))["publish"] == "true" and planned["test"] == "false":
            with suppress(InfrastructureError):  # no run has come yet
                self.publish(event, {})
        return comment

    def delete(self, comment):
        self.hosted.comments.remove(comment)

    def rerun(self, number):
        self.plan(self.hosted.workflow_run_event(number))

    def pushed(self, before):
        self.plan(self.hosted.push_event(before=before))

    def enqueue(self, event):
        """Returns the commit that the entry is to be compared with."""
        self.queued = event
        return self.plan(event)["base"]

    def send_queued(self, commit, runs):
        self.publish(self.queued, runs)


class Server(Route):
    def __init__(self, project, start):
        self.project, self.start, self.leases = project, start, {}

    def set_up(self, policy="", runners=("turing",), optional=(), *, folder="", stacks=None):
        """A server has no list of runners: all are optional once a card is required."""
        self.folder, self.runners = folder, {}
        self.world = self.start(folders={NAME: folder})
        self.hosted = self.world.hosted
        self.write_policy(policy)
        for name in (*runners, *optional):
            own = stacks[name] if stacks else [on(CARDS[name])[0].stack]
            offer = offer_of().model_copy(update={"slots": [Slot(name="gpu", stacks=own)]})
            self.runners[name] = SimulatedRunner(self.world, name, offer, ())
            self.runners[name].announce()
        self.world.settle()

    def open(self, head=None, **options):
        return self.world.open(head, **options)[0]

    def close(self, number):
        self.hosted.edit(number, state="closed")
        self.world.tell(self.hosted.pull_request_event(number, "closed"))

    def _lease(self, name, wanted):
        """Other jobs stay leased, for a later `send`."""
        leased = self.leases.setdefault(name, [])
        while lease := self.runners[name].claim():
            leased.append(lease)
        lease = next((one for one in reversed(leased) if wanted(one.order)), None)
        if lease:
            leased.remove(lease)
        return lease

    def _send(self, wanted, runs):
        for name, run in runs.items():
            if not (lease := self._lease(name, wanted)):
                continue
            runner, path = self.runners[name], f"/api/leases/{lease.id}/result"
            body = '{"run": ' + _as_in_spec(run, lease.order) + "}"
            if run is None or self.world.http.post(path, content=body, headers=runner.headers).is_error:
                self.world.http.post(path, json={"error": "no result"}, headers=runner.headers)
        self.world.settle()

    def send(self, number, runs):
        self._send(lambda spec: spec.pr == number, runs)

    def say(self, number, text):
        comment = self.hosted.comment(number, text)
        self.world.tell(self.hosted.comment_event(comment))
        return comment

    def delete(self, comment):
        self.hosted.comments.remove(comment)
        self.world.tell(self.hosted.comment_event(comment, "deleted"))

    def rerun(self, number):
        self.world.say(number, "/gate rerun")

    def pushed(self, before):
        self.world.tell(self.hosted.push_event(before=before))

    def enqueue(self, event):
        self.world.tell(event)
        return self.world.jobs(head=event.payload["merge_group"]["head_sha"])[0].order["base"]

    def send_queued(self, commit, runs):
        self._send(lambda spec: spec.head == commit, runs)


def _as_in_spec(run, spec):
    if run is None or isinstance(run, str):
        return run or "null"
    return run.model_copy(update={"event": spec.event, "pr": spec.pr}).model_dump_json()
