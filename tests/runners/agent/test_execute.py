"""`gate job`, on real repositories."""

import hashlib
import json

import pytest
from typer.testing import CliRunner

from gate.cli import app
from gate.engine.gating.jobs import JobResult
from tests.support.agent import NAME, answer, commit_checks, outcomes, spec_of


@pytest.fixture
def job(project, tmp_path, here, monkeypatch):
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")  # the command sets it, and this puts it back

    def run(spec, *options):
        (tmp_path / "order.json").write_text(spec if isinstance(spec, str) else spec.model_dump_json())
        (output := tmp_path / "result.json").unlink(missing_ok=True)
        given = [tmp_path / "order.json", "--repository", project.root, "--output", output, *options]
        ran = CliRunner().invoke(app, ["job", *map(str, given)])
        return ran, output.exists() and JobResult.model_validate_json(output.read_text())

    return run


@pytest.mark.slow
def test_a_change_that_edits_its_own_settings_gains_nothing(project, job, monkeypatch):
    monkeypatch.setenv("BY_BASE", "1")
    monkeypatch.setenv("BY_HEAD", "1")
    conditions = {"passed_on": 'test -n "$BY_BASE"', "kept_back": 'test -z "$BY_HEAD"'}
    base = commit_checks(project, 'env = ["BY_BASE"]\n', **conditions, sums="true")
    excuse = '[[known_failure]]\ntest = "sums"\nreason = "mine"\nmessage = "no"\n'
    head = commit_checks(
        project, f'env = ["BY_HEAD"]\nassets = ["absent"]\n{excuse}', **conditions, sums="false"
    )

    ran, result = job(spec_of(head, "compare", base=base, event="pr", pr=27))

    run = result.run
    assert outcomes(run) == {"passed_on": "pass", "kept_back": "pass", "sums": "fail"}
    assert ran.exit_code == 1 and run.failed
    assert (run.repository, run.commit, run.event, run.pr, run.dirty) == (NAME, head, "pr", 27, False)
    assert (run.base.repository, run.base.commit, run.base.pr) == (NAME, base, None)
    assert len(project.git("worktree", "list").splitlines()) == 1 and not (project.root / ".gate").exists()


@pytest.mark.slow
def test_a_run_of_main_has_its_assets_and_requires_its_backends(project, job, tmp_path):
    (tmp_path / "model[1].bin").write_bytes(b"weights")
    head = commit_checks(project, 'assets = ["models/*"]\n', reads='grep -q weights "models/m[1].bin"')
    asset = f"--asset=models/m[1].bin={tmp_path}/model[1].bin"

    ran, result = job(spec_of(head), asset, "--json", tmp_path / "run.json")

    assert (ran.exit_code, outcomes(result.run), result.run.event) == (0, {"reads": "pass"}, "main")
    assert result.run.assets == {"models/m[1].bin": hashlib.sha256(b"weights").hexdigest()}
    assert json.loads((tmp_path / "run.json").read_text())["id"] == result.run.id
    ran, result = job(spec_of(head, backends=["cuda"]), asset)
    assert (ran.exit_code, [gap.kind for gap in result.run.gaps]) == (3, ["backend_failed"])
    assert "models/*" in job(spec_of(head))[1].error


@pytest.mark.slow
def test_story_1_a_bisection_is_sent_to_another_card(project, job):
    commits = [commit_checks(project, sums=condition) for condition in ("true", "true", "false", "false")]

    ran, result = job(spec_of(commits[-1], "bisect", base=commits[0]))

    assert (ran.exit_code, result.bisection["culprit"]) == (0, commits[2])


def test_a_project_without_tests_is_no_pass_and_a_missing_commit_no_run(project, job, snapshot):
    ran, result = job(spec_of(project.commit()))
    assert (ran.exit_code, result.run.bundled, result.run.gaps[0].kind) == (3, False, "nothing_tested")
    assert job(spec_of("1" * 40))[1].error == snapshot
    assert job(spec_of(project.commit(), "compare"))[1].error == snapshot


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "Invalid JSON"),
        ('{"kind": "run", "repository": "a/b", "head": "main"}', "head: "),
    ],
)
def test_a_bad_job_spec_is_refused_with_its_cause(job, text, cause):
    ran, result = job(text)
    assert cause in str(ran.exception) and not result


@pytest.mark.slow
def test_a_change_to_documents_passes_on_a_runner_that_owes_a_backend(project, configure):
    base = commit_checks(project, passes="true")
    project.write("README.md", "words")

    result = answer(configure(), spec_of(project.commit(), "compare", base=base, backends=["cuda"]))

    assert (result.run.affects_nothing, result.run.exit_code) == (True, 0)
