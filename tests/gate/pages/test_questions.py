"""A reader's questions, followed in Chromium from the front page: on the server, and on a site's files."""

import shutil

import pytest

from gate.engine.hardware import cards
from tests.support import busy_project
from tests.support.busy_project import DECODE, ERROR, FIRST_PUSH, GITHUB, MAIN, SLOW_COMMIT, TITLE
from tests.support.page_data import PUBLIC
from tests.support.pages import serving
from tests.support.project import Project

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def busy(migrated):
    path = shutil.copyfile(migrated, migrated.with_name("busy.db"))
    return busy_project.filled(path), path


@pytest.fixture(scope="module", params=["server", "files"])
def front(request, busy, tmp_path_factory):
    world, database = busy
    if request.param == "server":
        with serving(world.app) as origin:
            yield f"{origin}/r/{PUBLIC}"
        return
    (root := tmp_path_factory.mktemp("site") / "project").mkdir()
    ran = Project(root).gate("site", "out", "--db", database, "--repository", PUBLIC)
    assert ran.code == 0, ran
    yield (root / "out/index.html").as_uri()


@pytest.fixture(scope="module")
def shared_tab(browser):
    with browser.new_context() as context:
        yield context.new_page()


@pytest.fixture
def tab(shared_tab, front):
    """It fails the test if a page loads anything but pages, or breaks its own security policy."""
    faults = []

    def on_request(request):
        faults.extend([] if request.is_navigation_request() else [request.url])

    def on_console(message):
        faults.extend([] if "status of 404" in message.text else [message.text])

    listeners = {
        "request": on_request,
        "console": on_console,
        "pageerror": lambda error: faults.append(error),
    }
    for event, listener in listeners.items():
        shared_tab.on(event, listener)
    shared_tab.set_viewport_size({"width": 1200, "height": 800})
    shared_tab.goto(front)
    yield shared_tab
    for event, listener in listeners.items():
        shared_tab.remove_listener(event, listener)
    assert faults == []


def follow(tab, *texts):
    for text in texts:
        with tab.expect_navigation():
            tab.locator("a", has_text=text).first.click()


def verdicts(tab):
    return [
        (one.get_attribute("class").split()[1], one.inner_text())
        for one in tab.locator(".verdict:visible").all()
    ]


def rows_under(tab, heading):
    table = tab.locator(f'div:has(> :is(h2, h3):text-is("{heading}")) table')
    return [row.locator("td").all_inner_texts() for row in table.locator("tr:has(td)").all()]


def search(tab, spelling):
    tab.get_by_label("Does it work on my card?").fill(spelling)
    with tab.expect_navigation():
        tab.keyboard.press("Enter")
    tab.locator('h1:not(:text-is("Cards")), #unknown:visible').first.wait_for()


def test_why_is_my_pull_request_red(tab):
    follow(tab, "#31")

    ((tone, verdict),) = verdicts(tab)
    assert tab.inner_text("h1") == f"#31 {TITLE}" and "octo" in tab.inner_text("dl")
    assert tab.get_by_role("link", name="Open on GitHub").get_attribute("href") == f"{GITHUB}/pull/31"
    assert tone == "red" and f"{DECODE}, +6.2%" in verdict
    assert [row[2] for row in rows_under(tab, "Each card")] == [
        "failed (1 slower, 1 passing)",
        "passed (1 passing)",
    ]
    assert tab.locator(".grid td.red").all_inner_texts() == ["+6.2% slower"]
    assert [row[:2] for row in rows_under(tab, "Earlier pushes")] == [
        [FIRST_PUSH[:7], "Passed: no new failure on RTX 2080 Ti"]
    ]


@pytest.mark.parametrize(
    ("spelling", "tone"),
    [
        ("NVIDIA GeForce RTX 2080 Ti", "green"),
        ("rtx2080ti", "green"),
        ("2080 Ti 11 GB", "green"),
        ("GeForce RTX 3090/PCIe/SSE2", "red"),
    ],
)
def test_does_it_work_on_my_card(tab, spelling, tone):
    search(tab, spelling)

    assert tab.inner_text("h1") == cards.resolve(spelling).name
    assert [shown for shown, _ in verdicts(tab)] == [tone]
    assert ("rms_norm" in verdicts(tab)[0][1]) == (tone == "red")


@pytest.mark.parametrize(("spelling", "nearest"), [("RTX 2080", "RTX 2080 Ti"), ("3090 Ti", "RTX 3090")])
def test_a_similar_card_never_answers_for_mine(tab, spelling, nearest):
    search(tab, spelling)

    assert [tone for tone, _ in verdicts(tab)] == ["yellow"]
    assert tab.locator("td a").first.inner_text() == nearest


def test_when_did_this_benchmark_get_slower_and_was_it_the_driver(tab):
    follow(tab, "Benchmarks", DECODE)

    steps = [
        (row[0], row[2].split()[-1], row[3].split()[1])
        for row in rows_under(tab, "Steps in the recorded values")
    ]
    assert steps == [
        ("RTX 2080 Ti", "faster", "driver"),
        *((card, "slower", "commits,") for card in busy_project.LEVELS_US),
    ]
    assert {"µs", "2026-01-01", "NVIDIA 615.71.09"} <= set(tab.locator(".plot text").all_text_contents())
    assert tab.locator(".plot .interval").count() == tab.locator(".plot a circle").count() == 91
    with tab.expect_navigation():
        tab.locator("circle.ring.slower").first.click()
    assert tab.inner_text("h1") == f"Commit {MAIN[SLOW_COMMIT][:7]}"


def test_has_main_drifted(tab):
    follow(tab, "slower than v1.2")

    assert verdicts(tab)[0][0] == "red" and "many commits" in verdicts(tab)[0][1]
    assert [row[2:4] for row in rows_under(tab, f"Where {DECODE} lost its time")] == [
        ["5", "+3.1%"],
        ["4", "+3.1%"],
    ]


def test_why_does_my_job_wait_and_what_went_wrong_with_the_other(tab):
    follow(tab, "Queue")
    ended = {row[0]: row[1] for row in rows_under(tab, "Recently finished")}
    follow(tab, "Job 4")
    (waiting,) = verdicts(tab)
    follow(tab, "#32", "Job 5")

    assert ended == {"Job 1": "passed", "Job 2": "failed", "Job 3": "passed", "Job 5": "error"}
    assert waiting[1].endswith("no runner offers RTX 3090 with NVIDIA 615.71.09.")
    assert verdicts(tab)[0][1].endswith("No space left on device") and tab.inner_text("pre") == ERROR


def test_on_a_phone_no_status_is_off_the_screen(tab):
    tab.set_viewport_size({"width": 360, "height": 700})
    rightmost = "cells => Math.max(...cells.map(cell => cell.getBoundingClientRect().right))"

    for text in (PUBLIC, "#31", "RTX 2080 Ti", DECODE, "Queue"):
        follow(tab, text)
        assert 0 < tab.locator(".list td, .verdict, .plot").evaluate_all(rightmost) <= 360, text
