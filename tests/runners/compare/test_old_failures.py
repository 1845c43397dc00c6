"""An old or known failure of a `[[test]]` command hides no new one, and an innocent change is not blamed."""

import sys

import pytest

from gate.engine.judging.error_messages import MAX_COMPARED_CHARS, compare_messages
from tests.support import toolchains
from tests.support.external import cargo_log

pytestmark = pytest.mark.slow

KNOWN = "[[known_failure]]\ntest='old'\nreason='old'\nmessage='mismatch'\n"


def command(text, format="junit", more=""):
    return f"[[test]]\nname='unit'\nformat='{format}'\ncommand='''{text} '''\n{more}\n"


def compare(project, file, before, after):
    for text in (before, after):
        project.write(file, text)
        project.commit()
    return project.compare("--no-bench")


def with_ctest(project, more=""):
    toolchains.program("ctest")
    tests = "add_test(fine true)\nadd_test(old sh old.sh)\nset_tests_properties(old PROPERTIES TIMEOUT 1)\n"
    project.write("CTestTestfile.cmake", tests)
    project.write("gate.toml", command("ctest --output-junit r.xml", more="result_file='r.xml'") + more)


def listing(failing, rows=100):
    lines = (f"matmul rows={row} type=q4_0 ... {'FAIL' if row in failing else 'OK'}" for row in range(rows))
    return "".join(f"echo {line}\n" for line in lines) + "exit 1"


@pytest.mark.parametrize(
    ("after", "kind"),
    [
        (listing({3}), "already_failing"),
        (listing({3, 50}), "new_failure"),
        (listing({3}, rows=101), "undecided"),
    ],
    ids=["unchanged", "a failure in the middle", "one more row that passes"],
)
def test_a_long_output_is_compared_whole(project, after, kind):
    with_ctest(project)

    ran = compare(project, "old.sh", listing({3}), after)

    assert ran.changes == {"cpu/unit/old": kind}
    assert "uncut_reason" not in ran.results["cpu/unit/old"]


def test_an_output_that_is_too_long_to_compare_is_not_called_the_same():
    message = "mismatch\n" * (MAX_COMPARED_CHARS // 8)

    assert compare_messages(message, [message]) == "unsure"


@pytest.mark.parametrize(("ending", "outcome"), [("kill -SEGV $$", "crash"), ("exec sleep 9", "timeout")])
def test_a_known_failure_under_ctest_does_not_excuse_a_crash_or_a_hang(project, ending, outcome):
    with_ctest(project, KNOWN)
    project.write("old.sh", f"echo mismatch; {ending}")

    ran = project.run()

    assert (ran.code, ran.outcomes["cpu/unit/old"]) == (1, outcome), ran


def report(*failing):
    cases = (
        f'<testcase name="{name}">{"<failure>mismatch</failure>" if name in failing else ""}</testcase>'
        for name in ("fine", "old", "older")
    )
    return f"<testsuite>{''.join(cases)}</testsuite>"


def test_a_known_failure_does_not_excuse_a_test_that_passes_on_the_base(project):
    project.write("gate.toml", command("cat r.xml") + KNOWN)

    ran = compare(project, "r.xml", report("old"), report("old", "older"))

    assert (ran.code, ran.changes) == (1, {"cpu/unit/older": "new_failure"}), ran


@pytest.mark.parametrize(("folder", "kind"), [("../build", "new_failure"), ("{outside}", "undecided")])
def test_a_build_outside_the_checkout_does_not_make_a_new_failure_old(project, tmp_path, folder, kind):
    folder = folder.format(outside=tmp_path / "build")
    build = f"build = 'mkdir -p {folder} && cp r.xml {folder}'\n"
    project.write("gate.toml", build + command(f"cat {folder}/r.xml"))

    ran = compare(project, "r.xml", report(), report("old"))

    assert ran.changes == {"cpu/unit/old": kind}


def with_cargo(project, targets=""):
    toolchains.program("cargo")
    project.write("Cargo.toml", f'[package]\nname="k"\nversion="0.1.0"\nedition="2021"\n{targets}')
    project.write(".gitignore", "target\nCargo.lock")
    project.write("gate.toml", command("cargo test --offline --no-fail-fast", "cargo"))


NO_DOC_TESTS = "[lib]\ndoctest=false\n"
UNWRAPS = """#[test] fn fine() {{}}
#[test] fn old() {{ let (first, second): (Option<u8>, Option<u8>) = ({}, None);
    first.unwrap();
    second.unwrap();
}}"""


def test_each_side_has_its_own_cargo_folder(project, tmp_path):
    with_cargo(project, NO_DOC_TESTS)
    project.write(".cargo/config.toml", f"[build]\ntarget-dir = '{tmp_path}/shared'")

    ran = compare(project, "src/lib.rs", "#[test] fn adds() {}", "#[test] fn adds() { panic!() }")

    assert ran.changes == {"cpu/unit/k::adds": "new_failure"}
    assert not (tmp_path / "shared").exists()


def test_a_command_may_not_name_the_shared_cargo_folder(project, tmp_path):
    project.write(".cargo/config.toml", f"[build]\ntarget-dir = '{tmp_path}/shared'")
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared/r.xml").write_text(report())
    project.write("gate.toml", command(f"cat {tmp_path}/shared/r.xml"))

    ran = compare(project, "note", "base", "head")

    assert ran.code == 3, ran
    assert "CARGO_TARGET_DIR" in ran.out + ran.err


@pytest.mark.parametrize(
    ("after", "kind"),
    [("\n" + UNWRAPS.format("Some(1)"), "already_failing"), (UNWRAPS.format("None"), "undecided")],
    ids=["it moves", "an earlier one panics"],
)
def test_a_panic_is_known_by_its_statement(project, after, kind):
    with_cargo(project, NO_DOC_TESTS)

    ran = compare(project, "src/lib.rs", UNWRAPS.format("Some(1)"), after)

    assert ran.changes == {"cpu/unit/k::old": kind}


def test_a_doc_test_may_move_but_a_test_with_its_own_harness_may_not_vanish(project):
    documented = "/// ```\n/// k::add();\n/// ```\npub fn add() {}\n"
    project.write("tests/own.rs", "fn main() {}")
    project.write("src/lib.rs", documented)
    with_cargo(project, '[[test]]\nname="own"\nharness=false')
    project.commit()
    (project.root / "tests/own.rs").unlink()
    project.write("src/lib.rs", f"// A new line.\n{documented}")
    with_cargo(project)
    project.commit()

    ran = project.compare("--no-bench")

    assert ran.changes == {"cpu/unit/own::test_binary": "vanished"}


def test_an_assertion_is_the_same_in_a_renamed_function():
    before, after = (f"t: t.c:3: {name}: Assertion `sum == 5' failed." for name in ("check", "verify"))

    assert compare_messages(after, [before]) == "same"
    assert compare_messages(after.replace("sum", "product"), [before]) == "different"


def test_both_sides_list_a_set_in_one_order(project):
    failure = '<testcase name="fine"/><testcase name="old"><failure>%s</failure></testcase>'
    project.write("t.py", f"print('<testsuite>{failure}</testsuite>' % set('abcdefghijklmnop'))")
    project.write("gate.toml", command(f"{sys.executable} t.py"))

    assert compare(project, "note", "base", "head").changes == {"cpu/unit/old": "already_failing"}


def test_a_test_that_is_newly_expected_to_panic_is_loosened(project):
    project.write("gate.toml", command("cat log", "cargo"))

    ran = compare(project, "log", cargo_log("add"), cargo_log("add - should panic"))

    assert (ran.code, ran.changes) == (1, {"cpu/unit/add": "loosened"})


def test_a_rerun_without_the_test_is_no_pass(project, tmp_path):
    """The base passes once, and then fails as the head does. One rerun breaks off."""
    count = tmp_path / "count"
    project.write("passed", cargo_log("fine", "add"))
    project.write("failed", cargo_log("fine", "add ... FAILED"))
    logs = f"echo >> {count}; case $(wc -l < {count}) in 1) cat passed;; 3) ;; *) cat failed;; esac"
    project.write("gate.toml", command(logs, "cargo"))

    assert compare(project, "note", "a", "b").changes == {"cpu/unit/add": "undecided"}


def test_make_rebuilds_a_committed_binary(project):
    project.write("Makefile", "k.spv: k.comp\n\tcp k.comp k.spv\n")
    project.write("k.spv", cargo_log("add"))
    project.write("gate.toml", 'build = "make"\n' + command("cat k.spv", "cargo"))

    ran = compare(project, "k.comp", cargo_log("add"), cargo_log("add ... FAILED"))

    assert ran.changes == {"cpu/unit/add": "new_failure"}


@pytest.mark.parametrize(
    "error", ["ModuleNotFoundError: No module named 'x'", "sh: 1: spirv-val: not found", "kind: NotFound"]
)
def test_a_test_that_lacks_something_on_both_sides_is_undecided(project, error):
    cases = f'<testcase name="fine"/><testcase name="old"><failure>{error}</failure></testcase>'
    project.write("report", f"<testsuite>{cases}</testsuite>")
    project.write("gate.toml", command("cat report"))

    assert compare(project, "note", "a", "b").changes == {"cpu/unit/old": "undecided"}


@pytest.mark.parametrize(("third", "code"), [("c", 0), ("e ... FAILED", 3)])
def test_a_command_whose_tests_mostly_fail_on_both_sides_has_no_answer(project, third, code):
    project.write("log", cargo_log("a ... FAILED", "b ... FAILED", third, "d"))
    project.write("gate.toml", command("cat log", "cargo"))

    assert compare(project, "note", "a", "b").code == code


def test_a_flaky_test_that_now_always_fails_is_undecided(project, tmp_path):
    count = tmp_path / "count"
    project.write("passed", cargo_log("fine", "add"))
    project.write("failed", cargo_log("fine", "add ... FAILED"))
    project.write("gate.toml", command("sh t.sh", "cargo"))
    flaky = f"echo >> {count}; [ $(wc -l < {count}) = 2 ] && exec cat failed; cat passed"

    assert compare(project, "t.sh", flaky, "cat failed").changes == {"cpu/unit/add": "undecided"}


def test_another_subtest_is_another_failure(project):
    project.write("test_ok.py", "def test_ok(): pass")
    loop = " for n in 1, 2:\n  with subtests.test(n=n):\n   if bad(n): raise ValueError"
    project.write("test_k.py", f"from k import bad\ndef test_all(subtests):\n{loop}")
    pytest_line = f"{sys.executable} -m pytest -p no:gate --junitxml=r.xml"
    project.write("gate.toml", command(pytest_line, more="result_file='r.xml'"))

    ran = compare(project, "k.py", "bad = lambda n: n == 1", "bad = lambda n: n == 2")

    assert ran.changes == {"cpu/unit/test_k::test_all": "undecided"}
