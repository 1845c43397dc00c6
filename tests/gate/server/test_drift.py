"""The server's scheduled drift jobs."""

import re

import pytest
import requests

from gate.db.server import tables
from gate.engine.gating.jobs import JobResult
from tests.support import toolchains
from tests.support.agent_server import Deployment
from tests.support.benchmarks import drifting
from tests.support.simulated_runner import NAME, answer

DAY_S = 86400


def drift_jobs_after(world, runner, days):
    world.move_times(days * DAY_S)
    runner.announce()
    world.poll()
    return world.jobs(kind="drift")


def test_each_card_gets_one_job_a_week(world):
    runner = world.runner()

    counts = [len(drift_jobs_after(world, runner, days)) for days in (6, 2, 6, 2)]

    assert counts == [0, 1, 1, 2]


@pytest.mark.parametrize("setting", ["[drift]\nevery_days = 0", "[compare]\nbench = false"])
def test_a_project_can_turn_it_off(repository, start, setting):
    repository.write("gate.toml", setting)
    repository.commit()
    world = start()
    world.poll()

    assert drift_jobs_after(world, world.runner(), 8) == []


def test_a_drift_job_takes_no_other_kind_of_run(world):
    runner = world.runner()
    drift_jobs_after(world, runner, 8)
    lease = runner.claim()

    assert runner.send(lease, answer(lease.order, runner.offer)).status_code == 422
    assert runner.send(lease, JobResult(error="no tags")).status_code == 204


@pytest.mark.slow
def test_a_real_runner_finds_the_release_and_the_front_page_reports_the_drift(project, github):
    toolchains.program("bwrap")
    commits = drifting(project, [0, 0.05, 0])
    with Deployment(project, github) as deployment:
        deployment.serve()
        deployment.until(lambda: deployment.hosted.verdict(commits[-1]))
        with deployment.database.writing() as connection:
            connection.execute(
                tables.targets.update().values(created_s=tables.targets.c.created_s - 8 * DAY_S)
            )
        deployment.runner("lab", more=f'[sandbox]\nread = "{toolchains.REPOSITORY}"\n')
        (job,) = [job for job in deployment.finished(commits[-1], 2) if job.kind == "drift"]
        front, metrics = (
            requests.get(f"{deployment.url}/{path}", timeout=30).text for path in (f"r/{NAME}", "metrics")
        )

        assert deployment.run_of(job).drift.anchor_name == "v1.0"
    assert re.search(
        f'class="verdict red">.*5.0% slower than v1.0; one commit is behind it: {commits[1][:7]}', front
    )
    assert f'gate_drifting_benchmarks{{repository="{NAME}"}} 1.0' in metrics
