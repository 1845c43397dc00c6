"""`gate runner`: from a pull request to its verdict with only GitHub faked, and its main loop alone."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import requests

from gate.engine.cases import saved
from gate.engine.errors import UsageError
from gate.runners.agent import slots
from gate.runners.agent.client import Revoked
from gate.runners.agent.config import SlotSettings
from gate.runners.agent.daemon import Runner
from tests.support import toolchains
from tests.support.agent import (
    NAME,
    STALLED,
    FakeClient,
    commit_checks,
    context_of,
    has_ended,
    in_background,
    lease_of,
    outcomes,
    spec_of,
    stalled_process,
)
from tests.support.agent_server import Deployment
from tests.support.records import on
from tests.support.slurm import until

pytestmark = pytest.mark.slow

SUITE = """
import gate

@gate.kernel(op="convert", backend="vulkan", types="F16", source="to_f16.comp", options={options},
             limits={{"cols": gate.Limit(max=64)}})
def to_f16(case, x, out):
    return gate.Launch(grid=1, args=[x, out, case.cols])
"""
POLICY = """
[cards]
required = [
    { card = "lavapipe", backend = "vulkan", driver = "Mesa < 23" },
    { card = "lavapipe", backend = "vulkan", driver = "Mesa >= 26" },
]

[compare]
bench = false
"""
SANDBOX = f'[sandbox]\nread = "{toolchains.RIGS}"\n'  # the checkout may be in the home folder


@pytest.fixture
def deployment(project, github):
    with Deployment(project, github) as deployment:
        yield deployment


@pytest.fixture
def shared(project):
    """The one folder that both a sandboxed job and a test can write."""
    toolchains.program("bwrap")
    (folder := Path(project.env["GATE_LOCK_DIR"])).mkdir()
    return folder


def with_shader(project, options=()):
    project.write("gate_suite.py", SUITE.format(options=list(options)))
    return project.commit()


@pytest.fixture
def shader(project, deployment):
    toolchains.program("bwrap")
    project.env |= toolchains.with_glslc()
    project.copy_example("shader")
    project.write("gate.toml", POLICY)
    with_shader(project)
    # The server tests the default branch too, which costs little if that is an empty one.
    nothing = project.git("hash-object", "-t", "tree", os.devnull)
    project.git("branch", "empty", project.git("commit-tree", "-m", "Nothing", nothing))
    deployment.hosted.default_branch = "empty"


def truncate_and_fix(project, deployment, *, fork):
    """Returns the comment as it stood when the check was red."""
    hosted = deployment.hosted
    deployment.until(lambda: len(deployment.slots()) == 2)

    def tested(commit, event):
        deployment.tell(hosted.pull_request_event(1, event))
        if fork:
            deployment.until(lambda: any(f"/gate ok {commit}" in one["body"] for one in hosted.reports(1)))
            assert not deployment.jobs(commit) and hosted.verdict(commit) != "success"
            deployment.tell(hosted.comment_event(hosted.comment(1, f"/gate ok {commit}")))
        runs = map(deployment.run_of, deployment.finished(commit, 2))
        return {run.devices[0].stack.driver_version: run.exit_code for run in runs}

    def shows(pattern):
        (comment,) = hosted.reports(1)
        return re.search(pattern, comment["body"]) and dict(comment)

    project.git("switch", "--quiet", "--create", "faster")
    hosted.open_pull(truncating := with_shader(project, ["-DTOWARD_ZERO"]), fork=fork, base="main")
    assert tested(truncating, "opened") == {"22.3.6": 0, "26.2.3": 1}
    deployment.until(lambda: hosted.verdict(truncating) == "failure")
    red = deployment.until(lambda: shows(r"\|.*22\.3\.6.*\|.*pass") and shows(r"\|.*26\.2\.3.*\|.*(?i:fail)"))
    assert "toward zero" in red["body"]

    hosted.push(1, fixed := with_shader(project))
    assert tested(fixed, "synchronize") == {"22.3.6": 0, "26.2.3": 0}
    deployment.until(lambda: hosted.verdict(fixed) == "success")
    green = deployment.until(lambda: shows(fixed[:7]) and shows(r"\|.*26\.2\.3.*\|.*pass"))
    assert green["id"] == red["id"] and "toward zero" not in green["body"]
    assert hosted.verdict(truncating) == "failure"
    return red["body"]


@pytest.mark.vulkan
def test_story_1_a_forks_truncation_is_red_on_one_driver_and_its_fix_is_green(project, shader, deployment):
    deployment.runner("old", more=SANDBOX, env=toolchains.old_mesa())
    deployment.runner("new", more=SANDBOX, env=toolchains.new_mesa())
    deployment.serve()

    red = truncate_and_fix(project, deployment, fork=True)

    case = requests.get(re.search(rf"{deployment.url}\S+?\.npz", red)[0], timeout=30)
    (path := project.root / "case.npz").write_bytes(case.content)
    assert saved.load(path).origin.kernel == "to_f16"


@pytest.mark.vulkan
def test_story_1_the_same_through_slurm(project, shader, deployment, slurm_env):
    slots = [
        f'[[slot]]\nname = "{name}"\ncard = "lavapipe"\ndriver = "Mesa llvmpipe {version}"\n'
        f'sbatch = "--gres=gpu:{name}:1"\nenv = {[f"{k}={v}" for k, v in mesa.items()]}\n'
        for name, version, mesa in (
            ("old", "22.3.6", toolchains.old_mesa()),
            ("new", "26.2.3", toolchains.new_mesa()),
        )
    ]
    cluster = "[slurm]\npoll_s = 2.0\n" + "".join(slots)
    deployment.runner("login", 'forks = "never"', cluster, env=slurm_env)
    deployment.serve()

    truncate_and_fix(project, deployment, fork=False)

    assert len(list(deployment.folder.glob("login/state/*/*/slurm-job"))) >= 4


def test_killing_the_runner_and_the_server_in_a_job_loses_no_result(project, deployment, shared, snapshot):
    starts, go = shared / "starts", shared / "go"
    head = commit_checks(project, waits=f"echo >> {starts}; until test -e {go}; do sleep 0.05; done")
    deployment.callback(go.touch)
    runner, server = deployment.runner("lab", 'forks = "never"'), deployment.serve(lease_s=1)
    deployment.until(starts.exists)

    runner.kill(), server.kill(), runner.wait(), server.wait()
    seen = deployment.log("lab").count(head[:7])
    runner = deployment.runner("lab")
    deployment.until(lambda: deployment.log("lab").count(head[:7]) > seen)  # it has found the job
    go.touch()
    deployment.until(lambda: any(deployment.folder.glob("lab/state/jobs/*/result.json")))
    runner.kill(), runner.wait()
    runner, _ = deployment.runner("lab"), deployment.serve()

    (job,) = deployment.finished(head, 1)
    assert (outcomes(run := deployment.run_of(job)), run.event) == ({"waits": "pass"}, "main")
    assert (job.attempts, starts.read_text()) == (1, "\n")

    deployment.revoke("lab")
    assert runner.wait(120) == 2
    assert deployment.log("lab").splitlines()[-1].replace(deployment.url, "URL") == snapshot


def test_a_volunteer_checks_a_runner_unseen_and_later_withdraws_its_card(
    project, deployment, shared, tmp_path, snapshot
):
    starts = shared / "starts"
    head = commit_checks(project, waits=f"flock {shared}/busy -c 'touch {starts}; sleep 600'")
    deployment.serve()
    config = deployment.configure("lab", 'forks = "never"')
    good, token = config.read_text(), config.with_suffix(".token").read_text()

    def runner(option, old="", new="", secret=token):
        config.write_text(good.replace(old, new))
        config.with_suffix(".token").write_text(secret)
        ran = project.gate("runner", "--config", config, option)
        return ran.code, ran.err

    for mistake in (
        {"old": deployment.url, "new": f"{deployment.url}/r/{NAME}"},
        {"secret": deployment.token("ada", "reader")},
        {"old": NAME, "new": "ada/kernels"},
        {"secret": deployment.token("other", "runner", ("team/other",))},
        {"old": str(project.root), "new": str(tmp_path / "gone")},
    ):
        code, log = runner("--check", **mistake)
        assert code == 2, log
        assert log.splitlines()[-1].replace(deployment.url, "URL") == snapshot
    code, log = runner("--check")
    assert code == 0 and "vulkan" in log
    assert [re.search(rf"(?m)^\S+ \S+ (.*{word}.*)", log)[1] for word in ("GPU", "forks")] == snapshot
    assert not deployment.slots()

    lending = deployment.runner("lab")
    deployment.until(starts.exists)
    assert runner("--leave")[0] == 2 and deployment.slots()
    lending.kill(), lending.wait()

    assert runner("--leave")[0] == 0 and not deployment.slots()
    deployment.until(lambda: subprocess.call(["flock", "--nonblock", shared / "busy", "true"]) == 0)
    assert not any(one.run or one.state == "error" for one in deployment.jobs(head))


@pytest.fixture
def driver(monkeypatch):
    """The version that probes find, as a list of one."""
    version = ["1"]
    monkeypatch.setattr(
        slots,
        "find_slots",
        lambda _: {"card": slots.RunnerSlot(SlotSettings(name="card"), [on(driver=version[0])[0].stack])},
    )
    return version


def test_story_2_a_changed_stack_is_offered_and_an_outage_is_outlived(configure, driver):
    client = FakeClient()
    client.down = True
    context = context_of(configure("probe_s = 0.01"), client)
    serving = in_background(Runner(context).run)
    until(Path(context.config.state, "lock").exists)
    client.down = False
    until(lambda: client.offers)
    driver[0] = "2"
    until(lambda: client.offers[-1].slots[0].stacks[0].driver_version == "2")

    with pytest.raises(UsageError, match=re.escape(context.config.state)):
        Runner(context_of(context.config, client)).run()
    context.stop.set()
    serving.join(60)
    assert client.offers[0].slots[0].stacks[0].driver_version == "1" and not serving.is_alive()


def test_a_card_takes_one_job_and_a_revoked_token_ends_it_and_the_runner(project, configure, driver):
    config, client, processes = configure(STALLED), FakeClient(), []
    client.leases = [lease_of(spec_of(project.commit()), id=name) for name in "ab"]

    def revoke():
        processes.append(stalled_process(config))
        until(lambda: not client.offers[-1].slots[0].free)
        client.down = Revoked("revoked")

    in_background(revoke)
    with pytest.raises(Revoked):
        Runner(context_of(config, client)).run()

    assert [lease.id for lease in client.leases] == ["b"] and has_ended(processes[0])


def test_a_stop_ends_the_wait_for_a_server_that_is_down(configure, driver, caplog):
    client = FakeClient()
    client.down = True
    context = context_of(configure().model_copy(update={"poll_s": 600.0}), client)
    serving = in_background(Runner(context).run)
    until(lambda: any(record.args == ("down",) for record in caplog.records))

    context.stop.set()
    serving.join(60)

    assert not serving.is_alive()
