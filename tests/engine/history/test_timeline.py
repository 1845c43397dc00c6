"""Which code is the latest, and which counts for the main branch."""

from datetime import timedelta
from itertools import count

import pytest

from tests.support.records import START, run_of

FAILS, PASSES = {"gemm": "fail"}, {"gemm": "pass"}


@pytest.fixture
def commit(project, monkeypatch):
    """Commit a change on a day, and return the fields by which a run names it."""
    numbers = count()

    def commit(day):
        monkeypatch.setenv("GIT_COMMITTER_DATE", (START + timedelta(days=day)).isoformat())
        project.write(f"{next(numbers)}.txt", "")
        project.commit()
        return head(project)

    return commit


def head(project):
    commit, tree = project.git("show", "--no-patch", "--format=%H %T").split()
    return {"commit": commit, "tree": tree, "repository": "project"}


def at(code, outcomes, **fields):
    return run_of(outcomes, commit=None).model_copy(update=code | fields)


def label(code):
    return code["commit"][:7]


def test_ancestry_outranks_time(record, commit):
    parent, child = commit(day=9), commit(day=1)
    record.add(at(child, FAILS), at(parent, PASSES))

    assert record.main_rows() == [("fail", label(child))]


def test_without_git_time_decides_and_then_the_order_of_storage(record):
    def reported(commit, day, outcomes):
        return at({"commit": commit}, outcomes, source="reported", started_at=START + timedelta(days=day))

    record.add(reported("ccccccc", 2, FAILS), reported("bbbbbbb", 1, PASSES))
    assert record.main_rows() == [("fail", "ccccccc")]

    record.add(reported("aaaaaaa", 2, PASSES))
    assert record.main_rows() == [("pass", "aaaaaaa")]

    record.add(reported("ccccccc", 5, FAILS))  # rerunning old code does not make it new
    assert record.main_rows() == [("pass", "aaaaaaa")]


def test_a_short_hash_is_the_same_commit_as_the_whole_one(record, commit):
    code = commit(day=1)
    record.add(at(code, FAILS), at({"commit": label(code).upper()}, PASSES))

    assert record.main_rows() == record.main_rows("--commit", "HEAD") == [("fail", label(code))]


def test_a_pass_on_a_merged_branch_that_lacked_the_bug_does_not_close_it(record, project, commit):
    root, bug = commit(day=1), commit(day=2)
    project.git("switch", "--quiet", "--create", "side", root["commit"])
    side = commit(day=3)
    project.git("switch", "--quiet", "main")
    project.git("merge", "--quiet", "--no-edit", "side")
    record.add(at(bug, FAILS), at(side, PASSES))
    assert record.main_rows() == [("fail", label(bug))]

    record.add(at(head(project), PASSES))
    assert record.main_rows() == [("pass", label(head(project)))]


@pytest.mark.slow
@pytest.mark.parametrize("main_moves", [False, True])
@pytest.mark.parametrize("merge", ["--squash", "--no-ff"])
def test_a_prs_result_counts_once_the_same_tree_lands(record, project, commit, merge, main_moves):
    bug = commit(day=1)
    project.git("switch", "--quiet", "--create", "fix")
    fix = commit(day=2)
    record.add(at(bug, FAILS), at(fix, PASSES, event="pr", pr=27))
    assert [row["code"]["line"] for row in record.json()["rows"]] == ["", "PR 27"]
    assert record.main_rows() == [("fail", label(bug))]

    project.git("switch", "--quiet", "main")
    if main_moves:
        commit(day=3)
    project.git("merge", "--quiet", merge, "--no-commit", "fix")
    project.commit()

    assert record.main_rows() == [("fail", label(bug)) if main_moves else ("pass", label(head(project)))]


def test_without_git_a_run_on_main_shows_which_tree_landed(record):
    record.add(run_of(PASSES, commit=2, tree="t", event="pr", pr=27))
    assert record.main_rows() == []

    record.add(run_of(PASSES, commit=3, tree="t", event="main", card="T4"))
    assert record.main_rows() == [("pass", "3333333")] * 2


@pytest.mark.slow
def test_work_that_is_not_on_main_is_shown_but_never_counts(record, project, commit):
    code = commit(day=1)
    project.git("switch", "--quiet", "--detach")
    detached = commit(day=2)
    record.add(at(code, FAILS, dirty=True, changes="c"), at(detached, PASSES), at({"repository": ""}, PASSES))
    assert record.main_rows() == []
    assert record.gate("supported").code == 3
    assert not (project.root / "SUPPORTED_GPUS.md").exists()

    record.add(at(code, PASSES), at(code, FAILS, dirty=True, changes="d"))
    card = record.card()

    assert record.main_rows() == [("pass", label(code))]
    assert card["open_failures"] == []
    assert [span["first_bad"]["line"] for span in card["unmerged_failures"]][:1] == ["uncommitted changes"]


def test_the_only_branch_is_the_main_one_whatever_its_name(record, project, commit):
    code = commit(day=1)
    project.git("branch", "--move", "trunk")
    record.add(at(code, PASSES, event="branch", branch="trunk"))

    assert record.main_rows() == [("pass", label(code))]


def test_another_repositorys_results_are_not_ours_unless_its_commit_is(record, commit):
    code = commit(day=1)
    record.add(at(code, FAILS, repository="fork/project"), run_of(PASSES, card="T4", repository="other/port"))

    assert record.supported_rows("card") == [["RTX 2080 Ti"]]
    assert [row["card"] for row in record.supported("--repository", "other/port")["rows"]] == ["T4"]


@pytest.mark.slow
def test_results_go_stale_by_commits(record, project, commit):
    first, _, third = commit(day=1), commit(day=2), commit(day=3)
    record.add(at(first, PASSES), at(third, PASSES, devices=run_of({}, card="T4").devices))

    for commits, stale in [(2, []), (1, ["RTX 2080 Ti"])]:
        project.write("gate.toml", f"[cards]\nstale_after_commits = {commits}")

        assert [row["card"] for row in record.supported()["rows"] if row["stale"]] == stale


def test_an_old_gate_that_ran_last_is_not_the_latest(record):
    record.add(
        run_of(FAILS, bundled=True, gate_version="0.10.0"), run_of(PASSES, bundled=True, gate_version="0.9.0")
    )

    assert record.main_rows() == [("fail", "gate 0.10.0")]
