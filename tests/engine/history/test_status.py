"""What closes a failure, and what makes a card pass."""

import random
from itertools import product

import pytest

from tests.support.records import on, run_of

FAILS, PASSES = {"gemm": "fail", "gemv": "pass"}, {"gemm": "pass", "gemv": "pass"}


def labels(span):
    return [span[end] and span[end]["label"] for end in ("last_good", "first_bad", "last_bad", "fixed_in")]


@pytest.mark.parametrize(
    ("later", "state"),
    [
        ({"commit": 3}, "fixed"),
        ({"commit": 3, "selection": "gemm"}, "fixed"),
        ({"commit": 2}, "open"),
        ({"commit": 1}, "open"),
        ({"commit": None}, "open"),
        ({"commit": 3, "driver": "620.1"}, "open"),
        ({"commit": 3, "env": {"EXPECT_TRUNCATION": "1"}}, "open"),
        ({"commit": 3, "dirty": True}, "open"),
        ({"commit": 3, "pr": 27}, "open"),
        ({"commit": 3, "event": "branch", "branch": "fix"}, "open"),
        ({"commit": 3, "repository": "someone/else"}, "open"),
        ({"commit": 3, "source": "reported"}, "open"),
        ({"commit": 3, "bundled": True}, "open"),
        ({"commit": 3, "outcomes": {"gemv": "pass"}, "selection": "gemv"}, "open"),
        ({"commit": 3, "outcomes": {"gemv": "pass"}, "complete": False}, "open"),
        ({"commit": 3, "outcomes": {"gemv": "pass"}, "suite": "other.py"}, "open"),
        ({"commit": 3, "outcomes": {"gemm": "error", "gemv": "pass"}}, "open"),
        ({"commit": 3, "outcomes": {"gemm": "skipped", "gemv": "pass"}}, "open"),
        ({"commit": 3, "outcomes": {"gemm": "unsupported", "gemv": "pass"}}, "no longer runs"),
        ({"commit": 3, "outcomes": {"gemv": "pass"}}, "no longer runs"),
    ],
    ids=str,
)
def test_only_a_pass_of_newer_code_on_main_in_the_same_configuration_closes_a_failure(record, later, state):
    record.add(run_of(FAILS, commit=2), run_of(**{"outcomes": PASSES} | later))

    card = record.card()

    assert [span["state"] for span in card["open_failures"] + card["fixed_failures"]] == [state]
    assert bool(card["fixed_failures"]) == (state == "fixed")
    assert any(row["status"] == "fail" for row in card["drivers"]) == (state == "open")
    assert [row["status"] for row in card["commits"] if row["code"]["label"] == "2222222"] == ["fail"]


@pytest.mark.parametrize("harder", [{"profile": "full"}, {"sanitizer": "memcheck"}], ids=str)
def test_an_easier_run_does_not_close_a_failure(record, harder):
    record.add(run_of(FAILS, **harder), run_of(PASSES, commit=2))
    assert len(record.card()["open_failures"]) == 1

    record.add(run_of(PASSES, commit=3, **harder))
    assert record.card()["open_failures"] == []


@pytest.mark.slow
def test_the_status_agrees_with_the_failures_in_any_history(record):
    rng, outcomes = random.Random(0), ["pass"] * 8 + ["fail", "flaky", "unsupported", "skipped", "error"]
    kinds = [{}] * 5 + [{"selection": "x"}, {"complete": False}, {"profile": "full"}, {"pr": 1}]
    all_runs = []
    for driver, _ in product(range(25), range(6)):
        tests = {test: rng.choice(outcomes) for test in rng.sample("abc", rng.randint(2, 3))}
        all_runs.append(
            run_of(tests, commit=rng.randint(1, 6), driver=str(driver), event="main", **rng.choice(kinds))
        )
    record.add(*all_runs)

    card = record.card()

    failing = {
        row["driver"] for row in card["drivers"] if row["status"] == "fail" and not row["code"]["line"]
    }
    still_open = [span["stack"] for span in card["open_failures"] if span["state"] == "open"]
    assert failing == {f"NVIDIA {stack['driver_version']}" for stack in still_open}
    assert 5 < len(failing) < 22


def test_a_failure_that_returns_has_two_spans(record):
    outcomes = [PASSES, FAILS, FAILS, PASSES, FAILS]
    record.add(*reversed([run_of(results, commit=number) for number, results in enumerate(outcomes, 1)]))

    card = record.card()

    assert [labels(span) for span in card["fixed_failures"]] == [["1111111", "2222222", "3333333", "4444444"]]
    assert [labels(span) for span in card["open_failures"]] == [["4444444", "5555555", "5555555", None]]
    assert [labels(span)[1] for span in record.card("2080 ti", "--commit", "3333")["fixed_failures"]] == [
        "2222222"
    ]


@pytest.mark.slow
def test_outside_git_an_edit_closes_a_failure_and_undoing_it_brings_it_back(record):
    for outcomes, text, status in [
        (FAILS, "bug", "fail"),
        (PASSES, "bug", "fail"),
        (PASSES, "fix", "pass"),
        (FAILS, "bug", "fail"),
        (PASSES, "fix", "pass"),
    ]:
        record.add(run_of(outcomes, commit=None, files={"s.py": text}))

        assert record.main_rows() == [(status, "no commit")]


@pytest.mark.parametrize(
    ("partial", "status"),
    [
        ({"selection": "gemv"}, "partial"),
        ({"complete": False}, "incomplete"),
        ({"outcomes": {"gemm": "error", "gemv": "pass"}}, "error"),
        ({"outcomes": {"gemm": "skipped"}}, "untested"),
    ],
    ids=str,
)
def test_a_run_of_some_tests_does_not_cover_the_rest(record, partial, status):
    record.add(run_of(PASSES), run_of(**{"outcomes": {"gemv": "pass"}, "commit": 2} | partial))

    assert record.main_rows("--commit", "2222") == [(status, "2222222")]
    assert record.main_rows() == [("pass", "1111111")]
    reason = record.json()["rows"][0]["reason"]
    assert "2222222" in reason
    assert status in reason


def test_rerunning_only_the_failed_test_does_not_make_the_card_pass(record):
    record.add(run_of(FAILS), run_of({"gemm": "pass"}, commit=2, selection="gemm"))

    assert record.main_rows() == [("partial", "2222222")]


def test_a_build_is_no_test_and_passing_tests_show_that_it_is_fixed(record):
    record.add(run_of({"build": "pass"}, source="reported"))
    assert record.main_rows() == [("untested", "1111111")]

    record.add(run_of({"build": "fail"}, commit=2, source="reported"))
    assert record.main_rows() == [("fail", "2222222")]

    record.add(run_of(PASSES, commit=3, source="reported"))
    assert record.main_rows() == [("pass", "3333333")]


@pytest.mark.slow
def test_a_pass_under_a_variable_is_named_beside_the_failure(record, snapshot):
    record.add(run_of(FAILS), run_of(PASSES, env={"X": "1"}))

    ((status, reason),) = record.supported_rows("status", "reason")

    assert status == "fail"
    assert reason == snapshot
    assert record.card()["open_failures"][0]["passes_only"] == ["with X=1"]


def test_a_card_keeps_its_history_when_it_reports_another_name(record, snapshot):
    uuid = "a9d2d124-a754-f602-1490-3fec59f80de5"
    before = on("Radeon 8060S", uuid=uuid, architecture="gfx1151", os_kernel="6.18.14")
    after = on("RX 7900 XTX", uuid=uuid, architecture="gfx1100", os_kernel="6.19.4")
    record.add(run_of(FAILS, devices=before), run_of(PASSES, commit=2, devices=after))

    card = record.card("Radeon 8060S")

    assert card == record.card("RX 7900 XTX")
    assert [labels(span)[3] for span in card["fixed_failures"]] == ["2222222"]
    assert card["stacks"][1]["changes"] == snapshot
    assert record.supported_rows("card") == [["Radeon 8060S"]]


def test_cards_in_the_same_slot_of_two_machines_stay_apart(record):
    slot = "00000000-0300-0000-0000-000000000000"
    record.add(
        run_of(FAILS, devices=on("RX 6800", uuid=slot)),
        run_of(PASSES, commit=2, devices=on("RX 7900 XTX", uuid=slot)),
    )

    assert record.main_rows() == [("fail", "1111111"), ("pass", "2222222")]
