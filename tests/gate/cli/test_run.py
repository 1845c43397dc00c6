import json
import os
import pty
import signal
import time
from contextlib import suppress
from xml.etree import ElementTree

import psutil
import pytest

from tests.support.suites import SILU, closing_notes, portable, suite_with

pytestmark = pytest.mark.slow


def test_a_dropped_partial_superblock_is_reported_small_and_replays(project):
    project.copy_example("callable")

    ran = project.run()

    failure = ran.results["cpu/matmul/my_matmul[Q4_0]"]["failure"]
    assert ran.code == 1
    assert failure["case"]["shape"] == {"rows": 1, "cols": 32, "batch": 1}
    assert f"gate replay {failure['file']}" in ran.out
    replayed = project.gate("replay", failure["file"])
    assert replayed.code == 1
    assert ran.run["results"][0]["reason"] in replayed.out


def test_a_saved_case_is_tried_first_and_passes_after_the_fix(project):
    suite_with(project, rare="print(case.cols, file=open('calls', 'a'))\n    if case.cols == 1040: return")
    file = project.run("-k", "rare").results["cpu/silu/rare[F32]"]["failure"]["file"]
    (project.root / "calls").unlink()

    assert project.run("-k", "rare", "--seed", 7).code == 1
    assert (project.root / "calls").read_text().split()[0] == "1040"
    suite_with(project, rare="pass")
    assert project.gate("replay", file).code == 0


def test_a_crash_and_a_hang_name_their_case_and_the_others_still_run(project):
    suite_with(
        project,
        segfaults="if case.cols >= 5: ctypes.string_at(0)",
        hangs="while case.cols == 3: pass",
        exits="os._exit(0)",
        last="print('x' * 200_000)",
    )

    ran = project.run("--timeout", 5)

    assert list(ran.outcomes.values()) == ["pass", "crash", "timeout", "crash", "pass"], ran
    crash, hang = ran.results["cpu/silu/segfaults[F32]"], ran.results["cpu/silu/hangs[F32]"]
    assert "SIGSEGV" in crash["reason"]
    assert "gate_suite.py:11" in crash["reason"]
    assert crash["failure"]["case"]["shape"] == {"rows": 1, "cols": 5}
    assert hang["failure"]["case"]["shape"]["cols"] == 3
    assert ran.code == 1


def test_a_worker_killed_from_outside_is_an_error_and_not_the_authors_failure(project):
    suite_with(project, unlucky="os.kill(os.getpid(), 9)")

    ran = project.run()

    assert (ran.code, ran.outcomes["cpu/silu/unlucky[F32]"]) == (3, "error")


def test_a_device_that_fails_its_canary_is_set_aside(project, snapshot):
    """The kernel spoils NumPy for every later process, as a wedged card would stay wedged."""
    suite_with(project, wedges="open('wedged', 'w'); os.abort()", later="pass")
    project.write(
        "site/sitecustomize.py",
        """
        import os, numpy
        numpy.exp = lambda x, exp=numpy.exp: numpy.zeros_like(x) if os.path.exists("wedged") else exp(x)
        """,
    )

    ran = project.run(env={"PYTHONPATH": str(project.root / "site")})

    assert list(ran.outcomes.values()) == ["pass", "crash", "error"], ran
    assert ran.results["cpu/silu/later[F32]"]["reason"].partition(" (")[0] == snapshot


def wait_for(path):
    deadline = time.monotonic() + 120
    while not (path.exists() and path.read_text()):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_keeps_its_results_and_leaves_no_worker(project, number):
    suite_with(
        project, slow="subprocess.Popen(['sleep', '600']); open('up', 'w').write('1'); time.sleep(600)"
    )
    process = project.start("run", "--json", "run.json", "--timeout", 600, start_new_session=True)
    wait_for(project.root / "up")
    children = psutil.Process(process.pid).children(recursive=True)

    os.killpg(process.pid, number)
    out, _ = process.communicate(timeout=60)

    _, alive = psutil.wait_procs(children, timeout=3)
    assert len(children) >= 2
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
    if number != signal.SIGKILL:
        run = json.loads((project.root / "run.json").read_text())
        assert (process.returncode, run["complete"]) == (3, False)
        assert [result["test"] for result in run["results"]] == ["cpu/silu/good[F32]"]
        assert "incomplete" in out
        assert "incomplete" in project.gate("report", "--card", "cpu").out


@pytest.mark.parametrize(
    ("text", "facts"),
    [
        ("import gate\n\ndef broken(:\n", ["gate_suite.py:3", "SyntaxError"]),
        ("import gate\nimport no_such_module\n", ["gate_suite.py:2", "ModuleNotFoundError"]),
        ("import sys\nsys.exit(0)\n", ["gate_suite.py:2", "SystemExit"]),
        ("import ctypes\nctypes.string_at(0)\n", ["gate_suite.py:2", "SIGSEGV"]),
        ("import gate\n", ["gate_suite.py", "@gate.kernel"]),
        (SILU.replace('"silu"', '"sillu"'), ["gate_suite.py:5", "'sillu'", "'silu'"]),
        (SILU.replace('"cpu"', '"cdua"'), ["gate_suite.py:5", "'cdua'"]),
        (SILU.replace('"cpu"', '"ggml"'), ["gate_suite.py:5", "'ggml'"]),
        (SILU.replace('"cpu"', '"vulkan"'), ["gate_suite.py:5", "source=", ".comp"]),
        (SILU.replace('"cpu"', '"cpu", atol=1'), ["gate_suite.py:5", "TypeError"]),
    ],
)
def test_a_broken_suite_gets_its_file_line_and_cause(project, text, facts):
    project.write("gate_suite.py", text)

    ran = project.run()

    assert ran.code == 2
    assert [fact for fact in facts if fact not in ran.err] == [], ran


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_suite_reads_as_windows_saves_it(project, encoding):
    (project.root / "gate_suite.py").write_bytes(SILU.replace("\n", "\r\n").encode(encoding))

    assert project.run().code == 0


@pytest.mark.parametrize(
    "arguments",
    [
        ["--backend", "vulcan"],
        ["--profile", "long"],
        ["--sanitizer", "valgrind"],
        ["-k", "a and"],
        ["missing.py"],
        ["--timeout", "0"],
        ["--env", "GITHUB_TOKEN"],
        ["--db", "gate_suite.py"],
        ["--db", "nosuch://x"],
        ["--junit", "."],
    ],
    ids=" ".join,
)
def test_bad_usage_is_refused_before_anything_runs(project, arguments, snapshot):
    suite_with(project)

    ran = project.run(*arguments)

    assert (ran.code, ran.run) == (2, None)
    assert portable(project, ran.err) == snapshot


@pytest.mark.parametrize(
    "arguments", [["-k", "nothing_by_this_name"], ["--backend", "cpu", "--backend", "cuda"]]
)
def test_a_run_that_leaves_out_what_was_asked_for_has_no_answer(project, arguments):
    suite_with(project)

    ran = project.run(*arguments, "--junit", "junit.xml")

    assert ran.code == 3
    assert ElementTree.parse(project.root / "junit.xml").getroot().get("errors") == "1"


def test_without_a_suite_the_bundled_kernels_run_and_say_what_they_did_not_test(project, snapshot):
    ran = project.run("-k", "silu and not cuda")

    assert (ran.code, ran.outcomes) == (0, {"cpu/silu/silu[F32]": "pass"})
    assert ran.run["bundled"]
    assert [(entry["backend"], entry["tests"]) for entry in ran.run["untested"]] == [("vulkan", 1)]
    assert closing_notes(ran) == snapshot


def test_kernels_get_only_listed_variables_and_those_are_recorded(project):
    suite_with(
        project,
        sees="assert {'MY_MODE', 'GITHUB_TOKEN', 'CUDA_API_KEY', 'OTHER'} & set(os.environ) == {'MY_MODE'}",
    )
    env = {"MY_MODE": "rtz", "GITHUB_TOKEN": "t", "CUDA_API_KEY": "k", "OTHER": "o", "GGML_DIR": "/home/me/x"}

    ran = project.run("--env", "MY_MODE", env=env)

    assert ran.code == 0, ran
    recorded = ran.run["devices"][0]["stack"]["env"]
    assert {name: recorded[name] for name in env.keys() & recorded} == {"MY_MODE": "rtz", "GGML_DIR": ".../x"}
    assert str(project.root) not in json.dumps(ran.run)


def test_the_run_file_says_which_code_was_tested(project):
    suite = suite_with(project)
    commit = project.commit()
    project.git("remote", "add", "origin", "https://user:secret@example.invalid/team/kernels.git")

    clean = project.run().run
    suite.write_text(suite.read_text() + "# edited\n")
    edited = project.run(env={"GITHUB_REF": "refs/pull/27/merge"}).run

    assert (clean["format"], clean["source"]) == (2, "measured")
    assert clean["complete"]
    assert (clean["repository"], clean["commit"], clean["event"]) == ("team/kernels", commit, "main")
    assert clean["tree"] == project.git("rev-parse", "HEAD^{tree}")
    assert not clean["dirty"]
    assert edited["dirty"]
    assert edited["pr"] == 27
    assert clean["files"]["gate_suite.py"] != edited["files"]["gate_suite.py"]
    assert project.git("status", "--porcelain") == "M gate_suite.py"


def test_a_projects_own_kernels_and_db_folders_do_not_shadow_gates(project):
    for name in ("kernels", "db", "engine"):
        project.write(f"{name}/__init__.py", "OURS = True")
    project.write("gate_suite.py", "import kernels\nassert kernels.OURS\n" + SILU)

    assert project.run().code == 0


def test_a_closed_pipe_costs_neither_the_results_nor_the_exit_code(project):
    suite_with(project)
    process = project.start("run", "--json", "run.json")
    process.stdout.close()

    assert (process.wait(), process.stderr.read()) == (0, "")
    assert json.loads((project.root / "run.json").read_text())["complete"]


def test_a_suite_from_elsewhere_replays_and_leaves_no_path_in_the_run_file(project):
    suite = suite_with(project, wrong="return").rename(project.root.parent / "elsewhere.py")

    ran = project.run(suite, "-k", "wrong")

    assert ran.run["suite"] == "../elsewhere.py"
    assert project.gate("replay", ran.run["results"][0]["failure"]["file"]).code == 1


def test_a_terminal_gets_a_live_display_and_a_log_gets_plain_lines(project):
    suite_with(project)
    reader, terminal = pty.openpty()
    process = project.start("run", stdout=terminal, env={"TERM": "xterm", "COLUMNS": "100"})
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(reader, 4096):
            shown += chunk
    os.close(reader)
    process.communicate()
    logged = project.run().out

    assert "━" in shown.decode()
    assert "[1/1] pass cpu/silu/good[F32] on cpu:0" in logged
    assert "\x1b" not in logged


def test_a_backend_that_the_suite_lacks_is_told_the_suites_own(project, snapshot):
    project.copy_example("callable")

    ran = project.run("--backend", "vulkan")

    assert ran.code == 3
    (untested,) = ran.run["untested"]
    assert untested["reason"] == snapshot
    assert untested["reason"] in ran.out


def test_a_run_that_never_ends_leaves_no_earlier_result_in_its_files(project):
    for name in ("gate.toml", "old.json", "old.xml"):
        project.write(name, "[an earlier pass")

    assert project.gate("run", "--json", "old.json", "--junit", "old.xml").code == 2

    assert (project.root / "old.json").read_text() == (project.root / "old.xml").read_text() == ""


@pytest.mark.parametrize("name", ["Gate.toml", ".gate.toml", "gate.tml", "gate.toml.txt", "gate.toml"])
def test_settings_that_would_go_unread_are_refused(project, name):
    (project.root / name).symlink_to("nowhere")

    ran = project.run()

    assert ran.code == 2 and name in ran.err, ran


@pytest.mark.parametrize("url", ["postgresql//me:hunter2@127.0.0.1:9/x", "host=127.0.0.1 password=hunter2"])
def test_a_mistyped_database_url_becomes_no_file_name(project, url):
    ran = project.gate("run", "--db", url)

    assert ran.code == 2 and "hunter2" not in ran.out + ran.err + str(list(project.root.iterdir())), ran
