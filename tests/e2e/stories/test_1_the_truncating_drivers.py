"""Four Vulkan tests fail on Volta and Turing, whose drivers truncate when they convert to float16.

The two tables in tests/data hold a contributor's reported results. Shaders run on two real versions of Mesa's
software driver. Scripts stand in for the cards elsewhere. Slurm's part is in tests/runners/agent.
"""

import re

import pytest

from gate.engine.records import Run
from tests.e2e.stories.helpers import findings, jsonl, line_with, part
from tests.support import toolchains
from tests.support.history import steady

pytestmark = pytest.mark.slow

DATA = toolchains.REPOSITORY / "tests/data"
CONVERT = """
import gate

@gate.kernel(op="convert", backend="vulkan", types="F16", source="to_f16.comp", {keywords})
def to_f16(case, x, out):
    return gate.Launch(grid=64, args=[x, out, case.cols])

@gate.kernel(op="convert", backend="cpu", types="F16")
def with_numpy(case, x, out):
    out[:] = x
"""
TEST = "vulkan/convert/to_f16[F16]"


def shader(project, keywords):
    project.copy_example("shader")
    project.write("gate_suite.py", CONVERT.format(keywords=keywords))
    project.env |= toolchains.with_glslc()


def test_the_architecture_explains_it_and_the_driver_version_does_not(project, snapshot):
    assert project.gate("import", DATA / "field-tests.csv", DATA / "field-benchmarks.csv").code == 0

    explained = project.gate("bisect", "drivers", "-k", "vulkan_type_matrix")
    card = project.gate("report", "--card", "rtx2080ti")
    written, checked = project.gate("supported"), project.gate("supported", "--check")

    assert [ran.code for ran in (explained, card, written, checked)] == [0] * 4
    assert steady(explained.out) == snapshot(name="explained")
    assert steady(card.out) == snapshot(name="rtx-2080-ti")
    assert steady((project.root / "SUPPORTED_GPUS.md").read_text()) == snapshot(name="supported")
    v100, quadro = (project.gate("report", "--card", name).out for name in ("V100", "Quadro RTX 6000"))
    assert re.search(r"^pp4096.* vulkan .* 1676.3, 1630.2 tok/s +-2.8%", v100, re.M)
    assert re.search(r"^pp4096.* vulkan .* -1.8% .* another card of the same node$", quadro, re.M)


@pytest.mark.vulkan
def test_a_truncating_shader_fails_on_one_real_driver_and_replays_anywhere(project, snapshot):
    shader(project, 'options="-DTOWARD_ZERO"')

    old, new = project.run(env=toolchains.old_mesa()), project.run(env=toolchains.new_mesa())

    assert (old.code, new.code) == (0, 1), (old, new)
    failure = new.results[TEST]["failure"]
    case = failure["file"]
    assert "1.00097656" in new.out
    assert failure["diagnosis"] == snapshot(name="diagnosis")
    assert failure["diagnosis"][0] in new.out
    assert failure["elsewhere"] == {"cpu:0 with_numpy": "pass"}
    assert line_with(new.out, "(with_numpy)") == snapshot(name="elsewhere")
    assert f"gate replay {case}" in new.out
    assert project.gate("replay", case, env=toolchains.new_mesa()).code == 1
    assert project.gate("replay", case, env=toolchains.old_mesa()).code == 0
    assert project.gate("replay", case, "--backend", "cpu").code == 0
    assert project.gate("replay", case).code == 3  # with no driver

    explained = project.gate("bisect", "drivers")
    assert explained.code == 0
    assert explained.out.splitlines()[1] == snapshot(name="explained")


@pytest.mark.vulkan
@pytest.mark.parametrize("keywords", ['needs="shaderFloat16"', ""], ids=["declared", "read from the SPIR-V"])
def test_a_device_without_float16_is_unsupported_and_never_a_pass(project, keywords):
    shader(project, keywords)
    source = project.root / "to_f16.comp"
    source.write_text(source.read_text().replace("float16_t(x[i])", "float16_t(x[i]) * float16_t(count > 0)"))

    ran = project.run(
        "--backend", "vulkan", env=toolchains.old_mesa() | {"GALLIUM_OVERRIDE_CPU_CAPS": "sse4.1"}
    )

    assert (ran.code, ran.outcomes) == (3, {TEST: "unsupported"}), ran
    assert f"UNSUPPORTED {TEST} on llvmpipe (software device)\n  needs shaderFloat16\n" in ran.out
    assert ran.out.splitlines()[-1].startswith("NO ANSWER: ")


CARGO = """
[[test]]
name = "unit"
command = "sh cargo-test"
format = "cargo"
backends = ["vulkan"]
evidence.vulkan = 'Vulkan device: (.+)'
"""


def cargo_test(project, outcomes, *, card=None, first=""):
    """A script that prints what cargo would. An outcome may be a shell variable that `first` sets."""
    project.install_cards(card or "RTX 2080 Ti")
    lines = [f"running {len(outcomes)} tests", *(f"test t{n} ... {word}" for n, word in enumerate(outcomes))]
    counts = "$(($(grep -c ok$ log))) passed; $(($(grep -c FAILED$ log))) failed"
    script = [first, "cat > log <<END", *lines, "END", "cat log"]
    if card:
        script.append(f"echo Vulkan device: {card}")
    script += [
        "grep -q FAILED log && word=FAILED status=101",
        f'echo "test result: ${{word:-ok}}. {counts}; 0 ignored; 0 measured; 0 filtered out; finished in 1s"',
        "rm log; exit ${status:-0}",
    ]
    project.write("cargo-test", "\n".join(script))


def test_185_tests_that_skipped_themselves_are_no_pass(project):
    project.write("gate.toml", CARGO)
    cargo_test(project, ["ok"] * 185)

    ran = project.run()

    assert (ran.code, set(ran.outcomes.values())) == (3, {"error"}), ran
    assert "evidence.vulkan" in ran.out
    assert not Run.model_validate(ran.run).tested_a_gpu
    assert project.gate("supported").code == 3


def test_nanosleep_needs_sm_70_and_says_so_before_the_compiler_does(project):
    project.write("waits.cu", 'extern "C" __global__ void waits(float* x, float* out) { __nanosleep(1); }')
    suite = """
        import gate

        @gate.kernel(op="silu", backend="cuda", source="waits.cu", {})
        def waits(case, x, out):
            return gate.Launch(grid=1, block=1, args=[x, out])
        """
    project.write("gate_suite.py", suite.format(""))
    undeclared = project.gate("compile", "--arch", "sm_61")
    project.write("gate_suite.py", suite.format('needs="sm_70"'))
    declared = project.gate("compile", "--arch", "sm_61,sm_75")

    assert (undeclared.code, declared.code) == (1, 0)
    assert 'waits.cu(1): error: identifier "__nanosleep" is undefined' in undeclared.out
    assert "cuda/silu/waits  needs sm_70  compiles" in declared.out


def test_a_variable_that_switches_the_expectations_is_withheld_or_recorded(project):
    project.write("gate.toml", CARGO)
    switch = '[ "$STRATA_VK_F16_TRUNC" ] && f16=ok || f16=FAILED'
    cargo_test(project, ["ok", "$f16"], card="NVIDIA GeForce RTX 2080 Ti", first=switch)
    commit = project.commit()
    project.env["STRATA_VK_F16_TRUNC"] = "1"

    withheld, recorded = project.run(), project.run("--env", "STRATA_VK_F16_TRUNC")

    assert (withheld.code, recorded.code) == (1, 0), (withheld, recorded)
    row = line_with(project.gate("supported", "--output", "-").out, "2080")
    assert "| fail |" in row
    assert "STRATA_VK_F16_TRUNC=1" in row
    assert commit[:7] in row


PREFILL = """
[[bench]]
name = "vulkan"
command = "cat vulkan.jsonl"
format = "jsonl"
backend = "vulkan"

[[bench]]
name = "cuda"
command = "cat cuda.jsonl"
format = "jsonl"
backend = "cuda"

[compare]
control = "cuda/pp4096"
"""


def the_fix(project, card, *, vulkan, cuda, uuids=("GPU-1", "GPU-1")):
    """Two commits, each with the tokens a second that were reported for it."""
    project.write("gate.toml", CARGO + PREFILL)
    for side, outcome in enumerate(("FAILED", "ok")):
        cargo_test(project, ["ok", outcome], card=card)
        for backend, rates in (("vulkan", vulkan), ("cuda", cuda)):
            row = {"name": "pp4096", "value": rates[side], "unit": "tok/s"}
            project.write(f"{backend}.jsonl", jsonl(row | {"device": card, "uuid": uuids[side]}))
        project.commit()
    return project.compare()


def test_the_fix_costs_5_percent_while_the_control_stands_still(project, snapshot):
    ran = the_fix(project, "RTX 2080 Ti", vulkan=(2629.7, 2498.7), cuda=(2713.5, 2713.2))

    assert ran.code == 1, ran
    assert steady(findings(ran)) == snapshot(name="cost-of-the-fix")
    assert line_with(ran.out, "cuda/pp4096") == snapshot(name="control")

    comment = project.gate("publish", "--dry-run", "../run.json", "--runners", '["run", "slurm-v100"]')
    untested = part(comment.out, "#### Waiting or untested", "#### ")
    assert untested == snapshot(name="untested")
    assert "cuda" not in untested, "a benchmark that is a control has been judged too"


def on_the_quadro(project, uuids):
    return the_fix(project, "Quadro RTX 6000", vulkan=(2719.4, 2669.9), cuda=(2794.6, 2827.2), uuids=uuids)


def test_a_rerun_on_another_card_of_the_node_gets_no_verdict(project, snapshot):
    ran = on_the_quadro(project, ("GPU-1", "GPU-2"))

    assert (ran.code, ran.verdicts) == (3, {"vulkan/pp4096": "not_comparable"}), ran
    assert ran.out.splitlines()[0] == snapshot


def test_where_nothing_names_the_card_an_unstable_control_discards_the_timings(project):
    ran = on_the_quadro(project, ("", ""))

    assert (ran.code, ran.verdicts) == (3, {"vulkan/pp4096": "inconclusive"}), ran
    assert "timings_discarded" in [gap["kind"] for gap in ran.run["comparison"]["gaps"]]
    assert "cuda/pp4096" in ran.out.splitlines()[0]
    assert [pair["stage"] for pair in ran.benchmarks["vulkan/pp4096"]["pairs"]] == ["void"] * 24
