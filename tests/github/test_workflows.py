"""The workflows of `gate init`, linted and then run on two real Mesa versions."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml

from gate.starter.writing import WORKFLOW_FILE, write_starter
from tests import rigs
from tests.github.rendering import Rendered
from tests.github.workflows import Actions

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
    lint = Path(rigs.actionlint())

    done = subprocess.run(
        [lint, "-verbose", "-shellcheck", lint.with_name("shellcheck")],
        cwd=project.root,
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0 and "0 errors in 2 files" in done.stderr, done.stdout + done.stderr


def test_a_changes_code_never_runs_beside_a_secret_or_a_token_that_writes(project):
    write_starter(project.root, force=False)
    workflow = yaml.safe_load((project.root / WORKFLOW_FILE).read_text())

    assert not {"pull_request", "pull_request_target"} & set(workflow[True])  # YAML reads "on" so
    for job in workflow["jobs"].values():
        checkouts = [step["with"] for step in job["steps"] if "checkout" in step.get("uses", "")]
        assert not any("${{" in step.get("run", "") for step in job["steps"])
        if "self-hosted" in job["runs-on"]:
            assert job["permissions"] == {"contents": "read"} and "outputs.test == 'true'" in job["if"]
            assert not re.search(r"secrets\.|github\.token", str([job, workflow["env"]]))
            assert [one["persist-credentials"] for one in checkouts] == [False]
        else:
            assert all(one["ref"] == "${{ github.event.repository.default_branch }}" for one in checkouts)


@pytest.fixture
def actions(github, project, tmp_path):
    """examples/shader, with a runner on each Mesa."""
    rigs.program("bwrap")
    project.copy_example("shader")
    suite = project.root / "gate_suite.py"
    suite.write_text(re.sub(r"@gate.kernel\(\n.*from_spirv.*\n\)\n", "", suite.read_text()))
    project.write("gate.toml", POLICY)
    write_starter(project.root, force=False)
    project.commit()
    project.git("switch", "--quiet", "--create", "change")
    runners = {"old": rigs.old_mesa(), "new": rigs.new_mesa()}
    hosted, env = github.host("team/kernels", project.root), project.env | rigs.with_glslc()
    variables = {"GATE_RUNNERS": '["old", "new"]', "GATE_COMPARE_OPTIONS": "--no-bench"}
    return Actions(github, hosted, tmp_path / "actions", env, runners, variables)


def test_truncating_float16_goes_red_on_one_driver_and_green_again_in_the_same_comment(actions, project):
    hosted, shader = actions.hosted, project.root / "to_f16.comp"
    rounding = shader.read_text()
    shader.write_text(rounding.replace("#ifdef TOWARD_ZERO", "#if 1"))
    project.write("gate.toml", '[[known_failure]]\ntest = "convert"\nreason = "mine"\nmessage = "."')
    number = hosted.open_pull(broken := project.commit(), fork=True)

    assert actions.trigger(hosted.workflow_run_event(number)) == {"plan": "success"}
    assert hosted.verdict(broken) == "pending"
    approval = next(code for code in Rendered(hosted.reports(number)[0]["body"]).code if "/gate ok" in code)
    jobs = actions.trigger(hosted.comment_event(hosted.comment(number, approval)))

    assert jobs == {"plan": "success", "kernels": "failure", "publish": "failure"}, actions.log
    (first,) = hosted.reports(number)
    red = Rendered(first["body"])
    assert hosted.verdict(broken) == "failure"
    assert [(driver[-6:], cell[0]) for _, driver, cell in red.tables[0][1:]] == [
        ("22.3.6", "✅"),
        ("26.2.3", "❌"),
    ]
    assert "1 new failure on llvmpipe (software device)" in red.verdict and "toward zero" in red.text
    (case,) = actions.folder.glob("run-2/artifacts/gate-cases-new-1/*.npz")
    assert f"gate replay {case.name}" in red.code
    assert "https://github.invalid/team/kernels/actions/runs/2#artifacts" in red.links
    assert (actions.folder / "run-2/publish-/summary.md").read_text() in first["body"]

    shader.write_text(rounding + "// Mended.\n")
    project.write("gate.toml", POLICY)
    hosted.push(number, mended := project.commit())
    actions.variables["GATE_OPTIONAL_RUNNERS"] = '["switched-off"]'
    actions.trigger(hosted.comment_event(hosted.comment(number, f"/gate ok {mended}")))

    (second,) = hosted.reports(number)
    green = Rendered(second["body"])
    assert (hosted.verdict(broken), hosted.verdict(mended)) == ("failure", "success"), actions.log
    assert second["id"] == first["id"] and [row[2][0] for row in green.tables[0][1:]] == ["✅", "✅"]
    assert "no GPU was tested" in green.verdict and "switched-off: not tested" in green.text


def test_main_keeps_the_list_of_cards_and_fails_without_a_required_one(actions):
    hosted, tip = actions.hosted, actions.hosted.resolve("main")
    del actions.runners["old"]

    jobs = actions.trigger(hosted.push_event())

    assert (jobs["publish"], hosted.verdict(tip)) == ("failure", "error"), actions.log
    assert "llvmpipe with Mesa < 23" in hosted.status(tip)["description"]
    listed = hosted.git("show", "main:SUPPORTED_GPUS.md")
    assert listed, actions.log
    assert b"26.2.3" in listed and tip[:7].encode() in listed
