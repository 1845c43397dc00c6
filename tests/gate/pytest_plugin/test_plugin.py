import re
import shlex
import subprocess
import sys
import textwrap
from xml.etree import ElementTree

import psutil
import pytest

from gate.engine.case import PROFILES
from tests.support import toolchains
from tests.support.project import Ran
from tests.support.suites import shader_project

pytestmark = pytest.mark.slow

GOOD = """
    import sys

    import numpy as np

    import gate

    assert "_pytest" not in sys.modules, "the suite was imported into pytest's process"

    @gate.kernel(op="silu", backend="cpu")
    def good(case, x, out):
        out[:] = x / (1 + np.exp(np.minimum(-x, 80)))
"""
WRONG = """
    @gate.kernel(op="silu", backend="cpu")
    def wrong(case, x, out):
        out[:] = 7
"""
UNJUDGED = """
    @gate.kernel(op="silu", backend="cpu", needs="avx9000")
    def needy(case, x, out): ...

    @gate.kernel(op="silu", backend="cuda")
    def on_cuda(case, x, out): ...
"""
ERRORS = """
    @gate.kernel(op="matmul", backend="cpu", types="Q4_0", limits={"cols": gate.Limit(max=8)})
    def too_narrow(case, w, x, out): ...

    gate.program(command=["build/gone"], op="silu", backend="metal")
"""
ORDINARY = "def test_ordinary(): pass"
GOOD_ID = "cpu/silu/good[F32][cpu:0]"


def pytest_in(project, *args, env=None):
    command = [sys.executable, "-m", "pytest", "-ra", "-p", "no:hypothesispytest", *args]
    done = subprocess.run(
        command, cwd=project.root, env=project.env | (env or {}), capture_output=True, text=True, timeout=900
    )
    assert "Traceback" not in done.stdout + done.stderr and "INTERNALERROR" not in done.stdout, done.stdout
    return Ran(done.returncode, done.stdout, done.stderr)


def gate_section(ran):
    """gate's section of pytest's summary, without the CPU's name and why CUDA is absent, for a snapshot."""
    section = re.search(r"^=+ gate =+\n(.*?)^=", ran.out, re.M | re.S)[1]
    section = re.sub(r"(?m)^(cpu:0: \d+ \w+) .*", r"\1 ...", section)
    return re.sub(r"(?m)(because) .*", r"\1 ...", section)


def collected(project, *args):
    ran = pytest_in(project, "--collect-only", "-q", *args)
    assert ran.code == 0, ran
    return [line for line in ran.out.splitlines() if "::" in line]


def test_the_example_runs_beside_the_projects_own_tests(project, snapshot):
    project.copy_example("pytest")

    ran = pytest_in(project)

    assert ran.code == 0 and "3 passed, 1 skipped" in ran.out, ran
    assert re.search(r"SKIPPED \[1\] gate_suite.py:\d+: .*cuda", ran.out)
    assert gate_section(ran) == snapshot


def test_each_outcome_has_its_pytest_form_under_xdist_after_one_build(project, snapshot):
    project.write("gate_suite.py", GOOD + WRONG + UNJUDGED + ERRORS)
    project.write("gate.toml", 'build = ["echo built >> builds"]')

    ran = pytest_in(project, "-n", "2", "--junitxml=junit.xml")

    cases = ElementTree.parse(project.root / "junit.xml").iter("testcase")
    assert {case.get("name"): [child.tag for child in case] for case in cases} == {
        GOOD_ID: [],
        "cpu/silu/wrong[F32][cpu:0]": ["failure"],
        "cpu/silu/needy[F32][cpu:0]": ["skipped"],
        "cuda/silu/on_cuda[F32]": ["skipped"],
        "cpu/matmul/too_narrow[Q4_0][cpu:0]": ["error"],
        "metal/silu/silu[F32]": ["error"],
    }, ran
    assert ran.code == 1 and "avx9000" in ran.out and "build/gone" in ran.out
    assert gate_section(ran) == snapshot
    assert (project.root / "builds").read_text() == "built\n"


def test_a_failure_reads_as_in_gate_run_and_can_be_replayed_and_pinned(project):
    project.write("gate_suite.py", GOOD + WRONG)

    ran = pytest_in(project, "-k", "wrong", "--gate-seed=5")

    entry = re.search(r"^FAIL cpu/silu/wrong.*?Replay: gate (replay \S+)$", ran.out, re.M | re.S)
    assert ran.code == 1 and "1 failed, 1 deselected" in ran.out and entry, ran
    replay, case = shlex.split(entry[1])
    assert project.gate(replay, case).code == 1
    (project.root / case).rename(project.root / "pinned.npz")
    assert entry[0] in project.gate("run", "-k", "wrong", "--seed", "5").out

    known = '[[known_failure]]\ntest = "wrong"\nreason = "a stub"\ncase = "pinned.npz"\nwhere = "rows >= 1"'
    project.write("gate.toml", known)
    excused = pytest_in(project, "-k", "wrong")
    assert excused.code == 0 and re.search("XFAIL .*a stub", excused.out), excused


def test_a_session_that_judged_nothing_is_not_green(project, snapshot):
    project.write("gate_suite.py", GOOD + UNJUDGED)
    project.write("test_it.py", ORDINARY)

    ran = pytest_in(project, "-k", "not good", "-n", "1")

    assert ran.code == 1 and "1 passed, 2 skipped" in ran.out, ran
    assert gate_section(ran) == snapshot


def test_a_backend_that_is_asked_for_must_judge_something(project, snapshot):
    project.write("test_it.py", ORDINARY)
    without_suite = pytest_in(project, "--gate-backend=cuda")
    project.write("gate_suite.py", GOOD + UNJUDGED)
    without_device = pytest_in(project, "--gate-backend=cpu,CUDA")

    for ran in (without_suite, without_device):
        assert ran.code == 1, ran
        assert gate_section(ran) == snapshot
    assert "ERROR gate_suite.py::cuda/silu/on_cuda[F32]" in without_device.out


def test_in_ci_a_backend_may_go_untested_only_if_that_was_chosen(project):
    project.write("gate_suite.py", GOOD + UNJUDGED)
    in_ci = pytest_in(project, "-n", "1", env={"CI": "true"})
    on_jenkins = pytest_in(project, env={"JENKINS_URL": "https://ci.example.invalid"})
    on_a_laptop = pytest_in(project, env={"CI": "false"})
    chosen = pytest_in(project, "--gate-backend=cpu", env={"CI": "true"})
    project.write("gate.toml", '[cards]\noptional_backends = ["cuda"]')
    optional = pytest_in(project, env={"CI": "true"})

    assert [ran.code for ran in (in_ci, on_jenkins, on_a_laptop, chosen, optional)] == [1, 1, 0, 0, 0], in_ci


@pytest.mark.vulkan
def test_in_ci_a_backend_whose_tests_are_all_unsupported_is_not_green(project):
    shader_project(project, keywords='needs="cooperativeMatrix"')
    project.env |= toolchains.old_mesa()

    in_ci, on_a_laptop = pytest_in(project, env={"CI": "1"}), pytest_in(project)

    assert (in_ci.code, on_a_laptop.code) == (1, 0), in_ci
    assert "1 passed, 1 skipped" in in_ci.out and "cooperativeMatrix" in in_ci.out


def test_the_starters_placeholder_alone_is_not_green(project):
    project.gate("init")
    untouched = pytest_in(project)
    with (project.root / "gate_suite.py").open("a") as suite:
        suite.write(textwrap.dedent(GOOD))

    assert untouched.code == 1 and "1 passed" in untouched.out, untouched
    assert pytest_in(project).code == 0


def test_the_suite_in_gate_toml_is_collected_once_wherever_it_lies(project):
    project.write("gate_suite.py", "raise SystemExit('gate.toml names another')")
    for name in ("checks/test_kernels.py", ".hidden/kernels.py"):
        project.write(name, GOOD)
        project.write("gate.toml", f'suite = "{name}"')

        assert collected(project) == [f"{name}::{GOOD_ID}"]
        (project.root / name).unlink()


def test_a_suite_or_one_of_its_items_can_be_named(project):
    project.write("mine.py", GOOD + WRONG)

    assert collected(project, "--doctest-modules", f"mine.py::{GOOD_ID}") == [f"mine.py::{GOOD_ID}"]


def test_a_broken_suite_config_or_build_is_a_collection_error(project):
    project.write("test_it.py", ORDINARY)
    project.write("imports/gate_suite.py", "import no_such_module")
    project.write("syntax/gate.toml", "suite = ")
    project.write("missing/gate.toml", 'suite = "gone.py"')
    project.write("build/gate.toml", 'build = ["echo it broke; exit 1"]')
    project.write("build/gate_suite.py", GOOD)

    ran = pytest_in(project, "-o", "norecursedirs=")

    assert ran.code == 2 and "4 errors" in ran.out, ran
    for cause in (
        "No module named 'no_such_module'",
        "gate: gate.toml:1:",
        "gone.py",
        "it broke",
    ):
        assert cause in ran.out


def test_without_a_suite_nothing_heavy_is_imported_and_nothing_is_said(project):
    project.write(
        "test_it.py",
        """
        import sys

        def test_imports(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("gate")
            heavy = {"numpy", "pydantic", "jinja2", "rich", "gate.engine", "gate.runners"}
            assert not heavy & set(sys.modules)

        def test_own_declarations():
            import gate

            assert gate.kernel
        """,
    )

    ran = pytest_in(project, "test_it.py")

    assert ran.code == 0 and "2 passed" in ran.out and "= gate =" not in ran.out, ran


def test_the_profile_option_offers_every_profile(project):
    ran = pytest_in(project, "--gate-profile=huge")

    assert ran.code == 4 and re.findall(r"\w+", ran.err.partition("choose from")[2].split(")")[0]) == [
        *PROFILES
    ]


def test_ctrl_c_stops_a_hung_kernel_and_its_worker(project):
    project.write(
        "gate_suite.py",
        """
        import os, signal, time, gate

        @gate.kernel(op="silu", backend="cpu")
        def hangs(case, x, out):
            with open("worker", "w") as file:
                file.write(str(os.getpid()))
            os.kill(int(open("pytest").read()), signal.SIGINT)
            time.sleep(3600)
        """,
    )
    project.write("gate.toml", "timeout_s = 3600")
    project.write(
        "conftest.py",
        """
        import os, pathlib, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pathlib.Path("pytest").write_text(str(os.getpid()))
        """,
    )

    ran = pytest_in(project)

    assert ran.code == 2 and "KeyboardInterrupt" in ran.out, ran
    assert not psutil.pid_exists(int((project.root / "worker").read_text()))


def test_ordinary_tests_in_the_suite_run_too(project):
    suite = textwrap.dedent(GOOD).replace('assert "_pytest"', "# ")
    project.write("test_kernels.py", f"{suite}\n{ORDINARY}")
    project.write("gate.toml", 'suite = "test_kernels.py"')

    assert collected(project) == [f"test_kernels.py::{GOOD_ID}", "test_kernels.py::test_ordinary"]
