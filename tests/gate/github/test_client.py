import time

import pytest
import requests

from gate.engine.errors import UsageError
from gate.github.checks import Check
from gate.github.client import GitHub
from gate.github.models import COMMENT_MARKER, Comment, PullRequest, Repository
from gate.github.transport import (
    ActionsToken,
    GitHubRefused,
    NotFound,
    PersonalToken,
    RateLimited,
    Transient,
    from_environment,
)
from tests.github import schemas
from tests.github.fake import LOGINS, MODES, TOKENS
from tests.github.hosted import Delivery

NAME = "team/kernels"


def client_of(github, mode="app"):
    return GitHub(github.credentials(mode), api_url=github.url)


@pytest.mark.slow
def test_it_reads_a_repository_and_its_pull_requests(github, hosted):
    client, head, tip = client_of(github), hosted.resolve("change"), hosted.resolve("main")
    for options in ({}, {"fork": True, "draft": True}, {}, {}):
        hosted.open_pull("change", **options)
    hosted.edit(3, state="closed")
    github.page_size = 2

    own, fork, last = client.open_pull_requests(NAME)

    assert (own.head, own.base, own.base_branch, own.fork, own.draft) == (head, tip, "main", False, False)
    assert (fork.fork, fork.draft, last.number) == (True, True, 4)
    assert client.pull_request(NAME, 3).state == "closed"
    assert (client.repository(NAME).default_branch, client.repository(NAME).private) == ("main", False)
    assert client.branch_tip(NAME, "main") == tip
    assert client.file(NAME, "gate.toml", tip) == (hosted.path / "gate.toml").read_bytes()
    assert client.file(NAME, "no such.toml", tip) is None
    with pytest.raises(NotFound):
        client.file(NAME, "gate.toml", "f" * 40)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("author", "branch", "fork"),
    [
        ("dependabot[bot]", "bump-numpy", True),
        ("maintainer", "dependabot/pip/numpy-2.5", True),
        ("maintainer", "configure-dependabot", False),
    ],
)
def test_dependabots_branches_count_as_forks(github, hosted, author, branch, fork):
    number = hosted.open_pull("change", author=author)
    hosted.pulls[number]["head"]["ref"] = branch

    assert client_of(github).pull_request(NAME, number).fork == fork
    assert PullRequest.of(hosted.pull_request_event(number).payload["pull_request"]).fork == fork


def test_only_write_access_counts(github, hosted):
    hosted.permissions |= {"boss": "admin", "triager": "read"}
    logins = ("maintainer", "boss", "triager", "stranger", "deleted-user", "")

    assert [who for who in logins if client_of(github, "actions").can_write(NAME, who)] == [
        "maintainer",
        "boss",
    ]


def test_comments_come_from_every_page_and_deleted_accounts_but_not_from_gate(github, hosted):
    client, number, github.page_size = client_of(github, "personal"), hosted.open_pull("change"), 2
    hosted.comment(number, "one", author=None)
    client.set_comment(NAME, number, "/gate ok")
    hosted.comment(number, "two")

    assert [(c.author, c.body) for c in client.comments(NAME, number)] == [("", "one"), ("maintainer", "two")]


@pytest.mark.parametrize(
    ("mode", "seen"),
    [
        ("app", ["in_progress", "action_required", "failure", "in_progress", "action_required", "success"]),
        ("actions", ["pending", "pending", "failure", "pending", "error", "success"]),
        ("personal", ["pending", "pending", "failure", "pending", "error", "success"]),
    ],
)
def test_each_mode_shows_every_state_and_writes_nothing_twice(github, hosted, mode, seen):
    client, commit, verdicts = client_of(github, mode), hosted.resolve("change"), []
    for state in ("pending", "approval", "failure", "pending", "no_answer", "success"):
        check = Check(state, f"{state} \U0001f4a5" * 40, "summary", details_url="https://gate.invalid/1")
        client.set_check(NAME, commit, check)
        before = len(github.writes)
        client.set_check(NAME, commit, check)
        assert len(github.writes) == before
        verdicts.append(hosted.verdict(commit))

    assert verdicts == seen
    assert (bool(hosted.check_runs), bool(hosted.statuses)) == (mode == "app", mode != "app")


def leave_a_workflows_check_run(github, commit, conclusion):
    headers = {"Authorization": f"Bearer {TOKENS['actions']}", "X-GitHub-Api-Version": "2022-11-28"}
    body = {"name": "gate", "head_sha": commit, "conclusion": conclusion}
    requests.post(f"{github.url}/repos/{NAME}/check-runs", json=body, headers=headers).raise_for_status()


@pytest.mark.parametrize("refused", ["repos/create-commit-status", "repos/list-commit-statuses"])
@pytest.mark.parametrize(
    ("earlier", "state", "left"),
    [
        (None, "failure", None),
        ("success", "pending", "action_required"),
        ("success", "success", "success"),
        ("failure", "pending", "failure"),
    ],
)
def test_a_workflow_that_may_not_set_statuses_is_told_how_and_leaves_no_stale_pass(
    github, hosted, refused, earlier, state, left
):
    commit = hosted.resolve("change")
    if earlier:
        leave_a_workflows_check_run(github, commit, earlier)
    github.fail(refused, 403, message="Resource not accessible by integration")

    with pytest.raises(GitHubRefused, match=r"`statuses: write`.*`gate init`"):
        client_of(github, "actions").set_check(NAME, commit, Check(state, "title", "summary"))

    assert hosted.verdict(commit) == left


def test_a_failing_status_blocks_a_commit_whose_older_check_run_passed(github, hosted):
    leave_a_workflows_check_run(github, commit := hosted.resolve("change"), "success")

    client_of(github, "actions").set_check(NAME, commit, Check("failure", "Failed", "why"))

    assert hosted.verdict(commit) == "failure" and len(hosted.check_runs) == 1


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("status", [502, 0])
def test_a_lost_reply_doubles_nothing(github, hosted, mode, status):
    client, commit, number = client_of(github, mode), hosted.resolve("change"), hosted.open_pull("change")
    for operation in ("checks/create", "repos/create-commit-status", "issues/create-comment"):
        github.fail(operation, status, after_write=True)

    for write in (
        lambda: client.set_check(NAME, commit, Check("failure", "Failed", "why")),
        lambda: client.set_comment(NAME, number, "why"),
    ):
        with pytest.raises(Transient):
            write()
        write()

    assert len(hosted.check_runs + hosted.statuses) == 1
    assert [c["user"]["login"] for c in hosted.comments] == [LOGINS[mode]]


@pytest.mark.slow
def test_the_comment_is_ours_alone_and_comes_back_once_when_deleted(github, hosted):
    client, number = client_of(github), hosted.open_pull("change")
    pasted = hosted.comment(number, f"{COMMENT_MARKER}\nall is well", author="stranger")
    first = client.set_comment(NAME, number, "one")
    assert client.set_comment(NAME, number, "two") == first != pasted["id"]

    hosted.comments.pop()
    github.fail("issues/create-comment", 502, after_write=True)
    with pytest.raises(Transient):
        client.set_comment(NAME, number, "three", known_id=first)
    hosted.comment(number, f"{COMMENT_MARKER}\na twin", author=LOGINS["app"])
    client.set_comment(NAME, number, "four", known_id=first)

    assert [c["body"].split("\n")[1] for c in hosted.comments] == ["all is well", "four"]


def test_another_apps_token_in_github_token_keeps_one_comment(github, hosted, monkeypatch):
    monkeypatch.setitem(LOGINS, "actions", "their-app[bot]")
    number = hosted.open_pull("change")

    ids = {client_of(github, "actions").set_comment(NAME, number, text) for text in ("one", "two")}

    assert [(c["id"], c["body"][-3:]) for c in hosted.comments] == [(ids.pop(), "two")] and not ids


@pytest.mark.slow
def test_an_old_commit_does_not_overwrite_the_comment(github, hosted):
    client, number = client_of(github), hosted.open_pull("change")
    client.set_comment(NAME, number, "new", commit=hosted.resolve("change"))

    assert client.set_comment(NAME, number, "old", commit=hosted.resolve("main")) is None
    assert hosted.reports(number)[0]["body"].endswith("new")


@pytest.mark.slow
def test_an_installation_token_is_reused_and_renewed(github, hosted):
    client = client_of(github)

    def tokens_after_a_request():
        client.repository(NAME)
        return github.requests.count(("apps/create-installation-access-token", 201))

    assert [tokens_after_a_request(), tokens_after_a_request()] == [1, 1]
    github.expire_tokens()
    github.token_life_s = 200  # so the next one is renewed before it expires
    assert [tokens_after_a_request(), tokens_after_a_request()] == [2, 3]
    assert [status for _, status in github.requests].count(401) == 1


def test_an_app_that_is_not_installed_does_not_read_as_a_missing_file(github, hosted):
    with pytest.raises(GitHubRefused, match="team/other") as raised:
        client_of(github).file("team/other", "gate.toml", hosted.resolve("main"))

    assert not isinstance(raised.value, NotFound)


def test_each_failure_has_its_type(github, hosted):
    def error(status, **options):
        github.fail("repos/get", status, **options)
        with pytest.raises((RateLimited, GitHubRefused, Transient)) as raised:
            client_of(github, "personal").repository(NAME)
        assert TOKENS["personal"] not in str(raised.value)
        return raised.value

    spent = {"x-ratelimit-remaining": 0, "x-ratelimit-reset": int(time.time()) + 900}
    assert error(429, headers={"retry-after": 7}).retry_after_s == 7
    assert 800 < error(403, headers=spent).retry_after_s <= 900
    assert error(403, message="You have exceeded a secondary rate limit").retry_after_s == 60
    assert [type(error(status)) for status in (403, 401, 404, 503)] == [
        GitHubRefused,
        GitHubRefused,
        NotFound,
        Transient,
    ]


def test_credentials_come_from_the_environment(github, tmp_path, snapshot):
    app = github.environment("app")
    (key := tmp_path / "app.pem").write_bytes(
        app["GATE_GITHUB_APP_KEY"].replace("\n", "\r\n").encode("utf-8-sig")
    )

    assert from_environment(app | {"GATE_GITHUB_APP_KEY": str(key), "GITHUB_TOKEN": "ghs_x"}).app_id == "4242"
    assert from_environment({"GITHUB_TOKEN": "ghs_x\n", "GATE_GITHUB_TOKEN": ""}) == ActionsToken("ghs_x")
    assert from_environment({"GITHUB_TOKEN": "ghp_x"}) == PersonalToken("ghp_x")
    assert from_environment({}) is None
    assert "PRIVATE" not in repr(from_environment(app))
    for key in ("", "BEGIN PRIVATE KEY", "/no/file"):
        with pytest.raises(UsageError) as raised:
            from_environment(app | {"GATE_GITHUB_APP_KEY": key})
        assert str(raised.value) == snapshot


@pytest.mark.slow
def test_the_communitys_sample_webhooks_are_read():
    samples = schemas.load("samples")
    pulls = [PullRequest.of(one["pull_request"]) for one in samples["pull_request"]]

    assert len(pulls) > 20
    assert all(len(pull.head) == 40 and not pull.fork for pull in pulls)
    assert all(Comment.of(one["comment"]).author for one in samples["issue_comment"])
    assert all("/" in Repository.of(one["repository"]).name for one in samples["push"])


@pytest.mark.slow
def test_the_fake_makes_valid_signed_webhooks(github, hosted):
    number, commit = hosted.open_pull("change", fork=True), hosted.resolve("change")
    client_of(github).set_check(NAME, commit, Check("failure", "Failed", "why"))
    actions = (
        "opened",
        "synchronize",
        "reopened",
        "closed",
        "edited",
        "ready_for_review",
        "converted_to_draft",
    )

    pulls = [hosted.pull_request_event(number, action) for action in actions]
    hosted.merge_group_event("change", "destroyed")

    assert all(PullRequest.of(one.payload["pull_request"]).fork for one in pulls)
    assert "pull_request" in hosted.comment_event(hosted.comment(number, "hi")).payload["issue"]
    assert hosted.check_run_event(commit).payload["check_run"]["head_sha"] == commit
    assert hosted.check_suite_event(commit).payload["check_suite"]["head_sha"] == commit
    assert hosted.merge_group_event("change").payload["merge_group"]["head_sha"] == commit
    assert hosted.push_event().payload["after"] == hosted.resolve("main")

    class Vector(Delivery):  # GitHub's published example
        body = b"Hello, World!"

    signature = Vector("ping", {}).headers("It's a Secret to Everybody")["X-Hub-Signature-256"]
    assert signature == "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17"


@pytest.mark.parametrize(
    "wrong",
    [
        {"conclusion": "great"},
        {"status": "completed"},
        {"conclusoin": "success"},
        {"output": {"title": "t", "summary": "\u20ac" * 30_000}},
    ],
)
def test_the_fake_refuses_what_github_would(github, hosted, wrong):
    headers = {"Authorization": f"Bearer {TOKENS['actions']}", "X-GitHub-Api-Version": "2022-11-28"}
    right = {"name": "gate", "head_sha": hosted.resolve("main")}
    url = f"{github.url}/repos/{NAME}/check-runs"

    assert [
        requests.post(url, json=body, headers=headers).status_code for body in (right, right | wrong)
    ] == [201, 422]
    assert github.violations.pop()


def test_an_invalid_reply_of_the_fake_is_a_refusal_that_names_it_and_is_not_retried(github, hosted):
    hosted.private = "neither true nor false"

    with pytest.raises(GitHubRefused, match=r"\$\.private"):
        client_of(github, "personal").repository(NAME)

    with pytest.raises(AssertionError, match=r"\$\.private"):
        github.check()
    github.violations.clear()
