"""`gate serve` on the databases of release 0.1.0, through HTTP and GitHub alone."""

import time
from dataclasses import dataclass
from importlib.metadata import version

import httpx
import pytest

from tests.e2e.released import stored
from tests.github.fake import FakeGitHub
from tests.github.hosted import Hosted, new_id
from tests.support.project import Project
from tests.support.slurm import until

pytestmark = pytest.mark.slow

PAGES = f"/r/{stored.NAME}"


@dataclass
class Server:
    http: httpx.Client
    github: FakeGitHub
    hosted: Hosted
    tokens: dict
    tables: dict  # as the release left them

    def request(self, role, path, body=None):
        headers = {"Authorization": f"Bearer {self.tokens[role]}"}
        return self.http.request("GET" if body is None else "POST", path, json=body, headers=headers)

    def verdict(self, pr):
        """A command that is refused changes nothing, but its reply makes the server post again."""
        head = self.hosted.pulls[pr]["head"]["sha"]
        self.hosted.comment(pr, "/gate nonsense")
        return until(lambda: self.github.check() or self.hosted.verdict(head))


def as_if_just_stopped(location, tables):
    """Otherwise its queued jobs and its runner would have expired, or not, according to today's date."""
    age_s = time.time() - max(job["created_s"] for job in tables["jobs"])
    with stored.connect(location) as connection:
        for table in stored.tables_of(connection).values():
            times = {column: column + age_s for column in table.c if column.name.endswith("_s")}
            if times and table.name not in ("entries", "turns"):
                connection.execute(table.update().values(times))


def restore(hosted, state):
    """Without the checks, so that any verdict is one that today's server has computed."""
    while new_id() <= max(comment["id"] for comment in state["comments"]):
        pass
    for pull in state["pulls"]:
        fork = pull["head"]["repo"]["id"] != pull["base"]["repo"]["id"]
        number = hosted.open_pull(pull["head"]["sha"], fork=fork, draft=pull["draft"])
        hosted.edit(number, state=pull["state"])
    hosted.comments += state["comments"]


@pytest.fixture(scope="module", params=stored.KINDS)
def server(request, tmp_path_factory):
    folder, state = tmp_path_factory.mktemp("server"), stored.github_state(request.param)
    database = stored.new_database(request.param, folder, request)
    as_if_just_stopped(database, tables := stored.rows(database))
    options = ["--port", 0, "--db", database, "--repository", stored.NAME, "--poll", 1, "--write-gap", 0]
    with FakeGitHub() as github, (folder / "log").open("w") as log:
        restore(hosted := github.host(stored.NAME, stored.unbundle(folder / "origin"), private=True), state)
        with Project(folder).start("serve", *options, env=github.environment("app"), stderr=log) as process:
            try:
                started = process.stdout.readline()
                assert started, (folder / "log").read_text()
                with httpx.Client(base_url=started.split()[-1], trust_env=False, timeout=120) as http:
                    yield Server(http, github, hosted, state["tokens"], tables)
            finally:
                process.terminate()
    assert "Traceback" not in (folder / "log").read_text()


def test_each_old_token_keeps_its_rights(server):
    pages = {role: server.request(role, PAGES).status_code for role in server.tokens}

    assert pages == {"reader": 200, "admin": 200, "runner": 404, "revoked": 404}


def test_every_page_is_served(server):
    runs = stored.runs_in(server.tables)
    commits = {run["commit"] for run in runs.values()} | {one["head"] for one in server.tables["targets"]}
    paths = ["/", "/queue", f"{PAGES}/cards/AMD EPYC CPU", f"{PAGES}/cards/llvmpipe"]
    paths += [f"{PAGES}/commits/{commit}" for commit in commits]
    for id, run in runs.items():
        failures = (index for index, result in enumerate(run["results"]) if result["outcome"] == "fail")
        paths += [f"{PAGES}/runs/{id}", *(f"{PAGES}/runs/{id}/failures/{index}" for index in failures)]

    assert [path for path in paths if server.request("reader", path).status_code != 200] == []


def test_a_saved_case_and_a_bisection_come_back_whole(server):
    (case,) = server.tables["cases"]
    (job,) = (job for job in server.tables["jobs"] if job["kind"] == "bisect")

    found = server.request("admin", f"/api/jobs/{job['number']}").json()["bisection"]

    assert server.request("reader", f"{PAGES}/cases/{case['name']}").content == case["content"]
    assert stored.losses(job["bisection"], found) == []
    assert found["culprit"] == server.hosted.resolve("tail")


def test_open_pull_requests_keep_their_failures_and_none_passes_without_a_result(server):
    assert [server.verdict(pr) for pr in (1, 2)] == ["failure", "failure"]
    assert {server.verdict(pr) for pr in (5, 6, 9, 10)} <= {"in_progress", "action_required"}
    assert server.verdict(3) != "failure"  # its slowdown was accepted


def test_the_old_runner_gets_the_waiting_work_with_its_approval_and_acceptance(server):
    (slot,) = server.tables["slots"]
    offer = {
        "gate_version": version("gpu-kernel-gate"),
        "repositories": [stored.NAME],
        "takes_forks": True,
        "slots": [{"name": slot["name"], "stacks": slot["stacks"], "free": True}],
    }
    for pr in (3, 4):
        assert server.request("admin", f"/api/repositories/{stored.NAME}/reruns", {"pr": pr}).is_success
    specs = {}

    def has_them_all():
        leases = server.request("runner", "/api/runner/claim", offer).json()["leases"]
        specs.update({lease["order"]["pr"]: lease["order"] for lease in leases})
        return specs.keys() >= {3, 4, 6, 10}

    until(has_them_all)

    assert specs[3]["accepted"] == [""]
    assert specs[4]["fork"]
    assert not specs.keys() & {7, 8}
