"""`gate drift` in real repositories. Their benchmark prints its figures, so no test depends on a clock."""

import json
import re

import pytest

from gate.engine.errors import UsageError
from gate.engine.gating.policy import DriftPolicy
from gate.runners.bisect.anchor import anchor_of
from tests.support.benchmarks import drifting


def drift(project, *args):
    return project.run(*args, command="drift")


@pytest.mark.slow
def test_ten_commits_that_each_pass_are_drift_together(project):
    commits = drifting(project, [0.008] * 10)

    ran = drift(project)

    assert project.compare().code == 0
    assert ran.code == 1 and ran.verdicts == {"speed/prefill": "same", "speed/decode": "slower"}, ran
    assert ran.out.startswith("DRIFT: speed/decode is 8.3% slower than v1.0; many commits are behind it")
    parts = ran.run["drift"]["parts"]
    assert parts[-1]["commit"] == commits[-1] and sum(part["commits"] for part in parts) == 10
    assert all(part["loss"] == pytest.approx(1.008 ** part["commits"] - 1) for part in parts)
    assert "8.3% slower than v1.0" in project.gate("report").out


@pytest.mark.slow
def test_one_commit_is_named_and_a_newer_anchor_clears_it(project):
    commits = drifting(project, [0, 0.06, 0, 0])

    ran, cleared = drift(project), drift(project, "--anchor", commits[1])

    assert (ran.code, ran.run["drift"]["cause"]) == (1, "one_commit"), ran
    assert f"one commit is behind it: {commits[1][:7]}" in ran.out
    assert cleared.code == 0 and cleared.out.startswith("NO DRIFT"), cleared


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "text"),
    [("figures", ""), ("gate.toml", "build = 'false'")],
    ids=["prints-nothing", "does-not-build"],
)
def test_a_head_that_cannot_be_timed_gives_no_answer(project, file, text):
    drifting(project, [0])
    project.write(file, text + "\n" + (project.root / "gate.toml").read_text() * (file == "gate.toml"))
    project.commit()

    ran = drift(project)

    assert ran.code == 3 and ran.out.startswith("NO ANSWER"), ran


@pytest.mark.slow
def test_a_job_with_no_base_takes_the_last_release(project):
    head = drifting(project, [0.05])[-1]
    spec = {"kind": "drift", "repository": "team/kernels", "head": head, "event": "main"}
    project.write("job.json", json.dumps(spec))

    ran = project.gate("job", "job.json", "--repository", ".", "--output", "result.json")

    run = json.loads((project.root / "result.json").read_text())["run"]
    assert (ran.code, run["drift"]["anchor_name"], run["repository"]) == (1, "v1.0", "team/kernels"), ran


def test_the_anchor_is_the_last_release_before_the_head_or_else_older_code(project, monkeypatch):
    commits = []
    for day in (1, 20, 28, 30):
        monkeypatch.setenv("GIT_COMMITTER_DATE", f"2026-01-{day:02}T00:00:00Z")
        commits.append(project.commit())

    def anchor(**settings):
        found = anchor_of(project.root, commits[-1], DriftPolicy(**settings))
        return commits.index(found.commit), found.name

    assert [anchor(), anchor(days=7)] == [(0, "the first commit"), (1, "the code of 7 days before")]
    for tag, number in {"v1": 0, "v2": 1, "nightly": 2, "v3": 3}.items():
        project.git("tag", tag, commits[number])
    assert [anchor(), anchor(anchor="v1"), anchor(tags="", days=1)[0]] == [(1, "v2"), (0, "v1"), 2]
    with pytest.raises(UsageError, match=re.escape("v3 does not come before")):
        anchor(anchor="v3")
