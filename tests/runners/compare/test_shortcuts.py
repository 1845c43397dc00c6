"""The work that a comparison leaves out or reuses, and what brings it back."""

import json
import sys

import pytest

from gate.engine.gating.decide import PendingJob
from gate.engine.gating.policy import CardRequirement
from gate.engine.history.summary import summaries_of
from gate.engine.records import Run
from gate.reports import pull_request
from tests.support import toolchains
from tests.support.runs import decided
from tests.support.suites import commit_suite, silu

pytestmark = pytest.mark.slow

PASSING = "echo '<testsuite><testcase name=\"a\"/></testsuite>'"


@pytest.fixture
def calls(tmp_path):
    """A file for commands to append to. Reading it empties it."""
    (path := tmp_path / "calls").touch()

    def taken():
        words = path.read_text().split()
        path.write_text("")
        return words

    taken.path = path
    return taken


def command(calls, name="unit", extra=""):
    logged = f"echo {name} >> {calls.path}; {PASSING}"
    return f"[[test]]\nname = '{name}'\nformat = 'junit'\ncommand = '''{logged} '''\n{extra}\n"


def check_of(ran, *jobs, required=()):
    run = Run.model_validate(ran.run)
    run = run.model_copy(update={"commit": decided([]).commit})
    run = run.model_copy(update={"comparison": run.comparison.model_copy(update={"policy_digest": ""})})
    return decided([run], jobs, required)


def reused(ran):
    return {result["test"] for result in ran.run["base"]["results"] if result["reused"]}


def test_a_change_to_documents_passes_without_a_build_unless_it_is_asked_for(project, calls):
    project.write("gate.toml", f"build = ['echo build >> {calls.path}']\n{command(calls)}")
    project.commit()
    project.write("README.md", "words")
    head = project.commit()

    ran = project.compare()

    assert (ran.code, ran.run["commit"], calls()) == (0, head, []), ran
    assert "nothing was built or run" in ran.out
    check = check_of(ran, PendingJob("offline"), required=[CardRequirement(card="RTX 3090")])
    assert pull_request.report(check).title.startswith("Passed: no changed file")
    assert project.compare("--fresh").code == 0
    assert calls() == ["build", "unit"] * 2
    assert project.compare(base="HEAD").run["results"]


def test_the_bases_rules_choose_the_tests_and_the_rest_are_not_shown_as_tested(project, calls):
    rules = "[[affects]]\npaths = 'fast.txt'\ntests = 'fast'\nbackends = 'cpu'\n"
    project.write("gate.toml", rules + command(calls) + command(calls, "on-card", "backends = 'cuda'"))
    project.write("fast.txt", "0")
    commit_suite(project, 'declare("fast", lambda case: int(open("fast.txt").read()))')
    project.install_cards("NVIDIA GeForce RTX 3090")
    project.write("fast.txt", "0 ")
    project.commit()

    ran = project.compare("--no-bench")

    assert (ran.code, calls()) == (0, ["unit"] * 2), ran
    assert ran.outcomes == {
        silu("steady"): "skipped",
        silu("fast"): "pass",
        "cpu/unit/a": "pass",
        "cuda/on-card": "skipped",
    }
    assert "cannot affect them: 2 tests" in ran.out
    check = check_of(ran, required=[CardRequirement(card="RTX 3090")])
    assert (check.state, "not affected" in pull_request.report(check).comment) == ("success", True)
    history = list(summaries_of(Run.model_validate(ran.run)))
    assert {entry.setup.stack.kind for entry in history} == {"cpu"}
    assert all(entry.summary.gaps for entry in history)

    project.write("fast.txt", "1")
    project.commit()
    assert project.compare("--no-bench").changes == {silu("fast"): "new_failure"}


def test_a_rule_with_a_word_that_selects_no_kernel_runs_them_all(project):
    project.write("gate.toml", "[[affects]]\npaths = 'fast.txt'\ntests = 'fsat or steady'\n")
    for error in "01":
        project.write("fast.txt", error)
        commit_suite(project, 'declare("fast", lambda case: int(open("fast.txt").read()))')

    ran = project.compare("--no-bench")

    assert ran.changes == {silu("fast"): "new_failure"}
    assert "[[affects]] rule's `tests` selects no kernel" in ran.err


def test_the_shards_of_a_change_to_documents_merge(project, tmp_path):
    commit_suite(project)
    project.write("README.md", "words")
    project.commit()
    for number in (1, 2):
        project.gate(
            "compare", "HEAD~1", "HEAD", "--shard", f"{number}/2", "--json", tmp_path / f"{number}.json"
        )

    assert project.gate("merge", tmp_path / "1.json", tmp_path / "2.json").code == 0


def test_a_change_cannot_bring_its_own_rule(project):
    commit_suite(project)
    project.write("gate.toml", "[[affects]]\npaths = '**'\nnothing = true\n")
    commit_suite(project, 'declare("added", lambda case: 1)')

    assert project.compare("--no-bench").code == 1


def test_the_bases_passes_are_reused_until_something_that_they_depend_on_changes(project, calls):
    project.write("gate.toml", command(calls))
    commit_suite(project, 'declare("later")', 'declare("old", lambda case: case.cols == 2)')
    project.git("branch", "base")
    commit_suite(project, 'declare("later")', 'declare("old", lambda case: case.cols == 2)', "# one")
    assert reused(project.compare("--no-bench")) == set()
    calls()
    commit_suite(project, 'declare("later", lambda case: 1)', 'declare("old", lambda case: case.cols == 2)')

    ran = project.compare("--no-bench", base="base")

    assert ran.changes == {silu("later"): "new_failure", silu("old"): "already_failing"}
    assert reused(ran) == {silu("steady"), silu("later"), "cpu/unit/a"}
    assert (calls(), "3 of its 4 results" in ran.out) == (["unit"], True)
    assert [entry.summary.outcomes for entry in summaries_of(Run.model_validate(ran.run["base"]))] == [
        {"fail": 1}
    ]

    quick = ("--no-bench", "-k", "steady or unit")
    project.compare(*quick, base="base")
    assert reused(project.compare(*quick, base="base"))
    assert not reused(project.compare(*quick, "--seed", 1, base="base"))
    assert not reused(project.compare(*quick, "--fresh", base="base"))
    assert not reused(project.compare(*quick, base="base", env={"CFLAGS": "-O1"}))
    assert not reused(project.compare(*quick))  # another tree, as after an edit of a reference or a header


def test_lost_accuracy_shows_against_reused_results(project):
    kernel = """
        import numpy as np, gate
        @gate.kernel(op="silu", backend="cpu", compute="f16", limits={{"rows": gate.Limit(max=4)}})
        def silu(case, x, out):
            out[:] = (x / (1 + np.exp(np.minimum(-x, 80)))).astype("{}")
    """
    for dtype in ("float32", "float16"):
        project.write("gate_suite.py", kernel.format(dtype))
        project.commit()
    project.compare("--no-bench")

    ran = project.compare("--no-bench")

    assert (reused(ran), ran.changes) == ({silu("silu")}, {silu("silu"): "less_accurate"})


SHADERS = """
    import gate

    for name in ("first", "second"):
        @gate.kernel(op="convert", backend="vulkan", types="F16", source=f"{name}.comp", name=name)
        def launch(case, x, out):
            return gate.Launch(grid=64, args=[x, out, case.cols])
"""


@pytest.mark.vulkan
def test_only_a_shader_whose_files_changed_is_timed_and_another_driver_reuses_nothing(project, tmp_path):
    source = (toolchains.REPOSITORY / "examples/shader/to_f16.comp").read_text()
    project.write("first.comp", source)
    project.write(
        "second.comp", source + '#extension GL_GOOGLE_include_directive : enable\n#include "own.h"\n'
    )
    project.write("own.h", "// one\n")
    project.write("gate_suite.py", SHADERS)
    project.write("gate.toml", "[[sweep]]\ntest = 'convert'\nshapes = [{ cols = 4096 }]\n")
    project.commit()
    project.write("own.h", "// two\n")
    project.commit()

    def use(driver):  # through one path, so that no variable shows the change
        with open(driver["VK_ICD_FILENAMES"], "rb") as icd:  # noqa: PTH123
            (tmp_path / "icd.json").write_bytes(icd.read())
        project.env |= dict.fromkeys(("VK_ICD_FILENAMES", "VK_DRIVER_FILES"), str(tmp_path / "icd.json"))

    project.env |= toolchains.with_glslc()
    use(toolchains.old_mesa())
    ran = project.compare("--time-cap", 0.1)
    again = project.compare("--time-cap", 0.1, "-k", "first")
    repeated = project.compare("--time-cap", 0.1, "-k", "first")
    use(toolchains.new_mesa())
    other = project.compare("--time-cap", 0.1, "-k", "first")

    timed = {
        name.split("/")[2][:6]: (b["identical"], bool(b["pairs"]))
        for name, b in ran.benchmarks.items()
        if not b["control"]
    }
    assert timed == {"first[": (True, False), "second": (False, True)}
    assert (again.code, "1 with identical code" in again.out) == (0, True), again
    assert (len(reused(repeated)), reused(other)) == (1, set())


@pytest.mark.ggml
def test_a_libggml_backend_is_timed_only_if_its_bytes_differ(project):
    libraries = " ".join(f"{toolchains.llama_cpp()}/lib/libggml{part}.so*" for part in ("", "-*"))
    project.env["LD_LIBRARY_PATH"] = str(toolchains.llama_cpp() / "lib")
    steps = [f"mkdir -p build && cp -a {libraries} build", "cat tail.txt >> build/libggml-cpu.so"]
    project.write("gate.toml", f"ggml = 'build'\nbuild = {json.dumps(steps)}\n")
    project.write("tail.txt", "")
    project.commit()
    project.write("tool.c", "")
    project.commit()
    options = ("-k", "/silu/silu[", "--backend", "ggml-cpu", "--time-cap", 0.1)
    same = project.compare(*options)
    project.write("tail.txt", "x")
    project.commit()
    other = project.compare(*options)

    assert [b["identical"] for ran in (same, other) for b in ran.benchmarks.values() if not b["control"]] == [
        True,
        False,
    ], (same, other)


def test_shards_give_one_verdict_only_when_all_are_there(project, calls, tmp_path):
    convert = (
        "@gate.kernel(op='convert', backend='cpu', types='F16')\ndef to_f16(case, x, out): out[:] = x + {}"
    )
    project.write("gate.toml", command(calls))
    for error in (0, 1):
        commit_suite(project, convert.format(error))
    files = [tmp_path / f"{number}.json" for number in (1, 2, 3)]
    shards = [project.compare("--no-bench", "--shard", f"{number}/3") for number in (1, 2, 3)]
    for file, shard in zip(files, shards, strict=True):
        file.write_text(json.dumps(shard.run))

    whole = project.run(*files, command="merge")
    short = project.gate("merge", *files[:2])

    assert sorted(test for shard in shards for test in shard.results) == sorted(whole.results)
    assert len(whole.results) == 3
    assert max(len(shard.results) for shard in shards) < 3
    assert (whole.code, whole.changes) == (1, {"cpu/convert/to_f16[F16]": "new_failure"}), whole
    assert (short.code, "missing: 3/3" in short.err) == (2, True)
    assert project.gate("run", "--shard", "4/3").code == 2


PYTEST = """
    import pytest

    def log(name):
        with open({!r}, "a") as file:
            print(name, file=file)

    ready = []

    def test_other():
        log("other")
        ready.append(1)

    @pytest.mark.parametrize("size", ["a b"])
    def test_sum(size):
        log("sum")
        assert {}
"""


@pytest.mark.parametrize(
    ("conditions", "is_narrowed"),
    [(("True", "False"), True), (("True", "not ready"), False), (("ready", "False"), False)],
)
def test_only_the_failing_test_is_rerun_unless_it_needs_the_others(project, calls, conditions, is_narrowed):
    run = f"{sys.executable} -m pytest -p no:gate -p no:hypothesispytest -p no:xdist --junitxml=out.xml"
    project.write(
        "gate.toml", f"[[test]]\nname = 'py'\nformat = 'junit'\ncommand = '{run}'\nresult_file = 'out.xml'"
    )
    project.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    for asserted in conditions:
        project.write("test_it.py", PYTEST.format(str(calls.path), asserted))
        project.commit()

    ran = project.compare("--env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD")

    assert list(ran.changes.values()) == ["new_failure"], ran
    assert (calls().count("other") == 2) == is_narrowed


def test_a_reused_pass_that_no_longer_holds_is_not_held_against_the_head(project, tmp_path):
    (service := tmp_path / "service").touch()
    cases = '<testsuite><testcase name=\\"a\\">$no</testcase><testcase name=\\"b\\"/></testsuite>'
    script = f'test -e {service} || no=\'<failure message="wrong"/>\'; echo "{cases}"'
    project.write("gate.toml", f"[[test]]\nname = 'unit'\nformat = 'junit'\ncommand = '''{script} '''")
    project.commit()
    project.write("a.c", "")
    project.commit()
    assert project.compare().code == 0
    service.unlink()

    ran = project.compare()

    assert (ran.code, ran.changes) == (0, {"cpu/unit/a": "already_failing"}), ran
    assert not reused(ran)


SHARED = """
    import time, numpy as np, gate

    def scaled(case, x):
        with open({log!r}, "a") as log:
            print("reference", file=log)
        time.sleep(0.002)
        return gate.Answer({factor} * x)

    gate.op(dims={{"n": 9}}, inputs={{"x": ["n"]}}, out=["n"], fill={fill})(scaled)

    @gate.kernel(op="scaled", backend="cpu")
    def scale(case, x, out):
        out[:] = {factor} * x
"""


def test_the_head_gets_the_bases_bounds_only_for_the_same_reference_and_inputs(project, calls):
    def commit(factor, fill=None):
        project.write("gate_suite.py", SHARED.format(log=str(calls.path), factor=factor, fill=fill))
        project.commit()

    commit(2)
    project.gate("run")
    alone = len(calls())
    assert project.compare("--no-bench", base="HEAD").code == 0
    assert len(calls()) < 1.2 * alone

    commit(4)
    assert project.compare("--no-bench", "--fresh").code == 1
    assert project.compare("--no-bench", "--fresh", "--accept", "scale").code == 0

    commit(4, fill="lambda case, rng: {'x': np.random.default_rng().random(case.n)}")
    assert project.compare("--no-bench", base="HEAD").code == 0
