"""Two replicas on PostgreSQL, under simulated runners and a stream of webhooks, all on loopback.

    python benchmarks/service_load.py [--runners 200] [--jobs 5000]

Pull requests on the fake GitHub make the jobs, one for each of 50 drivers. A runner claims from either
replica, heartbeats, reports a made-up run, and sends one result in ten again to the other replica.
"""

import argparse
import http.client
import json
import multiprocessing
import random
import statistics
import sys
import tempfile
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from sqlalchemy import func, select

sys.path.insert(0, str(Path(__file__).parent.parent))

from gate.db.connection import Database, database_url
from gate.db.server import runners, tables
from gate.db.tables import runs
from gate.engine.gating.jobs import LeaseReply
from tests.github.fake import FakeGitHub
from tests.support import postgres
from tests.support.project import Project
from tests.support.simulated_runner import NAME, answer, offer_of

SECRET, DRIVERS, WEBHOOKS_A_SECOND, IDLE_S = "benchmark", 50, 20, 5.0


def post(replica, path, body, headers):
    with closing(http.client.HTTPConnection(replica, timeout=300)) as connection:
        connection.request("POST", path, body, headers)
        reply = connection.getresponse()
        content = reply.read()
    assert reply.status < 300, (path, reply.status, content)
    return content


def simulate(number, secret, replicas, job_s, stop):
    """Returns the commit and driver of each job that it was given."""
    offer, headers = offer_of(driver=f"600.{number % DRIVERS}"), {"Authorization": f"Bearer {secret}"}
    chance, taken = random.Random(number), []
    stop.wait(chance.uniform(0, IDLE_S))
    while not stop.is_set():
        first, other = chance.sample(replicas, 2)
        leases = LeaseReply.model_validate_json(
            post(first, "/api/runner/claim", offer.model_dump_json(), headers)
        ).leases
        for lease in leases:
            taken.append((lease.order.head, number % DRIVERS))
            time.sleep(job_s * chance.uniform(0.5, 1.5))
            post(other, f"/api/leases/{lease.id}/heartbeat", b"", headers)
            result = answer(lease.order, offer).model_dump_json()
            for replica in (first, other) if chance.random() < 0.1 else (first,):
                post(replica, f"/api/leases/{lease.id}/result", result, headers)
        stop.wait(0 if leases else IDLE_S)
    return taken


def send_webhooks(deliveries, replicas, stop, results):
    """Each is timed from when it was due, so a slow answer cannot hide the delay of the next."""

    def send(index, due_s):
        delivery = replace(deliveries[index % len(deliveries)], guid=str(uuid.uuid4()))
        receipt = post(replicas[index % 2], "/webhook", delivery.body, delivery.headers(SECRET))
        assert json.loads(receipt) == {"outcome": "queued"}
        return time.monotonic() - due_s

    began_s, sent = time.monotonic(), []
    with ThreadPoolExecutor(64) as pool:
        while not stop.wait(max(0, (due_s := began_s + len(sent) / WEBHOOKS_A_SECOND) - time.monotonic())):
            sent.append(pool.submit(send, len(sent), due_s))
    results.put([None if future.exception() else future.result() for future in sent])


def count(database, table, *conditions):
    with database.reading() as connection:
        return connection.scalar(select(func.count()).select_from(table).where(*conditions))


def start_replica(stack, project, url, github):
    env = github.environment("app") | {"GATE_WEBHOOK_SECRET": SECRET}
    options = ["--port", 0, "--db", url, "--repository", NAME, "--write-gap", 0]
    server = stack.enter_context(project.start("serve", *options, env=env, stderr=None))
    stack.callback(server.terminate)
    return urlsplit(server.stdout.readline().split()[-1]).netloc


def open_pulls(project, hosted, commits):
    """Main is one of the commits. Returns a webhook for each of the others."""
    project.commit()
    heads = [
        project.git("commit-tree", "main^{tree}", "-p", "main", "-m", str(n)) for n in range(commits - 1)
    ]
    return [hosted.pull_request_event(hosted.open_pull(head), "synchronize") for head in heads]


def measure(stack, options):
    folder, work = (Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(2))
    url = stack.enter_context(postgres.server(folder)).format("postgres")
    github, project, database = stack.enter_context(FakeGitHub()), Project(work), Database(database_url(url))
    hosted, commits = github.host(NAME, work), max(2, options.jobs // DRIVERS)
    deliveries, total = open_pulls(project, hosted, commits), commits * DRIVERS
    with database.writing() as connection:
        secrets = [runners.create_token(connection, f"runner-{n}", "runner") for n in range(options.runners)]
    replicas = [start_replica(stack, project, url, github) for _ in range(2)]
    for replica in replicas:
        post(replica, "/webhook", deliveries[0].body, deliveries[0].headers(SECRET))

    processes = multiprocessing.get_context("spawn")
    quiet, results, stop = processes.Event(), processes.Queue(), threading.Event()
    processes.Process(target=send_webhooks, args=(deliveries, replicas, quiet, results), daemon=True).start()
    began_s = time.monotonic()
    with ThreadPoolExecutor(options.runners) as pool:
        running = [pool.submit(simulate, *item, replicas, options.job_s, stop) for item in enumerate(secrets)]
        while count(database, tables.jobs, tables.jobs.c.state == "done") < total:
            if any(item.done() for item in running):  # it failed
                break
            time.sleep(2)
        took_s = time.monotonic() - began_s
        quiet.set()
        stop.set()
    handed_out = Counter(job for item in running for job in item.result())
    report_jobs(database, handed_out, total, took_s)
    report_webhooks(results.get())
    while count(database, tables.tasks):
        time.sleep(1)
    verdicts = Counter(hosted.verdict(pull["head"]["sha"]) for pull in hosted.pulls.values())
    print(f"{len(hosted.pulls)} pull requests: checks {dict(verdicts)}, {len(hosted.comments)} comments")


def report_jobs(database, handed_out, total, took_s):
    job = tables.jobs.c
    counts = {
        "in the table": count(database, tables.jobs),
        "handed out": handed_out.total(),
        "distinct": len(handed_out),
        "done at the first attempt": count(database, tables.jobs, job.state == "done", job.attempts == 1),
        "runs stored": count(database, runs, runs.c.id.in_(select(job.run))),
    }
    print(f"{total:,} jobs in {took_s:.0f} s ({total / took_s:.1f} a second): {counts}")
    with_bases = count(database, runs) == 2 * total - DRIVERS  # each comparison brings its base's run
    print("Exactly once:", set(counts.values()) == {total} and with_bases)


def report_webhooks(times_s):
    answered = [1000 * time_s for time_s in times_s if time_s is not None]
    cuts = statistics.quantiles(answered, n=100, method="inclusive")
    print(
        f"{len(times_s):,} webhooks, {len(times_s) - len(answered)} failed: median {cuts[49]:.0f} ms, "
        f"99th percentile {cuts[98]:.0f} ms, slowest {max(answered):.0f} ms"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--runners", type=int, default=200, help=f"at least {DRIVERS}")
    parser.add_argument("--jobs", type=int, default=5000)
    parser.add_argument("--job-s", type=float, default=1.0, help="how long a job takes, on average")
    if (options := parser.parse_args()).runners < DRIVERS:
        parser.error(f"there must be a runner for each of the {DRIVERS} drivers")
    with ExitStack() as stack:
        measure(stack, options)
