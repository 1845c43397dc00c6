import shutil

import pytest

from gate.engine.cases import saved
from tests.support.project import Project

pytestmark = pytest.mark.slow

SUITE = """
import gate
from gate.kernels.cpu.blocks import decode

@gate.kernel(op="matmul", backend="cpu", types=["Q4_0", "Q8_0"])
def tiled(case, w, x, out):
    cols = {cols}
    out[:] = x[:, :cols] @ decode(case.type, w)[:, :cols].T
    {more}
"""
DROPS_TAIL = "case.cols // 256 * 256"
TEST = "cpu/matmul/tiled[Q4_0]"


@pytest.fixture(scope="module")
def failed(tmp_path_factory):
    (root := tmp_path_factory.mktemp("failed") / "project").mkdir()
    project = Project(root)
    project.write("gate_suite.py", SUITE.format(cols=DROPS_TAIL, more=""))
    ran = project.run()
    assert ran.out.count("\nFAIL ") == 1  # both types fail for one cause
    assert "Q8_0" in ran.out.partition("\nFAIL ")[2]
    shutil.copy(root / ran.results[TEST]["failure"]["file"], root / "tail.npz")
    return root


@pytest.fixture
def pinned(failed, project):
    shutil.copytree(failed, project.root, dirs_exist_ok=True)
    return project


def know(project, *lines, where='where = "cols % 256 != 0"'):
    entry = ["[[known_failure]]", 'test = "tiled"', 'reason = "drops the tail"', 'case = "tail.npz"', where]
    project.write("gate.toml", "\n".join([*entry, *lines]))


def test_a_case_that_git_ignores_is_pinned_with_a_warning(pinned, snapshot):
    (case,) = pinned.root.glob(".gate/cases/tiled-Q4_0-*.npz")
    entry = f'test = "tiled"\nreason = "tail"\ncase = ".gate/cases/{case.name}"\nwhere = "cols % 256 != 0"'
    pinned.write("gate.toml", f"[[known_failure]]\n{entry}")

    ran = pinned.run("-k", "Q4_0")

    assert ran.outcomes == {TEST: "known_failure"}, ran
    (warning,) = [line for line in ran.out.splitlines() if case.name in line]
    assert warning.replace(case.name, "CASE") == snapshot


def test_a_replay_meets_what_the_build_steps_make_of_the_sources(pinned):
    pinned.write("fixed.py", SUITE.format(cols="case.cols", more=""))
    pinned.write("gate.toml", 'build = "cp fixed.py gate_suite.py"')

    assert pinned.gate("replay", "tail.npz", "--no-build").code == 1
    assert pinned.gate("replay", "tail.npz").code == 0

    (pinned.root / "fixed.py").unlink()
    unbuilt = pinned.gate("replay", "tail.npz")
    assert (unbuilt.code, unbuilt.out) == (3, ""), unbuilt
    assert "`cp fixed.py gate_suite.py`" in unbuilt.err


def test_a_known_failure_keeps_running_and_does_not_block(pinned):
    know(pinned, 'cards = "cpu"', 'driver = "NumPy >= 2"')

    ran = pinned.run()

    assert (ran.code, set(ran.outcomes.values())) == (0, {"known_failure"}), ran
    assert ran.results[TEST]["reason"] == "drops the tail"
    assert ran.results[TEST]["cases"] > 150


@pytest.mark.parametrize(
    "scope",
    [
        'cards = ["RTX 2080 Ti"]',
        'architectures = ["sm_75"]',
        'driver = "NumPy < 2"',
        'driver = "NVIDIA >= 1"',
    ],
)
def test_a_known_failure_holds_only_where_it_is_scoped(pinned, scope):
    know(pinned, scope)

    assert pinned.run("-k", "Q4_0").outcomes == {TEST: "fail"}


@pytest.mark.parametrize(
    ("more", "kind"),
    [("out += case.batch == 9", "wrong_value"), ("if case.cols == 96: x[0, 0] += 1", "changed_input")],
    ids=["outside its condition", "of another kind inside it"],
)
def test_a_known_failure_never_hides_a_different_one(pinned, more, kind):
    know(pinned)
    pinned.write("gate_suite.py", SUITE.format(cols=DROPS_TAIL, more=more))

    ran = pinned.run("-k", "Q4_0")

    failure = ran.results[TEST]["failure"]
    assert (ran.code, failure["kind"]) == (1, kind)
    assert failure["case"]["shape"]["cols"] == (256 if kind == "wrong_value" else 96)


def test_without_a_condition_only_the_pinned_shape_is_excused(pinned):
    know(pinned, where="")

    assert pinned.run("-k", "Q4_0").outcomes == {TEST: "fail"}


def test_a_known_failure_is_reported_when_it_starts_to_pass_and_then_excuses_nothing(pinned):
    know(pinned)
    pinned.write("gate_suite.py", SUITE.format(cols="case.cols", more=""))
    fixed = pinned.run("-k", "Q4_0")
    pinned.write("gate_suite.py", SUITE.format(cols="case.cols", more="out += case.cols == 96"))

    assert fixed.outcomes == {TEST: "pass"}
    assert "drops the tail" in fixed.results[TEST]["note"]
    assert "drops the tail" in fixed.out
    assert pinned.run("-k", "Q4_0").outcomes == {TEST: "fail"}


@pytest.mark.parametrize("where", ["cols > 32", "colls > 0", "__import__('os')"])
def test_a_wrong_condition_is_refused(pinned, where, snapshot):
    know(pinned, where=f'where = "{where}"')

    ran = pinned.run()

    assert ran.code == 2
    assert ran.err == snapshot


@pytest.mark.parametrize(
    ("more", "outcome"),
    [("if case.cols % 256: out[:] = 12345", "fail"), ("out *= 1 + 2**-23", "known_failure")],
    ids=["a second fault", "other rounding"],
)
def test_a_pinned_case_must_give_the_output_that_it_gave(pinned, more, outcome):
    know(pinned)
    pinned.write("gate_suite.py", SUITE.format(cols=DROPS_TAIL, more=more))

    assert pinned.run("-k", "Q4_0").outcomes == {TEST: outcome}


def test_a_pinned_case_without_its_output_still_excuses_its_kind(pinned):
    case = saved.load(pinned.root / "tail.npz")
    older = saved.SavedCase(case.origin.model_copy(update={"symptom": None}), case.inputs)
    saved.save(pinned.root, older).replace(pinned.root / "tail.npz")
    know(pinned)

    ran = pinned.run("-k", "Q4_0")

    assert (ran.code, ran.outcomes) == (0, {TEST: "known_failure"}), ran


def test_a_comparison_sees_a_second_fault_that_spares_the_pinned_case(pinned):
    know(pinned)
    pinned.write("gate_suite.py", SUITE.format(cols=DROPS_TAIL, more=""))
    pinned.commit()
    second = 'if case.cols == 288 and case.type == "Q4_0": out[:] = 12345'
    pinned.write("gate_suite.py", SUITE.format(cols=DROPS_TAIL, more=second))
    pinned.commit()

    ran = pinned.compare("--no-bench")

    assert (ran.code, ran.changes) == (1, {TEST: "new_failure"}), ran
    assert ran.results[TEST]["failure"]["case"]["shape"]["cols"] == 288
    assert ran.outcomes["cpu/matmul/tiled[Q8_0]"] == "known_failure"


RAISES = """
import numpy as np
import gate

def declare(name, body):
    def silu(case, x, out):
        out[:] = x / (1 + np.exp(np.minimum(-x, 80)))
        exec(body)
    gate.kernel(op="silu", backend="cpu", name=name, limits={{"cols": gate.Limit(max=40)}})(silu)

for name, body in {}.items():
    declare(name, body)
"""


def test_a_known_crash_excuses_only_that_crash_in_a_kernel_that_loads(project):
    crash = "if case.cols == 1: raise OSError('no tail')"
    bodies = dict.fromkeys(["same", "other_words", "wrong_too"], crash) | {"unloadable": "import absent"}
    project.write("gate_suite.py", RAISES.format(bodies))
    entries = []
    for result in project.run().results.values():
        name = result["kernel"]
        shutil.copy(project.root / result["failure"]["file"], project.root / f"{name}.npz")
        entries.append(f'[[known_failure]]\ntest="{name}"\nreason="r"\ncase="{name}.npz"\nwhere="cols > 0"')
    project.write("gate.toml", "\n".join(entries))
    bodies["other_words"] = crash.replace("no tail", "illegal address")
    bodies["wrong_too"] += "\nout += case.cols == 7"
    project.write("gate_suite.py", RAISES.format(bodies))

    outcomes = {result["kernel"]: result["outcome"] for result in project.run().results.values()}

    assert outcomes == {
        "same": "known_failure",
        "other_words": "crash",
        "wrong_too": "fail",
        "unloadable": "error",
    }
