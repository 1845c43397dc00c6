"""The run files, the saved case and the refs of release 0.1.0."""

import json
import shutil

import pytest

from gate.engine.records import Run
from tests.e2e.released import stored


def opened(name, **changes):
    return Run.model_validate(json.loads(stored.run_file(name).read_text()) | changes)


@pytest.mark.parametrize("path", stored.RUN_FILES, ids=lambda path: path.stem)
def test_a_run_file_keeps_every_field(path):
    old = stored.in_todays_format(json.loads(path.read_text()))

    assert stored.losses(old, Run.model_validate_json(path.read_text()).model_dump(mode="json")) == []


@pytest.mark.parametrize(
    ("name", "code"),
    [("pass", 0), ("failure", 1), ("compile", 0), ("comparison", 1), ("calibration", 0), ("imported", 0)],
)
def test_a_run_file_keeps_its_verdict(name, code):
    assert opened(name).exit_code == code


def test_an_untested_backend_and_a_comparisons_gap_still_leave_no_answer():
    assert [(gap.kind, gap.backend) for gap in opened("failure").gaps] == [("backend_untested", "cuda")]
    assert [gap.kind for gap in opened("comparison").gaps] == ["unclassified"]


def test_what_was_accepted_stays_accepted_and_nothing_else_is():
    run = opened("comparison")

    assert [bench.name for bench in run.benchmarks if bench.accepted] == ["made-up/decode"]
    assert [ratio.name for ratio in run.comparison.ratios if ratio.accepted] == ["decode over prefill"]
    assert [(change.kind, change.blocking) for change in run.comparison.changes] == [("vanished", True)]


def test_a_slowdown_that_a_ratio_excused_is_not_taken_for_an_accepted_one():
    """Dropping the run's acceptances would then make it block."""
    benchmarks = json.loads(stored.run_file("comparison").read_text())["benchmarks"]

    run = opened("comparison", benchmarks=[bench | {"note": ""} for bench in benchmarks])

    assert [bench.name for bench in run.benchmarks if bench.accepted] == []


@pytest.mark.slow
def test_the_saved_case_fails_on_the_bug_and_passes_without_it(clone):
    assert clone.gate("replay", stored.CASE).code == 0

    clone.git("switch", "--quiet", "tail")
    replayed = clone.gate("replay", stored.CASE)

    assert replayed.code == 1, replayed
    assert "out[0, 0]" in replayed.out


@pytest.mark.slow
def test_the_saved_case_pins_a_known_failure(clone):
    clone.git("switch", "--quiet", "tail")
    shutil.copy(stored.CASE, clone.root / "tail.npz")
    entry = 'test = "my_silu"\nreason = "drops the tail"\ncase = "tail.npz"\nwhere = "cols % 8 != 0"\n'
    clone.write("gate.toml", f"{(clone.root / 'gate.toml').read_text()}[[known_failure]]\n{entry}")

    ran = clone.run()

    assert ran.outcomes["cpu/silu/my_silu[F32]"] == "known_failure", ran
    assert ran.code == 0, ran


@pytest.fixture
def hosted(github, origin):
    return github.host(stored.NAME, origin)


@pytest.fixture
def publish(clone, github, tmp_path):
    def published(delivery, *files):
        (event := tmp_path / "event").write_bytes(delivery.body)
        env = {"GITHUB_EVENT_NAME": delivery.event, "GITHUB_EVENT_PATH": str(event)}
        return clone.gate("publish", *files, "--keep", env=github.environment("actions") | env)

    return published


@pytest.mark.slow
def test_a_failure_that_the_release_kept_outlasts_a_pass(clone, hosted, publish, tmp_path):
    event = hosted.workflow_run_event(hosted.open_pull("race"))
    passing = clone.run("main", "origin/race", command="compare")
    assert passing.code == 0, passing

    assert publish(event, tmp_path / "run.json").code == 1
    assert hosted.verdict(hosted.resolve("race")) == "failure"

    for ref in hosted.git("for-each-ref", "--format=%(refname)", "refs/gate/").split():
        hosted.git("update-ref", "-d", ref)
    assert publish(event, tmp_path / "run.json").code == 0


@pytest.mark.slow
def test_the_runs_of_main_that_the_release_kept_are_recorded(clone, hosted, publish, tmp_path):
    publish(hosted.push_event(), tmp_path / "no-runs")

    rows = json.loads(clone.gate("report", "--format", "json").out)["rows"]

    assert {(row["status"], *row["runs"]) for row in rows} == {("pass", opened("pass").id)}
