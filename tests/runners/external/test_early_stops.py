import sys

import pytest

from tests.support import toolchains
from tests.support.external import cargo_log, outcomes

NOT_RUN = "cpu/unit/(not run)"
KNOWN = "[[known_failure]]\ntest='old'\nreason='old'\nmessage='old bug'\n"
PYTEST = f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {sys.executable} -m pytest --junitxml=report.xml"
TESTS = "def test_first(): pass\ndef test_old(): assert 0, 'old bug'\ndef test_last(): pass\n"
CTESTS = 'add_test(first true)\nadd_test(old sh -c "echo old bug; exit 1")\nadd_test(last true)\n'
OLD = '<testcase name="old"><failure message="old bug"/></testcase>'


def junit(commands, command):
    table = f"[[test]]\nname='unit'\nformat='junit'\nresult_file='report.xml'\ncommand='''{command} '''\n"
    return commands.run(table + KNOWN)


def stopped_early(run):
    """The run's only failure is a known one, so it passes unless tests were left out."""
    stopped = outcomes(run).get(NOT_RUN) == "error"
    assert run.exit_code == (3 if stopped else 0), run.results
    return stopped


@pytest.mark.slow
@pytest.mark.parametrize(("flag", "code"), [("", 3), ("--no-fail-fast", 0)])
def test_an_old_failure_does_not_excuse_the_tests_that_cargo_never_reached(project, flag, code):
    toolchains.program("cargo")
    project.write("Cargo.toml", '[package]\nname="k"\nversion="0.1.0"\n[lib]\ndoctest=false')
    project.write(".gitignore", "target\nCargo.lock")
    project.write("src/lib.rs", "#[test] fn fine() {} #[test] fn old() { panic!() }")
    project.write("tests/later.rs", "#[test] fn adds() {}")
    project.write(
        "gate.toml", f"[[test]]\nname='unit'\nformat='cargo'\ncommand='cargo test --offline {flag}'"
    )
    project.commit()
    project.commit()

    ran = project.compare("--no-bench")

    assert ran.code == code, ran
    assert ran.changes["cpu/unit/k::old"] == "already_failing"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "addopts", "stops"),
    [
        ("", "", False),
        ("-x", "", True),
        ("-qq", "--maxfail=1", True),
        ("> log", "-x", True),
        ("-x | tail -1", "", True),
        ("--maxfail=0 > log", "-x", False),
        ("--maxfail=2", "", False),
        ("-x -k 'not last'", "", False),
    ],
)
def test_pytest_stopping_at_a_failure(commands, options, addopts, stops):
    (commands.root / "test_ops.py").write_text(TESTS)
    (commands.root / "pytest.ini").write_text(f"[pytest]\naddopts = {addopts}")

    assert stopped_early(junit(commands, f"{PYTEST} {options}")) == stops


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        "import absent",
        "def test_ends(): raise KeyboardInterrupt",
        "import pytest\ndef test_ends(): pytest.exit('no card', returncode=0)",
    ],
)
def test_pytest_ending_before_its_last_test(commands, source):
    (commands.root / "test_a.py").write_text("def test_first(): pass")
    (commands.root / "test_b.py").write_text(source)

    run = junit(commands, f"{PYTEST} > log")

    assert outcomes(run)[NOT_RUN] == "error"
    assert {test for test, outcome in outcomes(run).items() if outcome == "pass"} <= {
        "cpu/unit/test_a::test_first"
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "stops"),
    [
        ("", False),
        ("--stop-on-failure", True),
        ("$(cat options)", True),
        ("-Q --stop-on-failure", True),
        ("--stop-on-failure -E last", False),
    ],
)
def test_ctest_stopping_at_a_failure(commands, options, stops):
    toolchains.program("ctest")
    (commands.root / "CTestTestfile.cmake").write_text(CTESTS)
    (commands.root / "options").write_text("--stop-on-failure")

    assert stopped_early(junit(commands, f"ctest --output-junit report.xml {options}")) == stops


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "properties", "outcome"),
    [
        ("./never_built", "TIMEOUT 9", "error"),
        ("true", "FIXTURES_REQUIRED model", "error"),
        ("true", "REQUIRED_FILES absent", "error"),
        ("true", "DISABLED TRUE", "skipped"),
        ("false", "SKIP_RETURN_CODE 1", "skipped"),
        ("echo no card", "SKIP_REGULAR_EXPRESSION card", "skipped"),
    ],
)
def test_what_ctest_could_not_run_is_no_skip(commands, program, properties, outcome):
    toolchains.program("ctest")
    (commands.root / "CTestTestfile.cmake").write_text(
        f"{CTESTS}set_tests_properties(old PROPERTIES FIXTURES_SETUP model)\n"
        f"add_test(matmul {program})\nset_tests_properties(matmul PROPERTIES {properties})\n"
    )

    run = junit(commands, "ctest --output-junit report.xml")

    assert (outcomes(run)["cpu/unit/matmul"], run.exit_code) == (outcome, 3 if outcome == "error" else 0)


@pytest.mark.parametrize(
    ("later", "console", "stops"),
    [
        ("", "Summary [   0.154s] 2/3 tests run: 1 passed, 1 failed, 0 skipped", True),
        ("", "Summary [   0.264s] 2 tests run: 1 passed, 1 failed, 0 skipped", False),
        ('<testcase name="b" status="run" result="skipped" timestamp="1970-01-01T00:00:00.000"/>', "", True),
        ('<testcase name="b" status="run" result="skipped" timestamp="2026-01-01T09:30:00.562"/>', "", False),
    ],
)
def test_nextest_and_googletest_stopping_at_a_failure(commands, later, console, stops):
    report = f'<testsuite><testcase name="a"/>{OLD}{later}</testsuite>'

    assert (
        stopped_early(commands.printing(report, KNOWN, format="junit", stderr=console, then="false")) == stops
    )


@pytest.mark.parametrize(("joint", "stops"), [("&&", True), ("\n", False), ("| tee log &&", True)])
def test_a_chain_that_breaks_at_a_known_failure(commands, joint, stops):
    (commands.root / "first").write_text(f"echo '<testsuite>{OLD}</testsuite>'; exit 1")
    (commands.root / "second").write_text("echo '<testsuite><testcase name=\"a\"/></testsuite>'")
    table = f"[[test]]\nname='unit'\nformat='junit'\ncommand='''sh first {joint} sh second'''\n"

    assert stopped_early(commands.run(table + KNOWN)) == stops


def test_a_known_failure_does_not_explain_a_second_step_that_fails(commands):
    report = f"<testsuite>{OLD}</testsuite>"

    assert commands.printing(report, KNOWN, format="junit", then="false").exit_code == 0
    assert commands.printing(report, KNOWN, format="junit", then="false; false").exit_code == 3


def test_one_cargo_that_goes_on_does_not_cover_another(commands):
    failed = cargo_log("rounds ... FAILED") + "error: test failed, to rerun pass `--lib`\n"

    assert NOT_RUN in outcomes(commands.printing(f"{failed}{failed}error: 1 target failed:\n"))


@pytest.mark.slow
def test_a_crash_is_no_answer_though_the_base_crashes_too(project):
    project.write("log", cargo_log("adds"))
    project.write("gate.toml", "[[test]]\nname='unit'\nformat='cargo'\ncommand='cat log; kill -SEGV $$'")
    project.commit()
    project.commit()

    assert project.compare("--no-bench").code == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "code"), [("--lf", 3), ("--lf -q", 3), ("--lf --cache-clear", 0), ("--ff", 0)]
)
def test_pytest_may_not_leave_out_what_passed_in_an_earlier_run(commands, options, code):
    (commands.root / "test_k.py").write_text(TESTS)
    junit(commands, PYTEST)

    assert junit(commands, f"{PYTEST} {options}").exit_code == code


@pytest.mark.slow
@pytest.mark.parametrize(("second", "stops"), [("report.xml", True), ("report-2.xml", False)])
def test_a_report_that_a_later_line_overwrites(commands, second, stops):
    (commands.root / "test_k.py").write_text(TESTS)
    lines = f"{PYTEST} -k first\n{PYTEST} -k last --junitxml={second}"
    table = f"[[test]]\nname='unit'\nformat='junit'\nresult_file='report*.xml'\ncommand='''{lines}'''\n"

    assert stopped_early(commands.run(table)) == stops


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrapper", "text", "stops"),
    [
        ("make -f tests.mk", "all:\n\t{pytest}\n\t{pytest} -k last", True),
        ("make -s -i -f tests.mk", "all:\n\t{pytest}\n\tfalse", True),
        ("make -f tests.mk", "all:\n\t-false\n\t{pytest} -k first", False),
        ("sh tests.sh", "sh -c 'kill -ABRT $$' || rc=1\n{pytest} || rc=1\nexit $rc", True),
        ("sh tests.sh", "set -eu\n{pytest}\n{pytest} -k last", True),
        ("sh tests.sh", "set -eu\nfor k in old last; do {pytest} -k $k; done", True),
        ("sh tests.sh", "set -eu\n# pytest needs no build\n{pytest}", False),
        ("sh tests.sh", "rc=0\n{pytest} || rc=1\nsh check || rc=1\nexit $rc", True),
        ("sh tests.sh", "rc=0\nsh check || rc=1\n{pytest} || rc=1\nexit $rc", True),
        ("sh tests.sh", "{pytest}\nsh check", True),
        ("sh tests.sh", "for k in old; do {pytest} -k $k || rc=1; done\nexit $rc", True),
        ("sh tests.sh", "{pytest}\nrc=$?\nif [ -d x ]; then rm -r x; fi\nexit $rc", False),
        (f"{sys.executable} all.py", "import os\nexit(os.system({pytest!r}) | os.system('false') > 0)", True),
        (f"{sys.executable} one.py", "import os\nexit(os.system({pytest!r}) > 0)", False),
    ],
)
def test_a_wrapper_that_gives_up_at_a_failure(commands, wrapper, text, stops):
    (commands.root / "test_k.py").write_text(TESTS)
    (commands.root / wrapper.split()[-1]).write_text(text.format(pytest=PYTEST))

    assert stopped_early(junit(commands, wrapper)) == stops


@pytest.mark.slow
@pytest.mark.parametrize(("check", "errors"), [("true", 0), ("false", 1)])
def test_a_failed_test_does_not_explain_a_status_that_another_step_saved(commands, check, errors):
    (commands.root / "test_k.py").write_text(TESTS)

    run = junit(commands, f"rc=0\n{PYTEST} -k old || rc=1\n{check} || rc=1\nexit $rc")

    assert [result.outcome for result in run.results].count("error") == errors


@pytest.mark.parametrize(
    ("job", "then", "code"),
    [
        ("sh -c 'kill -ABRT $$'", "sleep 0.1; wait", 1),
        ("(exit 2)", "true & wait", 1),
        ("true 2>&1", "wait", 0),
        ("sleep 60", "kill $!; wait", 0),
    ],
)
def test_a_job_in_the_background_counts_when_it_is_waited_for(commands, job, then, code):
    report = """echo '<testsuite><testcase name="a &amp; b"/></testsuite>' > report.xml"""

    assert junit(commands, f"{report}\n{job} &\n{then}").exit_code == code


@pytest.mark.slow
@pytest.mark.parametrize(("values", "code"), [("[1, 2]", 0), ("range(50)", 3)])
def test_a_file_that_skips_itself_counts_as_all_its_tests(commands, values, code):
    (commands.root / "test_fine.py").write_text("def test_a(): pass\ndef test_b(): pass")
    (commands.root / "test_k.py").write_text(
        f"import pytest\npytest.importorskip('absent')\n"
        f"@pytest.mark.parametrize('n', {values})\ndef test_n(n): pass"
    )

    assert junit(commands, PYTEST).exit_code == code
