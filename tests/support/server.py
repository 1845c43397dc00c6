import os
import shutil
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
from fastapi.testclient import TestClient
from sqlalchemy import func, select, update

from gate.db.connection import Database, database_url
from gate.db.server import jobs, runners, tables
from gate.db.tables import metadata, runs
from gate.engine.gating.jobs import LeaseReply
from gate.github.client import GitHub
from gate.server.app import create_app
from gate.server.context import ServerSettings, Service
from gate.server.tasks import Background
from tests.github.rendering import Rendered
from tests.support import toolchains
from tests.support.project import Project
from tests.support.simulated_runner import NAME, TURING, answer, offer_of

SECRET = "of the webhook"
SETTINGS = ServerSettings(
    repositories=(NAME,), public_url="https://gate.test", webhook_secret=SECRET, poll_s=3600, write_gap_s=0
)
POLICY = f'[cards]\nrequired = ["{TURING}"]\n'
on_postgresql = pytest.mark.parametrize("database", ["postgresql"], indirect=True)


class SimulatedRunner:
    def __init__(self, world, name, offer, limited):
        self.world, self.offer = world, offer
        self.headers = world.token(name, "runner", limited)

    def post(self, path, record=None):
        body = record and record.model_dump_json()
        return self.world.http.post(f"/api/{path}", content=body, headers=self.headers)

    def announce(self):
        busy = [slot.model_copy(update={"free": False}) for slot in self.offer.slots]
        reply = self.post("runner/claim", self.offer.model_copy(update={"slots": busy}))
        assert reply.json()["leases"] == []

    def claim(self):
        return next(
            iter(LeaseReply.model_validate(self.post("runner/claim", self.offer).json()).leases), None
        )

    def beat(self, lease):
        return self.post(f"leases/{lease.id}/heartbeat")

    def send(self, lease, result):
        return self.post(f"leases/{lease.id}/result", result)

    def finish(self, lease, outcome="pass", **fields):
        reply = self.send(lease, answer(lease.order, self.offer, outcome, **fields))
        assert reply.status_code == 204, reply.text

    def work(self, outcome="pass", **fields):
        """Every job that it can take; main always passes. Returns the other jobs' specs."""
        specs = []
        while lease := self.claim():
            if lease.order.event == "main":
                self.finish(lease)
            else:
                self.finish(lease, outcome, **fields)
                specs.append(lease.order)
        self.world.settle()
        return specs


class World:
    """A server in this process, whose background work moves only when a test says so."""

    def __init__(self, project, github, database, mode="app", **settings):
        self.project, self.github = project, github
        self.hosted = github.repositories.get(NAME) or github.host(NAME, project.root)
        self.database = database
        client = GitHub(github.credentials(mode), api_url=github.url)
        self.service = Service.open(replace(SETTINGS, **settings), self.database, client)
        self.http, self.background = TestClient(create_app(self.service)), Background(self.service)

    def token(self, name, role, limited=()):
        with self.database.writing() as connection:
            return {"Authorization": f"Bearer {runners.create_token(connection, name, role, limited)}"}

    def runner(self, name="one", card=TURING, *, limited=(), **offer):
        """One that has tested main."""
        runner = SimulatedRunner(self, name, offer_of(card, **offer), limited)
        runner.announce()
        self.settle()
        if not self.hosted.pulls:
            runner.work()
        return runner

    def settle(self):
        assert not all(self.background.step() for _ in range(200)), "the work never comes to rest"
        self.github.check()

    def poll(self):
        self.background.leader.take()
        self.background.queue_polls()
        self.settle()

    def post(self, delivery):
        return self.http.post("/webhook", content=delivery.body, headers=delivery.headers(SECRET))

    def tell(self, *deliveries):
        for delivery in deliveries:
            assert self.post(delivery).status_code == 202
        self.settle()

    def commit(self, parent="main"):
        return self.project.git("commit-tree", f"{parent}^{{tree}}", "-p", parent, "-m", os.urandom(8).hex())

    def open(self, head=None, **options):
        """Returns the pull request's number and its head."""
        number = self.hosted.open_pull(head := head or self.commit(), **options)
        self.tell(self.hosted.pull_request_event(number))
        return number, head

    def push(self, number):
        self.hosted.push(number, head := self.commit(self.hosted.pulls[number]["head"]["sha"]))
        self.tell(self.hosted.pull_request_event(number, "synchronize"))
        return head

    def say(self, number, text, **options):
        self.tell(self.hosted.comment_event(self.hosted.comment(number, text, **options)))

    def report(self, number):
        [comment] = self.hosted.reports(number)
        return comment["body"].replace("\\", "")

    def reported(self, number):
        """The state that the pull request's comment shows."""
        [comment] = self.hosted.reports(number)
        return Rendered(comment["body"]).state

    def jobs(self, **equal):
        with self.database.reading() as connection:
            return jobs.where(connection, *(tables.jobs.c[name] == value for name, value in equal.items()))

    def move_times(self, seconds):
        with self.database.writing() as connection:
            for table in metadata.sorted_tables:
                times = {c.name: c - seconds for c in table.c if c.name.endswith("_s")}
                if times:
                    connection.execute(update(table).values(times))

    def pass_time(self, seconds):
        """As if the server had been up for so long."""
        self.move_times(seconds)
        self.background.leader._leading_since_s -= seconds
        self.background.leader.take()
        self.background.sweep()
        self.settle()


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    """A repository with a policy on main."""
    project = Project(tmp_path_factory.mktemp("template"))
    project.write("gate.toml", POLICY)
    project.commit()
    return project.root


@pytest.fixture(scope="session")
def sqlite(tmp_path_factory):
    """Tests share a database of each kind, and with it the statements that were compiled for it."""
    with closing(Database(database_url(str(tmp_path_factory.mktemp("db") / "gate.db")), pooled=True)) as made:
        yield made


@pytest.fixture(scope="session")
def postgresql(postgres_server):
    with closing(Database(database_url(toolchains.new_database(postgres_server)), pooled=True)) as made:
        yield made


@pytest.fixture
def database(request):
    """Empty. It is SQLite's, unless the test is marked with `on_postgresql`."""
    shared = request.getfixturevalue(getattr(request, "param", "sqlite"))
    with shared.writing() as connection:
        for table in reversed(metadata.sorted_tables):
            connection.execute(table.delete())
    return shared


@pytest.fixture
def repository(template, project):
    shutil.copytree(template, project.root, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.sample"))
    return project


@pytest.fixture
def start(repository, github, database):
    """Each call starts a replica."""
    with ExitStack() as running:

        def started(**options):
            world = World(repository, github, database, **options)
            running.enter_context(world.http)
            return world

        yield started


@pytest.fixture
def world(start):
    return start()


def runs_at(database, commit):
    with database.reading() as connection:
        return connection.scalar(select(func.count()).where(runs.c.commit == commit))
