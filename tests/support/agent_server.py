"""A real `gate serve` and real `gate runner`s, as processes, around the fake GitHub."""

from contextlib import ExitStack

import requests

from gate.db.connection import Database, database_url
from gate.db.rows import load_in
from gate.db.server import jobs, runners, tables
from tests.support.agent import NAME, write_config
from tests.support.slurm import free_ports, until

SECRET = "of the webhook"


class Deployment(ExitStack):
    def __init__(self, project, github):
        super().__init__()
        self._project, self._github, self.folder = project, github, project.root.parent
        self.hosted = github.host(NAME, project.root)
        (self._port,) = free_ports(1)
        self.url, self._db = f"http://127.0.0.1:{self._port}", str(self.folder / "service.db")
        self.database = Database(database_url(self._db))

    def _start(self, name, *arguments, env):
        with (self.folder / f"{name}.log").open("a") as log:
            process = self._project.start(*arguments, env=env, cwd=self.folder, stdout=log, stderr=log)
        self.callback(process.wait, 60)
        self.callback(process.terminate)
        return process

    def serve(self, *, lease_s=30):
        quick = ["--poll", 30, "--write-gap", 0, "--lease", lease_s]
        where = ["--port", self._port, "--public-url", self.url, "--db", self._db, "--repository", NAME]
        env = self._github.environment("app") | {"GATE_WEBHOOK_SECRET": SECRET}
        server = self._start("server", "serve", *where, *quick, env=env)
        self.until(self._is_up)
        return server

    def _is_up(self):
        try:
            return requests.get(f"{self.url}/healthz", timeout=10).ok
        except requests.ConnectionError:
            return False

    def token(self, name, role, repositories=()):
        with self.database.writing() as connection:
            return runners.create_token(connection, name, role, repositories)

    def configure(self, name, top="", more=""):
        if not (folder := self.folder / name).exists():
            write_config(folder, self._project, top, more, server=self.url, poll_s=1.0)
            (folder / "runner.token").write_text(self.token(name, "runner"))
        return folder / "runner.toml"

    def runner(self, name, top="", more="", env=None):
        """A second call with the same name restarts it."""
        return self._start(name, "runner", "--config", self.configure(name, top, more), env=env)

    def revoke(self, name):
        with self.database.writing() as connection:
            runners.revoke_token(connection, name)

    def tell(self, delivery):
        reply = requests.post(
            f"{self.url}/webhook", delivery.body, headers=delivery.headers(SECRET), timeout=30
        )
        assert reply.ok, reply.text

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def until(self, condition):
        def story():
            logs = [path.read_text()[-3000:] for path in sorted(self.folder.glob("*.log"))]
            return "\n".join([*logs, *(comment["body"] for comment in self.hosted.comments)])

        def checked():
            self._github.check()
            return condition()

        return until(checked, story, timeout_s=300, poll_s=0.2)

    def slots(self):
        with self.database.reading() as connection:
            return runners.offered_slots(connection, within_s=600)

    def jobs(self, commit):
        with self.database.reading() as connection:
            return jobs.where(connection, tables.jobs.c.head == commit)

    def finished(self, commit, count):
        """The commit's jobs, once so many have ended and none is open."""

        def ended():
            own = [job for job in self.jobs(commit) if job.state != "cancelled"]
            return len(own) >= count and not any(job.state in jobs.OPEN for job in own) and own

        return self.until(ended)

    def run_of(self, job):
        assert job.run, job.error
        with self.database.reading() as connection:
            return load_in(connection, job.run)
