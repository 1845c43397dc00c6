"""The workflows of `gate init`, linted and then run on two real Mesa versions."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from gate.engine.text import PLACEHOLDER
from gate.scaffold.write import RUNNER_FILE, WORKFLOW_FILE, write_starter
from tests.github.hosted import Delivery
from tests.github.rendering import Rendered
from tests.github.workflows import Actions
from tests.support import toolchains
from tests.support.benchmarks import drifting, figures

pytestmark = pytest.mark.slow

POLICY = """
[cards]
required = [{ card = "llvmpipe", driver = "Mesa < 23" }, { card = "llvmpipe", driver = "Mesa >= 26" }]
"""


@pytest.mark.parametrize("files", [[], ["sub dir/CMakeLists.txt", "sub dir/ggml/include/ggml.h"]])
def test_actionlint_finds_nothing(project, files):
    project.git("init", "--quiet")
    for name in files:
        project.write(name, "")
    write_starter(project.root / ("sub dir" if files else ""), force=False)
    lint = Path(toolchains.actionlint())

    done = subprocess.run(
        [lint, "-verbose", "-shellcheck", lint.with_name("shellcheck")],
        cwd=project.root,
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0 and "0 errors in 3 files" in done.stderr, done.stdout + done.stderr


@pytest.mark.parametrize("file", [WORKFLOW_FILE, RUNNER_FILE])
def test_a_changes_code_never_runs_beside_a_secret_or_a_token_that_writes(project, file):
    write_starter(project.root, force=False)
    workflow = yaml.safe_load((project.root / file).read_text())

    assert not {"pull_request", "pull_request_target"} & set(workflow[True])  # YAML reads "on" so
    for job in (job for job in workflow["jobs"].values() if "steps" in job):
        checkouts = [step["with"] for step in job["steps"] if "checkout" in step.get("uses", "")]
        assert not any("${{" in step.get("run", "") for step in job["steps"])
        if "self-hosted" in job["runs-on"]:
            assert job["permissions"] == {"contents": "read"} and job["if"] == "inputs.test == 'true'"
            assert "secrets." not in str([job, workflow["env"]])
            with_token = [step["name"] for step in job["steps"] if "github.token" in str(step)]
            assert len(with_token) == str([job, workflow["env"]]).count("github.token") == 1
            assert with_token[0].startswith("Fetch submodules")
            assert [one["persist-credentials"] for one in checkouts] == [False]
        else:
            assert all(one["ref"] == "${{ github.event.repository.default_branch }}" for one in checkouts)
        if job.get("environment") == "github-pages":
            assert {name for name, level in job["permissions"].items() if level == "write"} == {
                "pages",
                "id-token",
            }
        elif "GITHUB_TOKEN" in str(job):
            assert job["permissions"]["statuses"] == "write" and job["permissions"].get("checks") != "write"


@pytest.fixture
def actions(github, project, tmp_path):
    """examples/shader, with a runner on each Mesa."""
    toolchains.program("bwrap")
    project.copy_example("shader")
    suite = project.root / "gate_suite.py"
    suite.write_text(re.sub(r"@gate.kernel\(\n.*from_spirv.*\n\)\n", "", suite.read_text()))
    project.write("gate.toml", POLICY)
    write_starter(project.root, force=False)
    project.commit()
    project.git("switch", "--quiet", "--create", "change")
    runners = {"old": toolchains.old_mesa(), "new": toolchains.new_mesa()}
    hosted, env = github.host("team/kernels", project.root), project.env | toolchains.with_glslc()
    variables = {"GATE_RUNNERS": '["old", "new"]', "GATE_COMPARE_OPTIONS": "--no-bench"}
    return Actions(github, hosted, tmp_path / "actions", env, runners, variables)


@pytest.mark.vulkan
def test_truncating_float16_goes_red_on_one_driver_and_green_again_in_the_same_comment(
    actions, project, snapshot
):
    hosted, shader = actions.hosted, project.root / "to_f16.comp"
    rounding = shader.read_text()
    shader.write_text(rounding.replace("#ifdef TOWARD_ZERO", "#if 1"))
    project.write("gate.toml", '[[known_failure]]\ntest = "convert"\nreason = "mine"\nmessage = "."')
    number = hosted.open_pull(broken := project.commit(), fork=True)

    assert set(actions.trigger(hosted.workflow_run_event(number))) == {"plan", "old/cancel", "new/cancel"}
    assert hosted.verdict(broken) == "pending"
    approval = next(code for code in Rendered(hosted.reports(number)[0]["body"]).code if "/gate ok" in code)
    jobs = actions.trigger(hosted.comment_event(hosted.comment(number, approval)))

    assert [name for name in jobs if jobs[name] != "success"] == ["new/publish", "verdict"], actions.log
    (first,) = hosted.reports(number)
    red = Rendered(first["body"])
    assert hosted.verdict(broken) == "failure"
    assert [(driver[-6:], entry[0]) for _, driver, entry in red.tables[0][1:]] == [
        ("22.3.6", "✅"),
        ("26.2.3", "❌"),
    ]
    assert red.verdict == snapshot
    assert "toward zero" in red.text
    (case,) = actions.folder.glob("run-2/artifacts/gate-cases-new-1/*.npz")
    assert f"gate replay {case.name}" in red.code
    assert "https://github.invalid/team/kernels/actions/runs/2#artifacts" in red.links
    assert (actions.folder / "run-2/verdict/summary.md").read_text() in first["body"]

    shader.write_text(rounding + "// Fixed.\n")
    project.write("gate.toml", POLICY)
    hosted.push(number, fixed := project.commit())
    actions.runners["no-vulkan"] = {}  # its gate exits 3
    actions.variables["GATE_RUNNERS"] = '["no-vulkan", "old", "new"]'
    actions.variables["GATE_OPTIONAL_RUNNERS"] = '["switched-off"]'
    jobs = actions.trigger(hosted.comment_event(hosted.comment(number, f"/gate ok {fixed}")))

    assert [name for name in jobs if jobs[name] != "success"] == ["switched-off/kernels"], actions.log
    (second,) = hosted.reports(number)
    green = Rendered(second["body"])
    assert (hosted.verdict(broken), hosted.verdict(fixed)) == ("failure", "success"), actions.log
    assert second["id"] == first["id"] and [row[2][0] for row in green.tables[0][1:]] == ["✅", "✅"]
    assert green.verdict == snapshot
    assert "switched-off" in green.text


@pytest.mark.vulkan
def test_main_keeps_the_list_of_cards_and_fails_without_a_required_one(actions):
    hosted, tip = actions.hosted, actions.hosted.resolve("main")
    del actions.runners["old"]

    jobs = actions.trigger(hosted.push_event())

    assert (jobs["verdict"], hosted.verdict(tip)) == ("failure", "error"), actions.log
    assert "Mesa < 23" in hosted.status(tip)["description"]
    listed = hosted.git("show", "main:SUPPORTED_GPUS.md")
    assert listed, actions.log
    assert b"26.2.3" in listed and tip[:7].encode() in listed


SCRIPTED = """
env = ["LAB"]

[[test]]
name = "unit"
command = "sh test.sh"
format = "junit"
"""
PASSES = """echo '<testsuite><testcase name="a"/></testsuite>'\n"""
FAILS_ON_A = (
    f"""[ $LAB = a ] && echo '<testsuite><testcase name="a"><failure/></testcase></testsuite>' || {PASSES}"""
)


@pytest.fixture
def labs(github, project, tmp_path):
    """A project in a subfolder, with one quick test and the runners a and b."""
    project.write("gpu/gate.toml", SCRIPTED)
    project.write("gpu/test.sh", PASSES)
    project.git("init", "--quiet", "--initial-branch=main")
    write_starter(project.root / "gpu", force=False)
    project.commit()
    project.git("switch", "--quiet", "--create", "change")
    hosted, runners = github.host("team/kernels", project.root), {"a": {"LAB": "a"}, "b": {"LAB": "b"}}
    return Actions(github, hosted, tmp_path / "actions", project.env, runners, {"GATE_RUNNERS": '["a", "b"]'})


def open_and_test(actions, head):
    return actions.trigger(actions.hosted.workflow_run_event(actions.hosted.open_pull(head)))


@pytest.mark.parametrize(
    ("required", "optional", "script", "verdict"),
    [
        ('["a", "b"]', "", FAILS_ON_A, "failure"),
        ('["a", "b"]', "", PASSES, "pending"),
        ('["b"]', '["a", "c"]', FAILS_ON_A, "failure"),
        ('["a"]', '["b"]', PASSES, "success"),
    ],
    ids=["required-fails", "required-passes", "optional-fails", "optional-is-off"],
)
def test_a_result_is_posted_while_other_runners_are_offline(
    labs, project, required, optional, script, verdict
):
    project.write("gpu/test.sh", script)
    labs.variables |= {"GATE_RUNNERS": required, "GATE_OPTIONAL_RUNNERS": optional}
    labs.offline = {"b", "c"}

    jobs = open_and_test(labs, head := project.commit())

    assert (jobs["a/kernels"], jobs["b/kernels"]) == ("success", "queued"), labs.log
    assert labs.hosted.verdict(head) == verdict, labs.log
    assert ("failure" in jobs.values()) == (verdict == "failure")


def test_a_job_that_writes_no_run_file_is_red_and_gives_no_answer(labs, project):
    labs.runners["b"]["GATE_DB"] = "nonsense://"

    jobs = open_and_test(labs, head := project.commit())

    assert (jobs["a/kernels"], jobs["b/kernels"], labs.hosted.verdict(head)) == (
        "success",
        "failure",
        "error",
    )


def test_a_push_cancels_the_job_that_a_comment_started_for_that_pull_request_alone(labs, project):
    hosted, labs.offline = labs.hosted, {"a"}
    labs.variables["GATE_RUNNERS"] = '["a"]'
    started = []
    for head in (project.commit(), project.commit()):
        number = hosted.open_pull(head, fork=True)
        started.append(labs.trigger(hosted.comment_event(hosted.comment(number, f"/gate ok {head}"))))
    labs.trigger(hosted.comment_event(hosted.comment(number, f"/gate accept {head}")))
    assert [jobs["a/kernels"] for jobs in started] == ["queued", "queued"]

    hosted.push(number, project.commit())
    pushed = labs.trigger(hosted.workflow_run_event(number))

    assert [jobs["a/kernels"] for jobs in started] == ["queued", "cancelled"]
    assert "a/kernels" not in pushed  # the new commit is not approved


def test_the_starter_passes_only_once_a_kernel_replaces_the_placeholder(github, project, tmp_path):
    write_starter(project.root, force=False)
    project.commit()
    project.git("switch", "--quiet", "--create", "change")
    hosted, variables = github.host("team/kernels", project.root), {"GATE_COMPARE_OPTIONS": "--no-bench"}
    actions = Actions(github, hosted, tmp_path / "actions", project.env, {"self-hosted": {}}, variables)
    suite = project.root / "gate_suite.py"

    open_and_test(actions, untouched := project.commit())
    suite.write_text(suite.read_text().replace(PLACEHOLDER, "my_silu"))
    open_and_test(actions, declared := project.commit())

    assert (hosted.verdict(untouched), hosted.verdict(declared)) == ("error", "success"), actions.log


BIASED = """
[[bench]]
name = "t"
command = "case $PWD in */base/*) echo 1000;; *) echo 1015;; esac"
format = "regex"
pattern = '(\\d+)'
unit = "us"
"""


def test_running_the_workflow_by_hand_sets_the_margins_of_later_pull_requests(labs, project):
    """The second build of any commit is 1.5% slower."""
    hosted = labs.hosted
    labs.variables |= {"GATE_RUNNERS": '["a"]', "GATE_COMPARE_OPTIONS": "--seed 1 --profile smoke"}
    project.write("gpu/gate.toml", SCRIPTED + BIASED)
    project.git("branch", "--force", "main", project.commit())

    jobs = labs.trigger(
        Delivery("workflow_dispatch", {"repository": hosted.as_json(), "ref": "refs/heads/main"})
    )
    assert set(jobs.values()) == {"success"} and not hosted.statuses, labs.log
    open_and_test(labs, head := project.commit())

    run = json.loads((labs.folder / "run-2/artifacts/gate-runs-a-1/a.1.json").read_text())
    (entry,) = (entry for entry in run["benchmarks"] if entry["name"] == "t")
    assert entry["margin"] > 0.015 and hosted.verdict(head) == "success", labs.log


def test_a_push_that_tightens_another_branchs_policy_withdraws_its_pull_requests_passes(labs, project):
    hosted = labs.hosted
    labs.variables["GATE_RUNNERS"] = '["a"]'
    project.git("branch", "release")
    labs.trigger(hosted.workflow_run_event(hosted.open_pull(head := project.commit(), base="release")))
    assert hosted.verdict(head) == "success", labs.log
    project.git("switch", "--quiet", "release")
    project.write("gpu/gate.toml", SCRIPTED + '[cards]\nrequired = ["RTX 3090"]\n')
    run = {"event": "push", "conclusion": "success", "head_sha": project.commit(), "head_branch": "release"}

    jobs = labs.trigger(hosted.event("workflow_run", action="completed", workflow_run=run))

    assert (jobs, hosted.verdict(head)) == ({"plan": "success"}, "error"), labs.log


@pytest.fixture
def timed(github, project, tmp_path):
    """A project whose benchmark has lost 5% since its release, with one runner."""
    project.git("init", "--quiet", "--initial-branch=main")
    project.write("gate.toml", "")
    write_starter(project.root, force=False)
    (project.root / "gate_suite.py").unlink(missing_ok=True)
    drifting(project, [0.05])
    project.git("switch", "--quiet", "--create", "change")
    variables = {"GATE_RUNNERS": '["a"]', "GATE_SITE": "true"}
    return Actions(
        github,
        github.host("team/kernels", project.root),
        tmp_path / "actions",
        project.env,
        {"a": {}},
        variables,
    )


def test_the_schedule_finds_drift_and_the_site_shows_it_beside_a_slower_pull_request(timed, project):
    hosted = timed.hosted
    weekly = timed.trigger(Delivery("schedule", {"schedule": "17 3 * * 1", "repository": hosted.as_json()}))
    figures(project, "figures", decode=200, prefill=500)
    jobs = open_and_test(timed, project.commit())

    assert (weekly["verdict"], weekly["site"], jobs["site"]) == ("failure", "success", "success"), timed.log
    assert hosted.verdict(hosted.resolve("main")) is None
    assert "5.0% slower than v1.0" in (timed.folder / "run-1/verdict/summary.md").read_text()
    assert "5.0% slower than v1.0" in (timed.folder / "pages/index.html").read_text()
    page = (timed.folder / "pages/pulls/1.html").read_text()
    assert re.search('class="verdict red">Failed: 1 performance regression.*Slowest: speed/decode', page)
    assert "#1 Change 1" in page and "https://github.invalid/team/kernels/pull/1" in page


@pytest.mark.parametrize(("setting", "result"), [("", None), ("true", "failure"), ("private", "success")])
def test_a_private_repositorys_site_is_published_only_if_that_is_asked_for(labs, setting, result):
    labs.hosted.private = True
    labs.variables |= {"GATE_RUNNERS": '["a"]', "GATE_SITE": setting}

    jobs = labs.trigger(labs.hosted.push_event())

    assert (jobs.get("site"), (labs.folder / "pages").exists()) == (result, result == "success"), labs.log
