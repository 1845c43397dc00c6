"""`gate bisect commits` on real repositories."""

import json
import re
import signal

import pytest

from tests.support.repositories import BENCH, TOML, history

pytestmark = pytest.mark.slow

ALWAYS = {"fault": "100"}
KERNEL = """
import gate
import numpy as np

@gate.kernel(op="silu", backend="cpu")
def silu(case, x, out):
    out[:] = x / (1 + np.exp(-x.astype(np.float64)))
"""


def without_hashes(text):
    return re.sub(r"\b[0-9a-f]{10,40}\b", "HASH", re.sub(r" on [^:\n]*CPU:", " on CPU:", text))


def report_of(ran):
    """The report, which follows the progress lines."""
    return without_hashes(ran.out.partition("\n\n")[2])


def between(hashes, good=0, bad=64):
    return ("commits", "--good", hashes[good], "--bad", hashes[bad])


def test_a_fault_on_a_merged_branch_is_found_past_a_broken_build_and_another_failure(
    project, bisect, snapshot
):
    hashes = history(project, added={44: ALWAYS}, temporary={"other": range(8, 27)})
    project.write("notes.txt", "not committed")

    ran = bisect(*between(hashes))

    assert (ran.code, ran.run["culprit"]) == (0, hashes[44]), ran
    assert hashes[44] in ran.out
    assert report_of(ran) == snapshot
    assert ran.run["failure"]["test"].endswith("sum")  # and not the test that always failed
    assert any("test ! -e broken" in reason for reason in ran.run["skipped"].values())
    assert len(ran.run["probes"]) <= 20
    assert ran.run["builds"] == len({probe["commit"] for probe in ran.run["probes"]})
    assert project.git("status", "--short") == "?? notes.txt"
    assert len(project.git("worktree", "list").split("\n")) == 1


def test_a_failure_in_30_percent_of_runs_is_found_across_a_kill(project, bisect):
    hashes = history(project, added={19: {"fault": "30"}})
    killed = project.start("bisect", *between(hashes), "-k", "sum")
    next(line for line in killed.stdout if line.startswith("[20]"))
    killed.send_signal(signal.SIGKILL)
    killed.communicate()
    (journal,) = (project.root / ".gate/bisections").iterdir()
    kept = journal.read_text().split("\n")[:21]
    journal.write_text("\n".join([*kept, '{"commit": "cut sho']))
    (project.root.parent / "dice.next").write_text("100")  # wherever the kill landed

    ran = bisect(*between(hashes), "-k", "sum")

    assert (ran.code, ran.run["culprit"], ran.run["resumed"]) == (0, hashes[19], 20), ran
    assert [probe["commit"] for probe in ran.run["probes"][:20]] == [
        json.loads(x)["commit"] for x in kept[1:]
    ]


@pytest.mark.parametrize(("fault", "find"), [(ALWAYS, "failure"), ({"slow": "500"}, "slowdown")])
def test_a_card_that_is_not_here_is_refused_even_when_a_search_could_resume(project, bisect, fault, find):
    hashes = history(project, added={2: fault}, toml=TOML + BENCH)
    search = (*between(hashes, 1, 2), "--find", find)

    here, absent = (bisect(*search, "--card", card) for card in ("cpu", "Radeon VII"))

    assert (here.code, here.run["culprit"]) == (0, hashes[2]), here
    assert (absent.code, absent.run) == (2, None), absent


def test_a_slowdown_within_the_margin_of_gate_toml_or_of_a_calibration_is_not_sought(project, bisect):
    """A calibration's two builds are 4% apart, and the bad commit is 3% slower."""
    script = "case $PWD in */head/*) echo t took 1040 ms;; *) echo t took $(cat level) ms;; esac"
    project.write("bench.sh", script)
    project.write("gate.toml", BENCH)
    for level in ("1000", "1030"):
        project.write("level", level)
        project.commit()
    search = ("commits", "--good", "HEAD~", "--bad", "HEAD", "--find", "slowdown")

    plain = bisect(*search)
    project.write("gate.toml", f"[compare]\nmargin_percent = 5\n{BENCH}")
    widened = bisect(*search)
    project.write("gate.toml", BENCH)
    assert project.run("HEAD~", command="calibrate").code == 0
    calibrated = bisect(*search)

    assert [ran.run["status"] for ran in (plain, widened, calibrated)] == [
        "found",
        "unreproduced",
        "unreproduced",
    ]


def test_a_slowdown_is_found_and_measured(project, bisect):
    hashes = history(project, added={51: {"slow": "50"}}, toml=TOML + BENCH)

    ran = bisect(*between(hashes), "-k", "speed or old")  # a test that always failed is no obstacle

    assert (ran.code, ran.run["culprit"]) == (0, hashes[51]), ran
    assert ran.run["slowdown"]["name"] == "speed/matmul"
    step = ran.run["steps"][-1]
    assert (step["against"], step["loss"]) == (hashes[50], pytest.approx(0.05, abs=0.02))


def test_a_culprit_among_broken_builds_gives_a_range(project, bisect):
    hashes = history(project, added={33: ALWAYS}, broken=[32, 33])

    ran = bisect(*between(hashes, 24, 40))

    assert (ran.code, ran.run["culprit"], ran.run["status"]) == (0, None, "hidden"), ran
    assert [suspect["commit"] for suspect in ran.run["suspects"]] == hashes[32:35]


def test_another_failure_of_the_same_test_is_not_taken_for_it(project, bisect):
    hashes = history(project, added={10: ALWAYS}, temporary={"other": range(1, 9)})

    ran = bisect(*between(hashes, 0, 10))

    assert ran.run["culprit"] == hashes[10], ran
    assert ran.run["skipped"]
    assert all("index out of range" in reason for reason in ran.run["skipped"].values())


def test_a_spent_budget_gives_a_range_and_the_same_command_goes_on(project, bisect):
    hashes = history(project, added={9: ALWAYS})

    first = bisect(*between(hashes, 0, 16), "--budget", 4)
    second = bisect(*between(hashes, 0, 16))

    assert (first.code, first.run["culprit"], len(first.run["probes"])) == (3, None, 4), first
    assert hashes[9] in [suspect["commit"] for suspect in first.run["suspects"]]
    assert (second.run["culprit"], second.run["resumed"]) == (hashes[9], 4)


@pytest.mark.parametrize(
    ("ends", "status"),
    [((0, 8), "unreproduced"), ((16, 24), "older"), ((0, 32), "untestable"), ((32, 40), "untestable")],
)
def test_ends_that_do_not_differ_give_no_answer(project, bisect, snapshot, ends, status):
    hashes = history(project, added={10: ALWAYS})

    ran = bisect(*between(hashes, *ends), "-k", "sum", "--budget", 3)

    assert (ran.code, ran.run["culprit"], ran.run["status"]) == (3, None, status), ran
    assert report_of(ran) == snapshot


def test_a_broken_build_can_be_what_is_sought(project, bisect):
    hashes = history(project, added={9: {"broken": ""}})

    assert bisect(*between(hashes, 0, 16)).run["culprit"] == hashes[9]


def test_a_build_that_the_machine_kills_is_not_blamed_on_the_commit(project, bisect):
    project.write("gate.toml", 'build = "test ! -e large || kill -KILL $$"')
    good = project.commit()
    project.write("large", "")

    ran = bisect("commits", "--good", good, "--bad", project.commit())

    assert (ran.code, ran.run["culprit"], ran.run["status"]) == (3, None, "untestable"), ran


def test_builds_with_flags_that_no_commit_explains_are_not_compared(project, bisect):
    project.write("bench.sh", "echo t took $(cat level) ms")
    project.write("gate.toml", f'build = "echo USE_WMMA:BOOL=$(git rev-parse HEAD) > CMakeCache.txt"{BENCH}')
    for level in ("1000", "2000"):
        project.write("level", level)
        project.commit()

    ran = bisect("commits", "--good", "HEAD~", "--bad", "HEAD", "--find", "slowdown")

    assert (ran.code, ran.run["status"]) == (3, "unreproduced"), ran
    assert "USE_WMMA" in ran.run["notes"][0]


def test_bad_usage_names_its_cause(project, bisect, snapshot):
    refusals = [bisect("commits", "--good", "a", "--bad", "b")]  # outside a repository
    hashes = history(project, added={})
    for args in [
        between(hashes, 8, 0),
        between(hashes, 8, 8),
        ("commits", "--good=--all", "--bad", "HEAD"),
        (*between(hashes), "--find", "slowdwn"),
        (*between(hashes), "--ggml", "/usr"),
        (*between(hashes), "-k", "a and"),
    ]:
        refusals.append(bisect(*args))

    assert {ran.code for ran in refusals} == {2}
    assert [without_hashes(ran.err) for ran in refusals] == snapshot


def test_a_declared_kernel_is_followed_through_its_saved_case(project, bisect):
    hashes = []
    wrong = "    out[:, 32:] *= 1.01\n"
    for ending in ["", wrong, "    x[:] = 1\n", wrong]:
        project.write("gate_suite.py", KERNEL + ending)
        hashes.append(project.commit())

    ran = bisect(*between(hashes, 0, 3))

    assert (ran.code, ran.run["culprit"]) == (0, hashes[1]), ran
    assert (project.root / ran.run["failure"]["case"]).is_file()
    assert list(ran.run["skipped"]) == [hashes[2]]  # it changes its input, which is another failure
