"""From a pull request to its verdict, with nothing faked but GitHub."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import requests

from gate.engine.cases import saved
from tests.support import toolchains
from tests.support.agent import NAME, commit_checks, outcomes
from tests.support.agent_server import Deployment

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


def truncate_and_mend(project, deployment, *, fork):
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

    hosted.push(1, mended := with_shader(project))
    assert tested(mended, "synchronize") == {"22.3.6": 0, "26.2.3": 0}
    deployment.until(lambda: hosted.verdict(mended) == "success")
    green = deployment.until(lambda: shows(mended[:7]) and shows(r"\|.*26\.2\.3.*\|.*pass"))
    assert green["id"] == red["id"] and "toward zero" not in green["body"]
    assert hosted.verdict(truncating) == "failure"
    return red["body"]


def test_story_1_a_forks_truncation_is_red_on_one_driver_and_its_fix_is_green(project, shader, deployment):
    deployment.runner("old", more=SANDBOX, env=toolchains.old_mesa())
    deployment.runner("new", more=SANDBOX, env=toolchains.new_mesa())
    deployment.serve()

    red = truncate_and_mend(project, deployment, fork=True)

    case = requests.get(re.search(rf"{deployment.url}\S+?\.npz", red)[0], timeout=30)
    (path := project.root / "case.npz").write_bytes(case.content)
    assert saved.load(path).origin.kernel == "to_f16"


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

    truncate_and_mend(project, deployment, fork=False)

    assert deployment.log("login").count("is Slurm job") >= 4


def test_killing_the_runner_and_the_server_in_a_job_loses_no_result(project, deployment, shared):
    starts, go = shared / "starts", shared / "go"
    head = commit_checks(project, waits=f"echo >> {starts}; until test -e {go}; do sleep 0.05; done")
    deployment.callback(go.touch)
    runner, server = deployment.runner("lab", 'forks = "never"'), deployment.serve(lease_s=1)
    deployment.until(starts.exists)

    runner.kill(), server.kill(), runner.wait(), server.wait()
    runner = deployment.runner("lab")
    deployment.until(lambda: "is picked up again" in deployment.log("lab"))
    go.touch()
    deployment.until(lambda: "the result is kept" in deployment.log("lab"))
    runner.kill(), runner.wait()
    runner, _ = deployment.runner("lab"), deployment.serve()

    (job,) = deployment.finished(head, 1)
    assert (outcomes(run := deployment.run_of(job)), run.event) == ({"waits": "pass"}, "main")
    assert (job.attempts, starts.read_text()) == (1, "\n")

    deployment.revoke("lab")
    assert runner.wait(120) == 2 and "it is unknown, or was revoked" in deployment.log("lab")


def test_a_volunteer_checks_a_runner_unseen_and_later_withdraws_its_card(
    project, deployment, shared, tmp_path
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

    for mistake, cause in (
        ({"old": deployment.url, "new": f"{deployment.url}/r/{NAME}"}, "address of its front page"),
        ({"secret": deployment.token("ada", "reader")}, "(this needs a token with the role runner,"),
        ({"old": NAME, "new": "ada/kernels"}, "no job will come for ada/kernels"),
        ({"secret": deployment.token("other", "runner", ("team/other",))}, f"no job will come for {NAME}"),
        ({"old": str(project.root), "new": str(tmp_path / "gone")}, f"git cannot read {NAME}: "),
    ):
        code, said = runner("--check", **mistake)
        assert code == 2 and cause in said, said
    code, said = runner("--check")
    assert code == 0 and "vulkan is unusable" in said and "no GPU is usable here" in said
    assert "its own branches run in the sandbox" in said and "forks are refused" in said
    assert not deployment.slots()

    lending = deployment.runner("lab")
    deployment.until(starts.exists)
    assert "stop it first" in runner("--leave")[1] and deployment.slots()
    lending.kill(), lending.wait()

    assert runner("--leave")[0] == 0 and not deployment.slots()
    deployment.until(lambda: subprocess.call(["flock", "--nonblock", shared / "busy", "true"]) == 0)
    assert not any(one.run or one.state == "error" for one in deployment.jobs(head))
