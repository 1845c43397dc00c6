"""Coverage that is lost where no result of the base shows it."""

import pytest

from gate.engine.records import Compilation
from gate.runners.compare import resources
from gate.runners.compare.baseline import MAX_ANCESTORS
from tests.support.benchmarks import bench, figures
from tests.support.suites import commit_suite, silu

pytestmark = pytest.mark.slow

BUILD = 'build = "test ! -e broken"\n'


def command(name, backends=("cpu",)):
    table = f'[[test]]\nname = "{name}"\ncommand = "cat {name}.xml"\nformat = "junit"\n'
    return f"{table}backends = {list(backends)}\n"


def passing(project, name, *tests):
    cases = "".join(f'<testcase name="{test}"/>' for test in tests)
    project.write(f"{name}.xml", f"<testsuite>{cases}</testsuite>")


def on_cuda(name, keywords=""):
    return f'gate.kernel(op="silu", backend="cuda", name="{name}", {keywords})(lambda case, x, out: None)'


def losses(ran):
    return {(c["test"], c["kind"], c["device"]) for c in ran.run["comparison"]["changes"]}


def test_what_a_base_that_never_built_declares_is_still_required(project):
    project.write("gate.toml", BUILD + command("a") + command("b") + bench("t", "cat times"))
    passing(project, "a", "one")
    passing(project, "b", "one")
    project.write("broken", "")
    base = commit_suite(project, 'declare("gone")', 'declare("loose")')
    (project.root / "broken").unlink()
    project.commit()
    repaired = project.compare("--no-bench")
    project.write("gate.toml", BUILD + command("a"))
    commit_suite(project, 'declare("loose", operands="f16")')

    thinned = project.compare("--no-bench", base=base)

    assert (repaired.code, repaired.changes) == (0, {}), repaired
    assert thinned.code == 1
    assert thinned.changes == dict.fromkeys(("cpu/b", "t", silu("gone")), "vanished") | {
        silu("loose"): "loosened"
    }


def test_an_ancestor_that_builds_shows_the_rows_of_a_broken_bases_commands(project):
    kept = BUILD + command("a") + bench("t", "cat times")
    project.write("gate.toml", kept + command("dropped_on_main"))
    passing(project, "a", "one", "two")
    passing(project, "dropped_on_main", "one")
    figures(project, "times", pp=1, tg=1)
    project.commit()
    project.write("gate.toml", kept)
    project.write("broken", "")
    project.commit()
    base = project.commit()
    (project.root / "broken").unlink()
    project.commit()
    repaired = project.compare()
    passing(project, "a", "one")
    figures(project, "times", pp=1)
    project.commit()

    thinned = project.compare(base=base)

    assert (repaired.code, repaired.changes) == (0, {}), repaired
    assert (thinned.code, thinned.changes) == (1, {"cpu/a/two": "vanished", "t/tg": "vanished"}), thinned


def test_an_ancestor_stands_in_for_a_suite_that_does_not_load(project):
    commit_suite(project, 'declare("gone")', on_cuda("gpu"))
    base = commit_suite(project, 'declare("gone")', on_cuda("gpu"), "import no_such_module")
    commit_suite(project, 'declare("gone")', on_cuda("gpu"))
    repaired = project.compare("--no-bench", "--backend", "cpu")
    commit_suite(project)

    thinned = project.compare("--no-bench", "--backend", "cpu", base=base)

    assert (repaired.code, repaired.changes) == (0, {}), repaired
    assert thinned.changes == {silu("gone"): "vanished", "cuda/silu/gpu[F32]": "vanished"}


@pytest.mark.parametrize("unknown", ["rows", "kernels"])
def test_tests_that_nothing_can_list_need_a_maintainers_word(project, unknown):
    project.write("gate.toml", BUILD + command("a"))
    passing(project, "a", "one")
    broken = project.write("broken" if unknown == "rows" else "gate_suite.py", "not Python")
    for _ in range(MAX_ANCESTORS + 2 if unknown == "rows" else 1):
        project.commit()
    broken.unlink()
    project.commit()

    blocked, accepted = project.compare(), project.compare("--accept", "baseline")

    assert (blocked.code, blocked.changes) == (1, {"baseline": "vanished"}), blocked
    assert accepted.code == 0


def test_k_finds_a_deleted_command_by_its_rows(project):
    kept = command("a") + bench("kept", "cat both")
    project.write("gate.toml", kept + command("b") + bench("deleted", "cat one"))
    passing(project, "a", "decode", "prefill")
    passing(project, "b", "decode")
    figures(project, "both", decode=1, prefill=1)
    figures(project, "one", decode=1)
    project.commit()
    project.write("gate.toml", kept)
    project.commit()

    selected, other = project.compare("-k", "decode"), project.compare("-k", "prefill")

    assert (selected.code, selected.changes) == (1, {"cpu/b/decode": "vanished", "deleted": "vanished"})
    assert (other.code, other.changes) == (0, {}), other


@pytest.mark.parametrize("options", [(), ("--backend", "cpu")])
def test_a_backend_that_does_not_run_here_cannot_be_thinned_unseen(project, options):
    matching = 'matches="cpu/steady"'
    project.write("gate.toml", bench("t", "false", backend="cuda"))
    commit_suite(project, *map(on_cuda, ("same", "gone", "loose", "picky")), on_cuda("twin", matching))
    project.write("gate.toml", bench("t", "false", backend="cpu"))
    edited = on_cuda("loose", 'operands="f16"'), on_cuda("picky", 'needs="sm_90"')
    commit_suite(project, *map(on_cuda, ("same", "twin", "added")), *edited)

    ran = project.compare("--no-bench", *options)

    assert ran.code == 1
    assert losses(ran) == {
        ("cuda/silu/gone[F32]", "vanished", ""),
        ("cuda/silu/loose[F32]", "loosened", ""),
        ("cuda/silu/picky[F32]", "narrowed", ""),
        ("cuda/silu/twin[F32]:matches:cpu/steady", "vanished", ""),
        ("t", "vanished", ""),
    }


def test_a_command_cannot_drop_a_backend_or_the_project_its_compile_check(project):
    checked = '[compile]\narchitectures = "sm_75"\n'
    project.write("gate.toml", command("a", ["cpu", "cuda"]) + checked + 'command = "true"')
    passing(project, "a", "one")
    project.commit()
    project.write("gate.toml", command("a") + checked)
    project.commit()

    ran = project.compare("--backend", "cpu")

    assert ran.code == 1
    assert losses(ran) == {("cuda/a", "vanished", ""), ("build@sm_75", "vanished", "")}


def test_a_compile_check_that_only_the_head_cannot_run_is_undecided():
    compiles, error = (
        Compilation(test="build", architecture="sm_75", status=s) for s in ("compiles", "error")
    )

    assert [change.kind for change in resources.changes([compiles], [error])] == ["undecided"]
    assert not [*resources.changes([compiles], [compiles]), *resources.changes([error], [error])]


def test_replacing_the_placeholder_loses_nothing(project):
    project.gate("init")
    project.commit()
    commit_suite(project)

    ran = project.compare("--no-bench")

    assert (ran.code, ran.changes) == (0, {}), ran


def test_a_command_that_the_machine_kills_has_lost_no_coverage(project):
    project.write("gate.toml", command("a").replace("cat a.xml", "sh a.sh"))
    passing(project, "a", "one")
    for script in ("cat a.xml", "kill -KILL $$"):
        project.write("a.sh", script)
        project.commit()

    ran = project.compare("--no-bench")

    assert (ran.code, losses(ran)) == (3, set()), ran


def test_a_comparison_says_that_it_left_the_benchmarks_out(project):
    project.write("gate.toml", command("a") + bench("t", "cat times"))
    passing(project, "a", "one")
    project.commit()
    project.commit()

    ran = project.compare("--no-bench")

    assert "timing" in [note["kind"] for note in ran.run["comparison"]["notes"]]


DECLINING = """
def picky(case, x, out):
    if {}:
        raise gate.Unsupported("not this one")
    out[:] = x / (1 + np.exp(np.minimum(-x, 80)))

gate.kernel(op="silu", backend="cpu", limits={{"rows": gate.Limit(max=4), "cols": gate.Limit(max={})}})(picky)
"""


@pytest.mark.parametrize(
    ("head", "changes"),
    [(("case.cols % 2 == 0", 40), {silu("picky"): "narrowed"}), (("case.cols % 2", 300), {})],
)
def test_declining_loses_coverage_only_of_cases_that_the_base_passes(project, head, changes):
    commit_suite(project, DECLINING.format("case.cols % 2", 40))
    commit_suite(project, DECLINING.format(*head), 'declare("unrun", needs="avx9000")')

    ran = project.compare("--no-bench")

    assert ran.changes == changes
    assert "coverage" in [note["kind"] for note in ran.run["comparison"]["notes"]]


def test_a_change_may_not_lose_a_pinned_case_but_may_restore_one(project):
    commit_suite(project, 'declare("old", lambda case: case.cols == 2)')
    project.run()
    (case,) = (project.root / ".gate/cases").iterdir()
    case.rename(project.root / "old.npz")
    commits = []
    for name in ("old", "moved", "old"):
        project.write("gate.toml", f'[[known_failure]]\ntest = "old"\nreason = "old"\ncase = "{name}.npz"')
        commits.append(project.commit())

    assert project.gate("compare", commits[0], commits[1], "--no-bench").code == 1
    assert project.gate("compare", commits[1], commits[2], "--no-bench").code == 0


def test_accepting_a_declined_case_excuses_no_new_failure(project):
    commit_suite(project, DECLINING.format("False", 40))
    commit_suite(project, DECLINING.format("case.cols < 40", 40).replace("out[:] = x", "out[:] = 7 + x"))

    ran = project.compare("--no-bench", "--accept", "picky")

    assert ran.results[silu("picky")]["declined"]
    assert (ran.code, ran.changes) == (1, {silu("picky"): "new_failure"}), ran


def test_a_declined_case_is_lost_even_if_the_base_does_not_build(project):
    commit_suite(project, DECLINING.format("False", 40))
    project.write("gate.toml", 'build = "false"')
    project.commit()
    project.write("gate.toml", "")
    commit_suite(project, DECLINING.format("case.cols % 2", 40))

    assert project.compare("--no-bench").changes == {silu("picky"): "narrowed"}


def test_a_kernel_that_declines_every_timed_shape_has_no_answer(project):
    project.write("gate.toml", '[[sweep]]\ntest = "picky"\nshapes = [{rows = 2, cols = 40}]')
    commit_suite(project, DECLINING.format("case.cols == 40", 40))
    project.commit()

    ran = project.compare()

    assert ran.code == 3
    assert [(gap["kind"], gap["test"]) for gap in ran.run["comparison"]["gaps"]] == [
        ("not_timed", silu("picky"))
    ]
