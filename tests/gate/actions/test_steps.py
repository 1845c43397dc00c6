"""`gate plan` and `gate publish`, in this process, on made-up run files."""

import re
import subprocess
from itertools import count

import pytest
from typer.testing import CliRunner

from gate.actions import events, run_store
from gate.actions.run_store import GitRefRunStore, StoredRun
from gate.cli import app
from gate.engine.errors import InfrastructureError, UsageError
from gate.engine.gating.policy import accepting
from gate.engine.text import PLACEHOLDER
from gate.github.transport import Transient
from tests.github.fake import LOGINS, MODES
from tests.github.rendering import Rendered
from tests.support.records import run_of
from tests.support.runs import broken, compared, slowed


@pytest.fixture
def gate(github, hosted, project, tmp_path, monkeypatch):
    """Runs a command as a workflow's step does, in a clone. Any runs become its files, with main as base."""
    subprocess.run(["git", "clone", "--quiet", "--branch=main", hosted.path, tmp_path / "clone"], check=True)
    monkeypatch.chdir(tmp_path / "clone")
    monkeypatch.setattr("os.environ", dict(project.env))
    numbers = count()

    def run(command, delivery, *runs, options=(), mode="actions", **env):
        (folder := tmp_path / f"runs-{next(numbers)}").mkdir()
        for number, one in enumerate(runs):
            text = one if isinstance(one, str) else one.model_dump_json()
            (folder / f"r{number}.1.json").write_text(text.replace("b" * 40, hosted.resolve("main")))
        if delivery:
            (tmp_path / "event").write_bytes(delivery.body)
            env |= {"GITHUB_EVENT_NAME": delivery.event, "GITHUB_EVENT_PATH": str(tmp_path / "event")}
        arguments = [command, str(folder), *options] if command == "publish" else [command, *options]
        return CliRunner().invoke(app, arguments, env=github.environment(mode) | env, catch_exceptions=False)

    return run


@pytest.fixture
def head(hosted):
    return hosted.resolve("change")


@pytest.fixture
def opened(hosted, head):
    return hosted.workflow_run_event(hosted.open_pull(head))


def planned(gate, delivery):
    return dict(line.split("=", 1) for line in gate("plan", delivery).stdout.splitlines())


def comment(hosted):
    (only,) = hosted.reports(1)
    return Rendered(only["body"])


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_each_token_mode_goes_red_then_green_in_one_comment(gate, hosted, project, head, opened, mode):
    gate("plan", opened, mode=mode, options=["--runners", '["r0"]'])
    assert comment(hosted).state == "pending" and hosted.verdict(head) != "success"
    assert gate("publish", opened, broken(commit=head), mode=mode).exit_code == 1

    hosted.push(1, fix := project.commit())
    assert gate("publish", hosted.workflow_run_event(1), compared(commit=fix), mode=mode).exit_code == 0

    assert (hosted.verdict(head), hosted.verdict(fix)) == ("failure", "success")
    assert [one["user"]["login"] for one in hosted.comments] == [LOGINS[mode]]
    assert fix[:7] in comment(hosted).code and bool(hosted.statuses) == (mode != "app")


@pytest.mark.slow
def test_runs_against_an_earlier_base_are_not_published(gate, hosted, project, head, snapshot):
    project.git("branch", "feature", head)
    event = hosted.workflow_run_event(hosted.open_pull(top := project.commit(), base="feature"))
    base = planned(gate, event)["base"]
    hosted.edit(1, base="main")

    with pytest.raises(InfrastructureError) as raised:
        gate("publish", event, compared(commit=top), options=["--base", base])
    assert str(raised.value) == snapshot

    assert (
        gate("publish", event, compared(commit=top), options=["--base", hosted.resolve("main")]).exit_code
        == 0
    )


def test_the_starters_placeholder_passes_no_commit(gate, head, opened):
    run = compared(commit=head)
    results = [result.model_copy(update={"kernel": PLACEHOLDER}) for result in run.results]

    assert gate("publish", opened, run.model_copy(update={"results": results})).exit_code == 3


def test_a_change_that_edits_its_own_policy_gets_nowhere(gate, hosted, project):
    project.write("gate.toml", '[cards]\nrequired = ["V100"]')
    event = hosted.workflow_run_event(hosted.open_pull(head := project.commit()))
    subprocess.run(["git", "pull", "--quiet", "origin", "change"], check=True)  # even if it is checked out

    assert gate("publish", event, compared(commit=head, card="V100")).exit_code == 3
    assert hosted.verdict(head) == "error" and "RTX 2080 Ti" in comment(hosted).verdict


def test_a_policy_that_cannot_be_read_passes_nothing(gate, hosted, project, head, opened):
    project.git("switch", "--quiet", "main")
    project.write("gate.toml", "[cards")
    project.commit()

    assert gate("publish", opened, compared(commit=head)).exit_code == 3
    assert "gate.toml:1" in comment(hosted).verdict


@pytest.mark.slow
def test_a_run_file_decides_nothing_but_its_results(gate, hosted, head, opened):
    main = hosted.resolve("main")
    plain = run_of({"matmul": "pass"}).model_copy(update={"commit": head})
    files = [compared(commit=main, pr=2), accepting(slowed(commit=head), [""]), plain]

    assert [gate("publish", opened, one).exit_code for one in files] == [3, 1, 3]
    assert hosted.verdict(main) is None and {one["number"] for one in hosted.comments} == {1}


def test_files_that_hold_no_run_and_silent_runners_are_named(gate, hosted, head, opened, snapshot):
    whole = compared(commit=head).model_dump_json()
    files = (whole[:-40], "[" * 100_000, "", whole.replace("gate_suite.py", "\\ud800"))

    ran = gate("publish", opened, *files, options=["--runners", '["r0", "v100"]'])

    assert ran.exit_code == 3 and comment(hosted).text.count(".1.json: ") == 4
    assert re.findall("v100.*", comment(hosted).text)[-1] == snapshot


@pytest.mark.slow
def test_an_old_commit_does_not_overwrite_a_newer_one(gate, hosted, project, head, opened):
    directly = hosted.pull_request_event(1)
    hosted.push(1, newer := project.commit())
    gate("publish", hosted.workflow_run_event(1), broken(commit=newer))

    for late in (opened, directly):
        assert planned(gate, late)["test"] == "false"
        gate("publish", late, compared(commit=head))

    assert hosted.verdict(newer) == "failure" and comment(hosted).state == "failure"


@pytest.mark.slow
def test_a_fork_runs_only_at_the_commit_that_a_maintainer_approved(gate, hosted, project, head, snapshot):
    hosted.open_pull(head, fork=True)
    ignored = [
        hosted.comment(1, f"/gate ok {head}", author="stranger"),
        hosted.comment(1, f"> /gate ok {head}\n\nNot yet."),
        hosted.comment(1, f"/gate ok {head[:12]}"),
    ]
    for event in (*map(hosted.comment_event, ignored), hosted.workflow_run_event(1)):
        assert planned(gate, event)["test"] == "false"
    assert gate("publish", hosted.workflow_run_event(1), compared(commit=head)).exit_code == 3
    assert comment(hosted).state == "approval"
    replies = [one["body"] for one in hosted.comments if one["body"].startswith("gate:")]
    assert [reply.replace(head, "HEAD").replace(head[:12], "SHORT") for reply in replies] == snapshot

    approval = hosted.comment_event(hosted.comment(1, f"Fine.\r\n/gate OK {head.upper()}\r\n"))
    wanted = {"test": "true", "head": head, "base": hosted.resolve("main"), "fork": "true"}
    assert wanted.items() <= planned(gate, approval).items()

    hosted.push(1, pushed := project.commit())
    assert planned(gate, approval)["test"] == planned(gate, hosted.workflow_run_event(1))["test"] == "false"
    assert hosted.verdict(pushed) == "pending"


@pytest.mark.slow
def test_one_runners_failure_is_posted_while_another_is_still_awaited(gate, hosted, project, head, opened):
    options = ["--keep", "--runners", '["r0", "v100"]', "--after", "r0"]
    assert gate("publish", opened, compared(commit=head), options=options).exit_code == 0
    assert hosted.verdict(head) == "pending"

    assert gate("publish", opened, options=options[:-2]).exit_code == 3
    assert gate("publish", opened, broken(commit=head), options=options).exit_code == 1


@pytest.mark.slow
@pytest.mark.parametrize(("runners", "code"), [("--runners", 3), ("--optional-runners", 0)])
def test_a_listed_runner_must_send_a_file_even_where_the_required_card_passed(
    gate, head, opened, runners, code
):
    passed, labels = compared(commit=head), [runners, '["r1"]']

    for second in ([], ["{"], [compared(commit=head, card="V100", complete=False)]):
        assert gate("publish", opened, passed, *second, options=labels).exit_code == code


@pytest.mark.parametrize(
    ("whole", "cut", "code"), [("r.10.json", "r.9.json", 0), ("r.1.json", "r.2.json", 3)]
)
def test_a_runners_newest_attempt_must_be_readable(gate, head, hosted, opened, tmp_path, whole, cut, code):
    (tmp_path / whole).write_text(compared(commit=head, base=hosted.resolve("main")).model_dump_json())
    (tmp_path / cut).write_text("{")

    assert gate("publish", opened, options=[str(tmp_path / whole), str(tmp_path / cut)]).exit_code == code


@pytest.mark.slow
def test_the_policy_is_that_of_the_project_in_this_folder(gate, hosted, project, tmp_path, monkeypatch):
    project.git("switch", "--quiet", "main")
    project.write("gpu/gate.toml", '[cards]\nrequired = ["V100"]')
    project.commit()
    subprocess.run(["git", "pull", "--quiet"], check=True)
    project.git("switch", "--quiet", "--detach")
    event = hosted.workflow_run_event(hosted.open_pull(head := project.commit()))
    turing, volta = (compared(commit=head, folder="gpu", card=card) for card in ("RTX 2080 Ti", "V100"))
    assert gate("publish", event, turing).exit_code == 3  # the top folder's policy is not this project's

    monkeypatch.chdir(tmp_path / "clone/gpu")

    assert [gate("publish", event, run).exit_code for run in (turing, volta)] == [3, 0]


@pytest.mark.slow
def test_a_push_lists_the_open_pull_requests_once(gate, github, hosted, head):
    github.page_size = 1
    for _ in range(9):
        hosted.open_pull("main")
    event = hosted.workflow_run_event(hosted.open_pull(head))

    gate("plan", event)
    for options in (["--runners", '["r0"]', "--after", "r0"], []):
        assert gate("publish", event, compared(commit=head), options=["--keep", *options]).exit_code == 0

    assert github.requests.count(("pulls/list", 200)) == 10 + 3  # and one lookup by branch for each step


@pytest.mark.slow
def test_a_policy_change_is_noticed_although_its_push_skipped_the_workflow(
    gate, hosted, project, head, opened
):
    first = run_of({"matmul": "pass"}).model_copy(update={"commit": hosted.resolve("main")})
    gate("publish", hosted.push_event(), first, options=["--keep"])
    gate("publish", opened, compared(commit=head), options=["--keep"])
    project.git("switch", "--quiet", "main")
    project.write("gate.toml", '[cards]\nrequired = ["V100"]')
    skipped = project.commit()
    project.commit()

    gate("plan", hosted.push_event(before=skipped), options=["--keep"])

    assert hosted.verdict(head) == "error" and f"/gate ok {head}" in comment(hosted).text


def test_a_run_of_a_pushed_commit_does_not_pass_a_pull_request_that_it_heads(gate, hosted, head, opened):
    plain = run_of({"matmul": "pass"}).model_copy(update={"commit": head})
    options = ["--repository", hosted.name, "--commit", head]

    assert gate("publish", None, plain, options=options).exit_code == 3
    hosted.edit(1, state="closed")
    assert gate("publish", None, plain, options=options).exit_code == 0


def test_a_draft_is_tested_only_when_asked(gate, hosted, head):
    hosted.open_pull(head, draft=True)

    assert planned(gate, hosted.workflow_run_event(1))["test"] == "false" and not hosted.comments
    assert planned(gate, hosted.comment_event(hosted.comment(1, f"/gate ok {head}")))["test"] == "true"


@pytest.mark.slow
def test_an_acceptance_needs_no_new_run_and_follows_the_change_into_the_queue(
    gate, hosted, project, head, opened
):
    hosted.comment(1, f"/gate accept {head}", author="stranger")
    hosted.comment(1, f"/gate accept {hosted.resolve('main')}")
    assert gate("publish", opened, slowed(commit=head), options=["--keep"]).exit_code == 1
    assert gate("publish", opened, compared(commit=head), options=["--keep"]).exit_code == 1  # a lucky rerun

    accepted = hosted.comment_event(hosted.comment(1, f"/gate accept {head} prefill"))
    assert {"test": "false", "publish": "true"}.items() <= planned(gate, accepted).items()
    assert gate("publish", accepted, options=["--keep"]).exit_code == 0
    assert hosted.verdict(head) == "success" and re.search("maintainer.*prefill", comment(hosted).text)

    queue = hosted.merge_group_event(merged := project.commit())
    assert {"head": merged, "base": hosted.resolve("main")}.items() <= planned(gate, queue).items()
    assert gate("publish", queue, slowed(commit=merged)).exit_code == 0
    assert hosted.verdict(merged) == "success" and merged[:7] not in comment(hosted).code


@pytest.mark.slow
def test_nothing_passes_when_the_runs_cannot_be_kept(gate, hosted, head, opened):
    subprocess.run(["git", "remote", "set-url", "origin", "missing"], check=True)

    assert gate("publish", opened, compared(commit=head), options=["--keep"]).exit_code == 3
    assert "'missing'" in comment(hosted).verdict  # git's own error names the remote


@pytest.mark.slow
def test_the_store_loses_no_run_to_a_race_and_drops_only_a_stacks_oldest(gate, tmp_path, monkeypatch):
    store, replace = GitRefRunStore(tmp_path / "clone", "refs/gate/main"), GitRefRunStore._replace
    rare, *runs = (StoredRun(run, "7") for run in (compared(card="V100"), compared(), compared(), compared()))

    def overtaken(*arguments):
        monkeypatch.setattr(GitRefRunStore, "_replace", replace)
        store.add([rare])
        replace(*arguments)

    monkeypatch.setattr(GitRefRunStore, "_replace", overtaken)
    monkeypatch.setattr(run_store, "MAX_RUNS_PER_STACK", 1)
    for one in (*runs, runs[-1]):
        store.add([one])

    assert sorted(store.read(), key=lambda one: one.run.started_at) == [rare, *runs[1:]]


@pytest.mark.slow
def test_it_waits_for_github_within_a_bound(gate, github, hosted, head, opened, monkeypatch, tmp_path):
    monkeypatch.setattr(events, "sleep", (pauses := []).append)
    github.fail("pulls/list", 403, headers={"retry-after": 30})
    github.fail("repos/create-commit-status", 502, after_write=True)
    github.fail("issues/create-comment", 502, after_write=True)

    assert gate("publish", opened, compared(commit=head)).exit_code == 0
    assert (pauses, len(hosted.statuses), len(hosted.comments)) == ([30, 1, 1], 1, 1)

    github.fail("repos/create-commit-status", 429, headers={"retry-after": 3600})
    with pytest.raises(InfrastructureError, match="--wait"):
        gate("publish", opened, broken(commit=head), GITHUB_STEP_SUMMARY=str(tmp_path / "summary"))
    assert Rendered((tmp_path / "summary").read_text()).state == "failure" and len(pauses) == 3


def test_the_pauses_double_until_the_tries_are_spent(monkeypatch):
    monkeypatch.setattr(events, "sleep", (pauses := []).append)

    def unanswered():
        raise Transient("no reply")

    with pytest.raises(Transient):
        events.Retry(budget_s=300)(unanswered)

    assert pauses == [1, 2, 4, 8, 16, 32, 64]


def test_a_dry_run_only_prints(gate, github, hosted, head, opened):
    for event in (None, opened):
        ran = gate("publish", event, broken(commit=head), options=["--dry-run", "--keep"])
        assert ran.exit_code == 1 and re.search("RTX 2080 Ti.*required", ran.stdout)

    assert not github.writes and not hosted.git("for-each-ref", "refs/gate")


def test_another_ci_names_the_commit_itself(gate, hosted, head, opened):
    options = ["--repository", hosted.name, "--commit", "origin/change", "--pr", "1"]

    assert gate("publish", None, compared(commit=head), options=options, mode="personal").exit_code == 0
    assert hosted.verdict(head) == "success" and comment(hosted).state == "success"


@pytest.mark.parametrize(
    "options",
    ["", "--pr 1", "--commit main", "--runners v100,a100", "--dry-run"],
    ids=lambda text: text or "none",
)
def test_bad_usage_is_explained(gate, options, snapshot):
    with pytest.raises(UsageError) as raised:
        gate("publish", None, options=options.split())

    assert str(raised.value) == snapshot


@pytest.mark.slow
def test_a_comparison_with_an_outdated_base_does_not_count(gate, hosted, project):
    outdated = hosted.resolve("main")
    project.git("checkout", "--quiet", "main")
    project.commit()
    head = project.git("commit-tree", "main^{tree}", "-p", "main", "-m", "change")
    event = hosted.workflow_run_event(hosted.open_pull(head))

    assert gate("publish", event, compared(commit=head, base=outdated)).exit_code == 3
    assert gate("publish", event, compared(commit=head)).exit_code == 0


def test_a_squash_merge_costs_no_look_at_the_pull_requests(gate, github, hosted, project, opened):
    before = hosted.resolve("main")
    squashed = project.git(
        "-c", "user.email=noreply@github.com", "commit-tree", "main^{tree}", "-p", "main", "-m", "squashed"
    )
    project.git("update-ref", "refs/heads/main", squashed)

    gate("plan", hosted.push_event(before=before))

    assert ("pulls/list", 200) not in github.requests


@pytest.mark.slow
def test_one_run_does_not_count_for_two_runners(gate, head, opened):
    run, options = compared(commit=head), ["--runners", '["r0", "r1"]']

    assert gate("publish", opened, run, run, options=options).exit_code == 3
    assert gate("publish", opened, run, compared(commit=head), options=options).exit_code == 0


@pytest.mark.parametrize(("outcome", "code"), [("error", 3), ("unsupported", 0)])
def test_a_listed_runner_must_answer_even_if_its_card_is_not_required(gate, hosted, project, outcome, code):
    project.git("checkout", "--quiet", "main")
    project.write("gate.toml", '[cards]\nrequired = ["RTX 2080 Ti"]')
    project.commit()
    head = project.git("commit-tree", "main^{tree}", "-p", "main", "-m", "change")
    runs = compared(commit=head), compared({"matmul": outcome}, commit=head, card="V100")
    event = hosted.workflow_run_event(hosted.open_pull(head))

    assert gate("publish", event, *runs, options=["--runners", '["r0", "r1"]']).exit_code == code


def test_a_policy_file_of_another_name_is_refused(gate, head, opened):
    with pytest.raises(UsageError, match=r"gate\.tml"):
        gate("publish", opened, compared(commit=head), options=["--policy", "gate.tml"])


@pytest.mark.slow
def test_the_shards_of_two_runners_give_one_verdict(gate, hosted, head, opened):
    first, second = (compared({f"test{n}": "pass"}, commit=head, shard=(n, 2)) for n in (1, 2))
    runners = ["--runners", '["r0", "r1"]']

    assert gate("publish", opened, first).exit_code == 3
    assert gate("publish", opened, first, second, options=runners).exit_code == 0
    assert hosted.verdict(head) == "success"
