"""Programs under `gate run`."""

import psutil
import pytest

from tests.support import toolchains
from tests.support.processes import eventually, have_ended, started_in

pytestmark = pytest.mark.slow

GOOD = "cpu/silu/good[F32]"


def write_suite(project, fake, *modes, extra=""):
    lines = [f"gate.program(command=[{fake!r}, {m!r}], op='silu', backend='cpu', name={m!r})" for m in modes]
    project.write("gate_suite.py", "\n".join(["import gate", *lines, extra]))


@pytest.fixture
def temporary(project):
    (folder := project.root.parent / "temporary").mkdir()
    project.env["TMPDIR"] = str(folder)
    return folder


def test_misbehaving_programs_cost_the_others_nothing_and_leave_nothing(project, fake, temporary):
    expected = {
        "flood_line": ("crash", "8192"),
        "hang": ("timeout", "3 s"),
        "flood_stderr": ("timeout", "3 s"),
        "compile_forever": ("error", "compile_timeout_s"),
        "good": ("pass", ""),
    }
    write_suite(project, fake, *expected)
    project.write("gate.toml", "timeout_s = 3\ncompile_timeout_s = 4")

    ran = project.run()

    assert ran.code == 1, ran
    for mode, (outcome, reason) in expected.items():
        result = ran.results[f"cpu/silu/{mode}[F32]"]
        assert result["outcome"] == outcome and reason in (result["reason"] or ""), result
    assert list(ran.results[GOOD]["variants"]) == ["scalar"]
    assert len({result["device"] for result in ran.results.values()}) == len(expected)
    assert len(ran.out + ran.err) < 20_000
    assert have_ended(started_in(project.root)) and not list(temporary.iterdir())


@pytest.mark.parametrize("with_supervisor", [False, True])
def test_a_killed_worker_leaves_no_process_or_file(project, fake, temporary, with_supervisor):
    write_suite(project, fake, "hang")
    with project.start("run", "--timeout", "600") as gate:
        # One process is asked for its device; the next takes a case, and starts a third.
        assert eventually(lambda: len(started_in(project.root)) == 3)
        descendants = [process.pid for process in psutil.Process(gate.pid).children(recursive=True)]
        worker = psutil.Process(started_in(project.root)[1]).parent()
        if with_supervisor:
            worker.suspend()  # so that neither can clean up after the other
            gate.kill()
        worker.kill()
        out, _ = gate.communicate()

    if not with_supervisor:
        assert gate.returncode == 3, out
        assert "ERROR cpu/silu/hang[F32]" in out and "killed from outside" in out
    assert have_ended(descendants) and not list(temporary.iterdir())


def test_a_program_that_is_missing_or_fails_its_handshake_is_never_a_pass(project, fake):
    missing = "gate.program(command=['build/gone'], op='silu', backend='metal')"
    write_suite(project, fake, "good", "no_library", extra=missing)

    ran = project.run()

    assert (ran.code, ran.outcomes) == (3, {GOOD: "pass"}), ran
    assert {entry["backend"] for entry in ran.run["untested"] if entry["required"]} == {"metal", "cpu"}
    assert "build/gone" in ran.out
    assert "libhip.so: cannot open" in ran.out


def test_a_fallback_or_an_absent_card_is_not_shown_as_a_gpu(project, fake):
    handshakes = {
        "metal": "gate 1\nno_device not a Mac\n",
        "sycl": "gate 1\nkind gpu\ndevice llvmpipe\nready\n",
    }
    lines = [
        f"gate.program(command=[{fake!r}, 'good', {handshake!r}], op='silu', backend={backend!r})"
        for backend, handshake in handshakes.items()
    ]
    write_suite(project, fake, extra="\n".join(lines))

    ran = project.run()

    assert (ran.code, ran.outcomes) == (3, {"sycl/silu/silu[F32]": "pass"}), ran
    assert [device["stack"]["kind"] for device in ran.run["devices"]] == ["software"]
    assert [entry["backend"] for entry in ran.run["untested"]] == ["metal"]
    assert "not a Mac" in ran.out


@pytest.mark.parametrize(
    ("example", "tool", "file", "right", "wrong", "test"),
    [
        ("c-program", "cc", "matmul.c", "block < cols / BLOCK", "block < cols / 64 * 2", "matmul_q4_0[Q4_0]"),
        ("rust-program", "cargo", "src/kernels.rs", "code as i8", "code", "matmul_q8_0[Q8_0]"),
    ],
)
def test_an_example_passes_until_a_fault_is_planted(project, example, tool, file, right, wrong, test):
    toolchains.program(tool)
    project.copy_example(example)
    before = project.run()
    assert before.code == 0 and set(before.outcomes.values()) == {"pass"}, before

    source = project.root / file
    source.write_text(source.read_text().replace(right, wrong))
    after = project.run("-k", "matmul")

    assert (after.code, after.outcomes) == (1, {f"cpu/matmul/{test}": "fail"}), after
    replayed = project.gate("replay", after.results[f"cpu/matmul/{test}"]["failure"]["file"])
    assert replayed.code == 1, replayed
