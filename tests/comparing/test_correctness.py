from dataclasses import replace

import pytest

from gate.db.connection import Database, database_url
from gate.db.runs import load
from gate.engine import coverage
from gate.engine.declaration import Kernel, Limit, Override, Route
from gate.engine.records import Run

SUITE = """
import random
import numpy as np
import gate

SMALL = {{"rows": gate.Limit(max=4), "cols": gate.Limit(max=40)}}

def declare(name, wrong=lambda case: False, **keywords):
    def silu(case, x, out):
        out[:] = x / (1 + np.exp(np.minimum(-x, 80))) + wrong(case)
    gate.kernel(op="silu", backend="cpu", name=name, **{{"limits": SMALL}} | keywords)(silu)

declare("steady")
{}
"""


def commit_suite(project, *lines):
    project.write("gate_suite.py", SUITE.format("\n".join(lines)))
    return project.commit()


def silu(name):
    return f"cpu/silu/{name}[F32]"


def test_failures_are_told_apart_case_by_case(project):
    old = 'declare("old", lambda case: case.cols == 2)'
    racy = 'declare("racy", lambda case: case.cols < 12 and random.random() < 0.5)'
    commit_suite(
        project,
        old,
        racy,
        'declare("broken")',
        'declare("worse", lambda case: case.cols == 2)',
        'declare("mended", lambda case: case.cols == 5)',
        'declare("evades", lambda case: case.cols == 40)',
    )
    commit_suite(
        project,
        old,
        racy,
        'declare("broken", lambda case: case.cols == 7)',
        'declare("worse", lambda case: case.cols in (2, 33))',
        'declare("mended")',
        'declare("evades", limits=SMALL | {"cols": gate.Limit(max=39)})',
        'declare("added", lambda case: True)',
    )
    project.write("gate_suite.py", "not even Python")

    ran = project.compare("--no-bench")

    assert ran.code == 1, ran
    assert ran.changes == {
        silu("old"): "already_failing",
        silu("racy"): "already_failing",
        silu("broken"): "new_failure",
        silu("worse"): "new_failure",
        silu("added"): "new_failure",
        silu("mended"): "fixed",
        silu("evades"): "narrowed",
    }
    assert ran.out.splitlines()[0] == "FAILED: 3 new failures; lost coverage in 1 test; 1 fixed"
    failure = ran.results[silu("worse")]["failure"]
    assert failure["case"]["shape"]["cols"] == 33
    assert (project.root / failure["file"]).is_file()
    assert (project.root / "gate_suite.py").read_text() == "not even Python"
    stored = load(Database(database_url(str(project.root / ".gate/gate.db"))), ran.run["id"])
    assert stored == Run.model_validate(ran.run)


def test_lost_coverage_blocks_until_it_is_accepted_for_that_commit(project):
    base = commit_suite(project, 'declare("gone")', 'declare("picky")', 'declare("loose")')
    lost = ['declare("picky", needs="no_such_flag")', 'declare("loose", operands="f16")']
    commit_suite(project, *lost)

    accepted_in_part = project.compare("--no-bench", "--accept", "gone or picky")
    accepted = project.compare("--no-bench", "--accept", "loose")
    commit_suite(project, *lost, "# another commit")
    later = project.compare("--no-bench", "-k", "gone or steady", base=base)

    assert accepted_in_part.changes == {
        silu("gone"): "vanished",
        silu("picky"): "unsupported",
        silu("loose"): "loosened",
    }
    assert [one.code for one in (accepted_in_part, accepted, later)] == [1, 0, 1]


def test_a_backend_on_which_nothing_passes_is_no_success(project):
    commit_suite(project, 'declare("wrong", lambda case: case.cols == 2)')
    project.commit()

    ran = project.compare("-k", "wrong")

    assert (ran.code, ran.out.splitlines()[0]) == (3, "NO ANSWER: nothing passes on cpu:0")
    assert [cell["value"] for cell in ran.run["benchmarks"]] == [None]


def test_a_change_cannot_edit_its_own_reference_or_excuse_itself(project):
    suite = """
        import gate

        @gate.op(inputs={{"x": ["cols"]}}, out=["cols"], dims={{"cols": 16}})
        def twice(case, x):
            return gate.Answer({0} * x, size=abs({0} * x), roundings=1)

        @gate.kernel(op="twice", backend="cpu", name="twice")
        def kernel(case, x, out):
            out[:] = {0} * x
    """
    project.write("gate_suite.py", suite.format(2))
    project.commit()
    project.write("gate_suite.py", suite.format(3))
    project.write("gate.toml", '[[known_failure]]\ntest = "twice"\nreason = "mine"\ncase = "absent.npz"\n')
    project.commit()

    assert project.compare("--no-bench").changes == {"cpu/twice/twice[F32]": "new_failure"}
    assert project.compare("--no-bench", "--accept", "twice").code == 0


CARGO = """
build = ["test -e buildable", "echo >> log"]  # as cargo touches Cargo.lock

[[test]]
name = "unit"
command = "cat log"
format = "cargo"
"""


def cargo_log(**tests):
    rows = "".join(f"test {name} ... {word}\n" for name, word in tests.items())
    failed = list(tests.values()).count("FAILED")
    tally = f"{len(tests) - failed} passed; {failed} failed; 0 ignored; 0 measured; 0 filtered out"
    return f"running {len(tests)} tests\n{rows}\ntest result: {'FAILED' if failed else 'ok'}. {tally}\n"


def test_commands_builds_and_the_merge_base(project):
    project.write("gate.toml", CARGO)
    project.write("log", cargo_log(a="ok", b="FAILED", c="ok"))
    unbuildable = project.commit()
    project.write("buildable", "")
    fork = project.commit()
    project.write("log", cargo_log(a="ok", b="ok", c="ok", d="ok"))
    project.commit()
    project.git("checkout", "--quiet", "-b", "change", fork)
    project.write("log", cargo_log(a="ok", b="FAILED", c="FAILED"))
    project.commit()

    diverged = project.compare(base="main")
    alone = project.compare(base=unbuildable)
    backwards = project.run("main", unbuildable, command="compare")

    assert diverged.run["comparison"]["base_commit"] == fork
    assert diverged.changes == {"cpu/unit/b": "already_failing", "cpu/unit/c": "new_failure"}
    assert (diverged.run["event"], diverged.run["base"]["event"]) == ("branch", "main")
    assert not diverged.run["dirty"]
    assert alone.changes == {"cpu/unit/b": "new_failure", "cpu/unit/c": "new_failure"}
    assert "The base does not build, so the head is judged alone" in alone.out
    assert (backwards.code, backwards.out.splitlines()[0]) == (1, "FAILED: the head does not build")


def test_a_flaky_command_and_our_own_slips_are_not_the_changes_fault(project, tmp_path):
    """The command fails on its second run alone, which is the head's."""
    command = f"echo >> {tmp_path}/runs; cat $(test $(wc -l < {tmp_path}/runs) = 2 && echo bad || echo log)"
    project.write("log", cargo_log(a="ok", b="ok"))
    project.write("bad", cargo_log(a="ok", b="FAILED"))
    project.commit()
    project.commit()

    project.write("gate.toml", CARGO)
    unbuildable = project.compare()
    project.write("gate.toml", CARGO[CARGO.index("[[") :].replace("cat log", command))
    flaky = project.compare()
    project.write("gate.toml", "broken")
    project.commit()
    broken = project.compare()

    assert unbuildable.code == 2
    assert "both commits fail alike with gate.toml" in unbuildable.err
    assert (flaky.code, flaky.changes) == (3, {"cpu/unit/b": "undecided"})
    assert (broken.code, broken.changes) == (1, {"build": "new_failure"})


def test_it_never_falls_back_on_the_bundled_kernels(project):
    outside_git = project.compare()
    project.commit()
    unknown = project.compare(base="nowhere")
    empty = project.compare(base="HEAD")

    assert (outside_git.code, unknown.code, empty.code) == (2, 2, 3)
    assert "'nowhere' is not a commit" in unknown.err
    assert empty.out.startswith("NO ANSWER: nothing was tested: the head has no suite")


KERNEL = Kernel(name="k", op="matmul", backend="cpu", types=("Q4_0",), route=Route("cpu"))


@pytest.mark.parametrize(
    ("before", "after", "kinds"),
    [
        ({}, {"accumulate": "f16"}, ["loosened"]),
        ({"operands": ("f16",)}, {}, []),
        ({"operands": ("int8",)}, {"operands": ("f16",)}, []),
        ({"operands": ("f16",)}, {"operands": ("bf16",)}, ["loosened"]),
        ({"operands": ("int8",)}, {"operands": ("int8", "f16")}, ["loosened"]),
        ({"operands": ("int8",), "activation_block": 32}, {"operands": ("int8",)}, ["loosened"]),
        ({}, {"overrides": (Override(operands="f16", min_batch=100),)}, ["loosened"]),
        ({}, {"overrides": (Override(operands="f16", types=("Q8_0",)),)}, []),
        ({"limits": {"batch": Limit(max=8)}}, {"overrides": (Override(operands="f16", min_batch=9),)}, []),
        ({"layouts": ("contiguous", "strided")}, {}, ["narrowed"]),
        ({"limits": {"cols": Limit(multiple_of=64)}}, {"limits": {"cols": Limit(multiple_of=32)}}, []),
        ({}, {"limits": {"cols": Limit(multiple_of=256)}}, ["narrowed"]),
    ],
)
def test_what_counts_as_a_weaker_declaration(before, after, kinds):
    losses = coverage.lost_declaration(replace(KERNEL, **before), replace(KERNEL, **after), "Q4_0")

    assert [kind for kind, _ in losses] == kinds


def test_a_ggml_folder_that_nothing_builds_is_not_the_changes_fault(project):
    project.write("gate.toml", 'ggml = "build"')
    project.commit()
    project.write("gate.toml", 'ggml = "build"  # edited')

    ran = project.compare(base="HEAD")

    assert ran.code == 2, ran
    assert "a ggml folder that no build step makes" in ran.err
    assert "warning: Uncommitted changes" in ran.err
