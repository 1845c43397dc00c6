"""Pages, the static site and `gate report` give one status, wherever a run came from."""

import json
import random
import re
import uuid

import pytest

from gate.db.server import commits
from tests.support.records import run_of
from tests.support.server import World, database, repository, sqlite, template  # noqa: F401
from tests.support.simulated_runner import AMPERE, NAME, TURING

pytestmark = pytest.mark.slow
OURS = f"/r/{NAME}"
FAILING_LOG = '<testsuite><testcase name="a"><failure message="wrong"/></testcase></testsuite>'


@pytest.fixture
def served(record, repository, github, database):  # noqa: F811
    """A server, and a clone whose commands use its database."""
    repository.git("remote", "add", "origin", f"https://github.invalid/{NAME}")
    record.use(database._name)
    world = World(repository, github, database)
    with world.http:
        world.poll()
        yield world


def statuses(rows):
    return sorted(
        (r["card"], r["source"], r["code"]["label"], r["status"]) for r in rows if r["project"] == NAME
    )


def tone_of(world, card):
    return re.search('class="verdict (\\w+)', world.http.get(f"{OURS}/cards/{card}").text)[1]


def import_run(record, run, *options):
    (path := record.project.root.parent / "run.json").write_text(run.model_dump_json())
    ran = record.gate("import", path, *options)
    assert ran.code == 0, ran
    return ran.out


def commit_on(project, *parents):
    """Each has a tree of its own, since a run counts for main if main has its tree."""
    project.write("file", uuid.uuid4().hex)
    project.git("add", "file")
    return project.git(
        "commit-tree", project.git("write-tree"), *(f"-p{parent}" for parent in parents), "-mChange"
    )


def generate(world, record, rng):
    """Pushes, pull requests and merges, with runs from the project, from forks and from pasted logs."""
    project, known = record.project, [record.project.git("rev-parse", "main")]
    for _ in range(8):
        kind = rng.choice(["push", "push", "pull", "branch", "merge"])
        parents = {"branch": [rng.choice(known)], "merge": ["main", rng.choice(known)]}.get(kind, ["main"])
        head = commit_on(project, *parents)
        if kind == "pull":
            world.open(head)
        elif kind != "branch":
            project.git("update-ref", "refs/heads/main", head)
        known.append(head)
    for _ in range(14):
        commit, card = rng.choice(known), rng.choice([TURING, AMPERE])
        run = run_of({"a": rng.choice(["pass", "pass", "fail", "error"])}, card=card, id=str(uuid.uuid4()))
        origin = {"repository": rng.choice([NAME, NAME.upper(), "volunteer/kernels", "kernels"])}
        origin |= {"commit": commit[: rng.choice([7, 40])], "event": rng.choice(["local", "main", "branch"])}
        import_run(record, run.model_copy(update=origin | {"source": rng.choice(["measured", "reported"])}))


@pytest.mark.parametrize("seed", range(6))
def test_generated_histories_get_one_status_everywhere(served, record, monkeypatch, tmp_path, seed):
    generate(served, record, random.Random(seed))

    for has_polled in (False, True):
        reported = statuses(record.json()["rows"])
        assert statuses(served.http.get(f"{OURS}/matrix.json").json()["rows"]) == reported
        assert record.gate("site", tmp_path / "site").code == 0
        assert statuses(json.loads((tmp_path / "site/matrix.json").read_text())["rows"]) == reported
        for card in {card for card, *_ in reported}:
            on_main = {row["status"] for row in record.card(card)["drivers"] if not row["code"]["line"]}
            tone = tone_of(served, card)
            assert (tone == "red") == ("fail" in on_main) and (tone != "green" or "pass" in on_main)
        if not has_polled:
            served.poll()
    monkeypatch.chdir(tmp_path)
    assert statuses(record.json()["rows"]) == reported, "outside a clone"


@pytest.mark.parametrize("is_a_pull_request", [True, False])
def test_a_log_for_a_commit_off_main_does_not_fail_main(
    served, record, monkeypatch, tmp_path, is_a_pull_request
):
    served.runner()
    head = commit_on(record.project, "main")
    if is_a_pull_request:
        served.open(head)
    (log := tmp_path / "junit.xml").write_text(FAILING_LOG)
    monkeypatch.chdir(tmp_path)  # where no clone can place the commit

    chosen = [] if is_a_pull_request else ["--repository", NAME]
    assert (
        record.gate(
            "import", log, "--card", TURING, "--backend", "vulkan", "--commit", head[:9], *chosen
        ).code
        == 0
    )
    if not is_a_pull_request:
        served.poll()

    lines = {
        row["status"]: row["code"]["line"] for row in record.card()["drivers"] if row["source"] == "reported"
    }
    assert lines == {"fail": "PR 1" if is_a_pull_request else "not on main"}
    assert tone_of(served, TURING) == "green"


@pytest.mark.parametrize("name", ["volunteer/kernels", "kernels"])
def test_a_forks_run_is_filed_under_the_project_that_has_its_commit(
    served, record, monkeypatch, tmp_path, name
):
    tip = record.project.git("rev-parse", "main")
    monkeypatch.chdir(tmp_path)
    ours, theirs = (
        run_of({"a": "pass"}, repository=name, card=card, event="main") for card in (AMPERE, "A40")
    )
    ours = ours.model_copy(update={"commit": tip})

    filed, left = import_run(record, ours), import_run(record, theirs)

    assert f"filed under {NAME}" in filed and tone_of(served, AMPERE) == "green"
    assert served.http.get(f"{OURS}/runs/{ours.id}/run.json").json()["repository"] == name
    assert f"its commit {'1' * 12} is not known there" in left and "--repository" in left
    assert served.http.get(f"{OURS}/cards/A40").status_code == 404
    assert f"filed under {NAME}" in import_run(record, theirs, "--repository", NAME)
    assert served.http.get(f"{OURS}/cards/A40").status_code == 200


def test_the_server_reads_only_the_commits_that_it_lacks(served, record):
    project = record.project
    for _ in range(3):
        project.git("update-ref", "refs/heads/main", served.commit())
    served.github.page_size = 2
    served.github.requests.clear()

    served.poll()
    served.poll()

    with served.database.reading() as connection:
        assert commits.placed(connection, NAME) == set(project.git("rev-list", "main").split())
    assert [name for name, _ in served.github.requests].count("repos/list-commits") == 2
