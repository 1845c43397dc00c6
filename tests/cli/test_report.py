import json
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from gate.db import queries, runs
from gate.db.connection import Database, database_url
from gate.reports.card_report import summarise
from tests.records import run_of

FAILS, PASSES = {"gemm": "fail", "gemv": "pass"}, {"gemm": "pass", "gemv": "pass"}


def record(project, *all_runs):
    project.env["GATE_DB"] = str(project.root / "gate.db")
    database = Database(database_url(project.env["GATE_DB"]))
    for run in all_runs:
        runs.store(database, run)
    return database


def test_a_card_shows_its_drivers_backends_commits_and_open_failures(project):
    record(
        project, run_of(PASSES, driver="580.95.05"), run_of(FAILS, commit=2), run_of(PASSES, card="RTX 2080")
    )

    ran = project.gate("report", "--card", "NVIDIA GeForce RTX 2080 Ti")

    assert ran.code == 0
    assert ran.out == (
        "RTX 2080 Ti\n"
        "\n"
        "Drivers\n"
        "Backend  Driver            Latest  Open failures  Code                  Date\n"
        "vulkan   NVIDIA 580.95.05  pass    0              team/kernels 1111111  2026-04-11\n"
        "vulkan   NVIDIA 615.71.09  fail    1              team/kernels 2222222  2026-04-11\n"
        "\n"
        "Commits\n"
        "Code                  Backend  Driver            Status  Tests           Cases  Runs  Date\n"
        "team/kernels 2222222  vulkan   NVIDIA 615.71.09  fail    1 pass, 1 fail  10     1     2026-04-11\n"
        "team/kernels 1111111  vulkan   NVIDIA 580.95.05  pass    2 pass          10     1     2026-04-11\n"
        "\n"
        "Open failures\n"
        "Test  Outcome  Driver            Code                  Reason        Saved case\n"
        "gemm  fail     NVIDIA 615.71.09  team/kernels 2222222  gemm is fail\n"
    )


@pytest.mark.parametrize(
    ("later", "still_open"),
    [
        ({"commit": 3}, False),
        ({"commit": 2}, True),
        ({"commit": 1}, True),
        ({"commit": 3, "driver": "620.1"}, True),
        ({"commit": 3, "env": {"EXPECT_TRUNCATION": "1"}}, True),
        ({"commit": 3, "dirty": True}, True),
        ({"commit": 3, "pr": 27}, True),
        ({"commit": 3, "repository": "someone/else"}, True),
        ({"commit": 3, "source": "reported"}, True),
        ({"commit": 3, "outcomes": {"gemm": "unsupported"}}, True),
        ({"commit": 3, "outcomes": {"gemv": "pass"}}, True),
    ],
    ids=str,
)
def test_only_a_pass_of_newer_committed_code_in_the_same_place_closes_a_failure(project, later, still_open):
    database = record(project, run_of(FAILS, commit=2), run_of(**{"outcomes": PASSES} | later))

    history = queries.history(database, "RTX 2080 Ti")
    report = summarise(history.entries, history.sightings)

    assert [found.result.test for found in report.open_failures] == ["gemm"] * still_open
    assert [row.status for row in report.commits if row.commit == "2" * 40] == ["fail"]


@pytest.mark.parametrize(("files", "still_open"), [("same", True), ("edited", False)])
def test_outside_git_an_edit_can_close_a_failure(project, files, still_open):
    database = record(
        project,
        run_of(FAILS, commit=None, files={"s.py": "same"}),
        run_of(PASSES, commit=None, files={"s.py": files}),
    )

    history = queries.history(database, "RTX 2080 Ti")

    assert bool(summarise(history.entries, history.sightings).open_failures) == still_open


def test_what_is_not_recorded_has_no_answer(project):
    assert project.gate("report", "--card", "H200").code == 3
    assert list(project.root.iterdir()) == []
    record(project, run_of(PASSES))

    unknown = project.gate("report", "--card", "RTX 2080")

    assert unknown.code == 3
    assert "the nearest recorded names are: RTX 2080 Ti" in unknown.err
    assert project.gate("report", "--commit", "2222").code == 3
    assert project.gate("report", "--commit", "1111").code == 0
    assert project.gate("report", "--commit", "%").code == 2


def test_a_family_lists_each_variant_under_its_own_name(project):
    record(
        project,
        *(run_of(PASSES, card=card) for card in ("V100 SXM2 16GB", "V100 PCIe 32GB", "V100S PCIe 32GB")),
    )

    found = json.loads(project.gate("report", "--card", "v100", "--format", "json").out)

    assert [card["card"] for card in found["cards"]] == ["V100 PCIe 32GB", "V100 SXM2 16GB"]


class Cells(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, text):
        self.texts.append(text.strip())


@pytest.mark.parametrize(
    "name", ["a | pass |", "![x](http://x/y.png)", "<script>x</script>", "`a` @all #1 *b*", "[red]x[/red]"]
)
def test_a_hostile_name_stays_text_in_every_format(project, name):
    record(project, run_of({name + "\n\x1b[2J": "fail"}))

    def shown(format):
        return project.gate("report", "--card", "2080 ti", "--format", format).out

    for html in (shown("html"), MarkdownIt().enable("table").render(shown("markdown"))):
        assert f"{name} [2J" in Cells(html).texts
        assert not Cells(html).tags & {"img", "script", "em", "a"}
    assert f"{name} [2J  fail" in shown("table")
