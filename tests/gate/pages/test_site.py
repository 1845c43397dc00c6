"""`gate site`: its files, its limits, and what it refuses."""

import html
import json
import re
from xml.etree import ElementTree

import pytest

from gate.db.connection import Database, database_url
from gate.db.server import repositories
from gate.engine.records.comparison import Comparison
from gate.pages import site
from tests.support import page_data
from tests.support.page_data import CASE, HOSTILE, PRIVATE, PUBLIC
from tests.support.records import run_of, timing


@pytest.fixture
def out(record):
    return record.project.root.parent / "site"


@pytest.fixture
def served(record):
    return page_data.filled(record.url)


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def broken_links(folder):
    return [
        (page.name, link)
        for page in folder.rglob("*.html")
        for link in re.findall('<a [^>]*href="([^"]*)"', page.read_text())
        if not link.startswith("https://") and not (page.parent / html.unescape(link)).is_file()
    ]


def test_every_link_has_its_file_and_hostile_names_stay_text(record, served, out):
    assert record.gate("site", out, "--repository", PUBLIC.upper()).code == 0

    files = files_in(out)
    pages = [content.decode() for name, content in files.items() if name.endswith(".html")]
    assert broken_links(out) == []
    assert all(re.fullmatch(r"[\w./-]+", name) and ".." not in name for name in files)
    assert files[f"runs/compared/cases/{CASE}"] == b"public case"
    assert any(HOSTILE in html.unescape(page) for page in pages) and not any("<img" in page for page in pages)
    assert not any(re.search(rb"hush|secret[ _-]", content, re.I) for content in files.values())
    badges = [ElementTree.fromstring(content) for name, content in files.items() if name.endswith(".svg")]
    assert {"gate: failing on 2 devices", "RTX 2080 Ti: fail"} <= {svg.get("aria-label") for svg in badges}
    assert not any(element.tag.endswith(("script", "img")) for svg in badges for element in svg.iter())


def test_a_case_that_a_browser_would_run_is_not_published(record, out):
    world = page_data.empty(record.url)
    run = run_of({}, id="evil", event="main")
    world.add(run.model_copy(update={"results": [page_data.failed("a", "page.html")]}))
    with world.service.database.writing() as connection:
        repositories.store_cases(connection, PUBLIC, {"page.html": b"<script>"}, "evil")

    assert record.gate("site", out, "--repository", PUBLIC).code == 0

    assert b"<script>" not in files_in(out).values() and "runs/evil/failures/0.html" in files_in(out)


def test_a_private_repository_needs_its_option(record, served, out):
    refused = record.gate("site", out, "--repository", PRIVATE)

    assert (refused.code, out.exists()) == (2, False) and "--private" in refused.err
    assert record.gate("site", out, "--repository", PRIVATE, "--private").code == 0


@pytest.mark.parametrize(("payload", "code"), [({"private": False}, 0), ({"private": True}, 2), ({}, 2)])
def test_in_a_workflow_only_a_repository_that_is_surely_public_is_written(
    record, out, monkeypatch, payload, code
):
    record.add(run_of({"a": "pass"}))
    monkeypatch.setenv(
        "GITHUB_EVENT_PATH", str(record.project.write("event", json.dumps({"repository": payload})))
    )

    assert (record.gate("site", out).code, out.exists()) == (code, not code)


def test_a_database_of_several_repositories_needs_a_choice(record, out):
    record.add(run_of({"a": "pass"}), run_of({"a": "pass"}, repository=PRIVATE, commit=2, card="Secret Card"))

    assert record.gate("site", out).code == record.gate("site", out, "--repository", "no/such").code == 2
    assert record.gate("site", out, "--repository", PUBLIC).code == 0
    assert not any(b"Secret" in content for content in files_in(out).values())


def test_writing_again_removes_only_what_gate_wrote(record, out):
    record.add(run_of({"a": "pass"}, id="old"))
    record.gate("site", out)
    (out / "notes.txt").write_text("mine")
    record.use(out.with_name("other.db"))
    Database(database_url(record.url))
    record.add(run_of({"a": "pass"}, id="new"))

    assert record.gate("site", out).code == 0

    assert {"notes.txt", "runs/new.html"} <= files_in(out).keys() and not list(out.rglob("*old*"))


def test_a_folder_with_other_files_is_refused(record, out):
    record.add(run_of({"a": "pass"}))
    out.mkdir()
    (out / "index.html").write_text("mine")

    assert record.gate("site", out).code == 2
    assert files_in(out) == {"index.html": b"mine"}


def test_past_a_limit_the_run_behind_the_status_keeps_its_page_and_no_link_breaks(record, out, monkeypatch):
    monkeypatch.setitem(site.LIMITS, "runs", 1)
    monkeypatch.setitem(site.LIMITS, "commits", 2)
    record.add(*(run_of({"a": "pass"}, id=f"r{n}", commit=n, benchmarks=[timing(n)]) for n in range(1, 6)))

    ran = record.gate("site", out)

    assert "older commits and runs have no page" in ran.out and broken_links(out) == []
    assert [path.name for path in out.glob("runs/*.html")] == ["r5.html"]
    assert sorted(path.name[0] for path in out.glob("commits/*.html")) == ["4", "5"]


def test_without_a_server_a_pull_request_has_a_page_from_its_runs(record, out):
    red = page_data.comparison()
    earlier = {"id": "earlier", "commit": "e" * 40, "started_at": red.base.started_at, "benchmarks": []}
    green = {"results": red.base.results, "comparison": Comparison(base_commit=red.base.commit)}
    record.add(red.model_copy(update=earlier | green), red)

    assert record.gate("site", out).code == 0

    page = (out / "pulls/27.html").read_text()
    assert re.search('class="verdict red">Failed: .*First: to_f16. Slowest: matmul batch=8, -5.0%', page)
    assert re.search("eeeeeee.*Passed: no new failure", page) and "recorded runs alone" in page
