from dataclasses import replace

import pytest

from gate.db.connection import Database, database_url
from gate.db.runs import load
from gate.engine.api.declaration import Kernel, Limit, Override, Route
from gate.engine.case import SMOKE, Case
from gate.engine.errors import InfrastructureError
from gate.engine.gating import lost_coverage
from gate.engine.records import Compilation, Failure, Run
from gate.runners.compare import correctness, resources
from gate.runners.compare.compare import run_comparison
from gate.runners.compare.request import Commits, CompareRequest
from gate.runners.config.project import Project
from gate.runners.job import Job, Quiet
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.backend import Limits
from tests.support.suites import commit_suite, silu

pytestmark = pytest.mark.slow


def compare_in_process(project, monkeypatch, **options):
    for name, value in project.env.items():
        monkeypatch.setenv(name, value)
    job = Job(project=Project.containing(project.root), suite=None, profile=SMOKE, limits=Limits(), **options)
    request = CompareRequest(job=job, commits=Commits.named(project.root, "HEAD~1", "HEAD"), timed=False)
    return run_comparison(request, WorkerContext(project.root), Quiet(print))


def test_failures_are_told_apart_case_by_case(project, snapshot):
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

    ran = project.compare("--no-bench", "--workers", 2)

    assert ran.code == 1, ran
    assert "comparing the failures of 4 tests with the base" in ran.err
    assert ran.changes == {
        silu("old"): "already_failing",
        silu("racy"): "already_failing",
        silu("broken"): "new_failure",
        silu("worse"): "new_failure",
        silu("added"): "new_failure",
        silu("mended"): "fixed",
        silu("evades"): "narrowed",
    }
    assert ran.out.splitlines()[0] == snapshot
    failure = ran.results[silu("worse")]["failure"]
    assert failure["case"]["shape"]["cols"] == 33
    assert (project.root / failure["file"]).is_file()
    assert (project.root / "gate_suite.py").read_text() == "not even Python"
    stored = load(Database(database_url(str(project.root / ".gate/gate.db"))), ran.run["id"])
    assert stored == Run.model_validate(ran.run)


def test_a_crash_behind_a_known_failure_must_repeat_alone_to_be_blamed(project, monkeypatch):
    names = ("broken", "crowded", "starved", "unchanged")
    commit_suite(project, *(f'declare("{name}", lambda case: case.cols == 2)' for name in names))
    project.run("--pin-failures")
    project.commit()
    project.commit()
    compare = correctness.Correctness._compare

    def with_crashes(self, result):
        is_sharing = self.shared_memory is not None
        if result.kernel == "starved" and is_sharing:
            raise InfrastructureError("the card has under 1 MiB free")
        if result.kernel == "broken" or (result.kernel == "crowded" and is_sharing):
            failure = Failure(kind="crash", case=Case("silu", "F32", {"rows": 1, "cols": 2}))
            crashed = result.model_copy(update={"outcome": "crash", "failure": failure, "reason": "it died"})
            return crashed, correctness._change(result, "new_failure", "the base passes this case")
        return compare(self, result)

    monkeypatch.setattr(correctness.Correctness, "_compare", with_crashes)

    run = compare_in_process(project, monkeypatch, workers=2)

    changes = {change.test: change.kind for change in run.comparison.changes}
    assert changes == {silu("broken"): "new_failure", silu("crowded"): "undecided"}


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
    commit_suite(project, 'declare("wrong", lambda case: 1e9)')
    project.commit()

    ran = project.compare("-k", "wrong", "--no-bench")

    assert ran.code == 3
    assert [gap.device for gap in Run.model_validate(ran.run).gaps] == ["cpu:0"]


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
    project.commit()
    assert project.compare("--no-bench").code == 1
    next((project.root / ".gate/cases").iterdir()).rename(project.root / "own.npz")
    project.write("gate.toml", '[[known_failure]]\ntest = "twice"\nreason = "mine"\ncase = "own.npz"\n')
    project.git("add", "--all")
    project.git("commit", "--quiet", "--amend", "--no-edit")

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


def test_commands_builds_and_the_merge_base(project, snapshot):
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
    assert "baseline" in [note["kind"] for note in alone.run["comparison"]["notes"]]
    assert {change["reason"] for change in alone.run["comparison"]["changes"]} == snapshot
    assert (backwards.code, backwards.changes) == (1, {"build": "new_failure"})
    assert backwards.out.splitlines()[0] == snapshot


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
    assert "gate.toml" in unbuildable.err
    assert "test -e buildable" in unbuildable.err
    assert (flaky.code, flaky.changes) == (3, {"cpu/unit/b": "undecided"})
    assert (broken.code, broken.changes) == (1, {"build": "new_failure"})


def test_it_never_falls_back_on_the_bundled_kernels(project):
    outside_git = project.compare()
    project.commit()
    unknown = project.compare(base="nowhere")
    empty = project.compare(base="HEAD")

    assert (outside_git.code, unknown.code, empty.code) == (2, 2, 3)
    assert "'nowhere'" in unknown.err
    assert [gap["kind"] for gap in empty.run["comparison"]["gaps"]] == ["nothing_tested"]
    assert "[[test]]" in empty.out.splitlines()[0]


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
    losses = lost_coverage.lost_declaration(replace(KERNEL, **before), replace(KERNEL, **after), "Q4_0")

    assert [kind for kind, _ in losses] == kinds


def test_a_ggml_folder_that_nothing_builds_is_not_the_changes_fault(project, snapshot):
    project.write("gate.toml", 'ggml = "build"')
    project.commit()
    project.write("gate.toml", 'ggml = "build"  # edited')

    ran = project.compare(base="HEAD")

    assert ran.code == 2, ran
    assert ran.err.splitlines()[-1] == snapshot


def test_a_kernel_is_already_failing_only_if_it_runs_and_fails_alike(project):
    unloadable = 'declare("unloadable", lambda case: __import__("absent"))'
    raises = 'declare("raises", lambda case: case.cols == 2 and 1 // 0)'
    names = ("larger", "nearer", "crashes", "partly_fixed")
    commit_suite(project, unloadable, raises, *(f'declare("{n}", lambda case: case.cols < 4)' for n in names))
    commit_suite(
        project,
        unloadable,
        raises,
        'declare("larger", lambda case: (case.cols < 4) + 12345 * (case.cols == 3))',
        'declare("nearer", lambda case: 0.5 * (case.cols < 4))',
        'declare("crashes", lambda case: case.cols < 4 and 1 // 0)',
        'declare("partly_fixed", lambda case: case.cols < 3)',
    )

    assert project.compare("--no-bench").changes == {
        silu("unloadable"): "undecided",
        silu("raises"): "already_failing",
        silu("larger"): "new_failure",
        silu("nearer"): "undecided",
        silu("crashes"): "new_failure",
        silu("partly_fixed"): "already_failing",
    }


def test_an_unchanged_kernel_that_reads_stale_scratch_is_not_blamed(project):
    stale = """
scratch = np.zeros(64, np.float32)

def left_behind(case):
    scratch[: case.cols] = case.cols
    return scratch[case.cols : case.cols + 1].sum()

declare("stale", left_behind)
"""
    commit_suite(project, stale)
    project.commit()

    ran = project.compare("--no-bench")

    assert ran.results[silu("stale")]["failure"]["after"]
    assert (ran.code, ran.changes) == (0, {silu("stale"): "already_failing"}), ran


def test_a_search_that_gives_up_is_no_answer(project, monkeypatch):
    commit_suite(project, 'declare("old", lambda case: case.cols == 2)')
    project.commit()
    monkeypatch.setattr(correctness, "SEARCH_TIME_FACTOR", -1)

    run = compare_in_process(project, monkeypatch)

    assert [change.kind for change in run.comparison.changes] == ["undecided"]
    assert run.exit_code == 3


JUNIT = """
[[test]]
name = "unit"
command = "cat report.xml"
format = "junit"

[[known_failure]]
test = "known"
reason = "rounds"
message = "difference"
"""


def commit_report(project, **failures):
    cases = (
        f'<testcase name="{name}"><failure>{text}</failure></testcase>' for name, text in failures.items()
    )
    project.write("report.xml", f'<testsuite>{"".join(cases)}<testcase name="adds"/></testsuite>')
    project.commit()


def test_a_commands_test_is_already_failing_only_with_the_same_error(project):
    project.write("gate.toml", JUNIT)
    old = "k.cc:12: difference 0.002"
    commit_report(project, same=old, other=old, code="error 700", unnamed=old, known=old, known_2=old)
    commit_report(
        project,
        same="k.cc:40: difference 0.0021",
        other="illegal address",
        code="error 719",
        unnamed=old,
        known=old,
        known_2="k.cc:12: difference 12345.0",
    )

    ran = project.compare()

    assert ran.changes == {
        "cpu/unit/same": "already_failing",
        "cpu/unit/other": "new_failure",
        "cpu/unit/code": "undecided",
        "cpu/unit/unnamed": "undecided",
        "cpu/unit/known_2": "new_failure",
    }
    assert (ran.outcomes["cpu/unit/known"], ran.outcomes["cpu/unit/known_2"]) == ("known_failure", "fail")


def test_a_module_that_neither_side_can_import_is_no_answer(project):
    project.write("gate.toml", JUNIT)
    module = '<testcase name="module"><error message="collection failure">ImportError</error></testcase>'
    project.write("report.xml", f'<testsuite>{module}<testcase name="adds"/></testsuite>')
    project.commit()
    project.commit()

    ran = project.compare()

    assert (ran.code, ran.outcomes["cpu/unit/(not run)"]) == (3, "error"), ran


def test_a_failure_in_a_test_that_the_base_never_reached_is_not_blamed(project):
    project.write("gate.toml", JUNIT.replace("cat report.xml", "cat report.xml # --fail-fast"))
    commit_report(project, first="old")
    commit_report(project, later="hidden until now")

    ran = project.compare()

    assert ran.changes["cpu/unit/later"] == "undecided"
    assert ran.code != 0


@pytest.mark.parametrize(
    ("failing_calls", "kind"), [("2|3", "already_failing"), ("2|4|6|8|1[024]", "new_failure")]
)
def test_a_command_that_ends_badly_on_the_head_alone_runs_again(project, tmp_path, failing_calls, kind):
    calls = tmp_path / "calls"
    ending = f"case $(wc -l < {calls}) in {failing_calls}) exit 7;; esac"
    project.write("suite.sh", f"cat report.xml; echo >> {calls}; {ending}")
    project.write("gate.toml", JUNIT.replace("cat report.xml", "sh suite.sh"))
    commit_report(project)
    project.commit()

    ran = project.compare()

    assert ran.changes == {"cpu/unit": kind}


UNDEFINED = ("compile_error", 'k.cu(3): error: identifier "a" is undefined')


@pytest.mark.parametrize(
    ("before", "after", "kinds"),
    [
        (UNDEFINED, ("compile_error", UNDEFINED[1].replace("3", "9")), ["undecided"]),
        (UNDEFINED, ("compile_error", f'{UNDEFINED[1]}\nk.cu(8): error: expected a ";"'), ["new_failure"]),
        (("error", "too slow"), UNDEFINED, ["undecided"]),
        (("compiles", ""), ("error", "too slow"), ["undecided"]),
        (("compiles", ""), ("compiles", ""), []),
    ],
)
def test_a_compile_check_that_fails_on_both_sides_is_no_pass(before, after, kinds):
    base, head = (
        [Compilation(test="k", architecture="sm_75", status=status, reason=reason)]
        for status, reason in (before, after)
    )

    assert [change.kind for change in resources.changes(base, head)] == kinds
