import json

import pytest

pytestmark = pytest.mark.slow

SOURCE = """
extern "C" __global__ void waits(const float* x, float* out, int n) {
    __nanosleep(1);
    float kept[96];
    for (int i = 0; i < 96; i++) kept[i] = expf(x[i * n]);
    __syncthreads();
    for (int i = 0; i < 96; i++) out[i * n] = kept[i] * x[95 - i];
}
"""
SUITE = """
import gate

@gate.kernel(op="silu", backend="cuda", source="waits.cu", options="--maxrregcount=32", {needs})
def waits(case, x, out):
    return gate.Launch(grid=1, block=1, args=[x, out, case.cols])
"""


def compile_for(project, *arguments):
    ran = project.gate("compile", *arguments, "--json", "compiled.json")
    ran.run = json.loads((project.root / "compiled.json").read_text())
    return ran, {(entry["test"], entry["architecture"]): entry for entry in ran.run["compilations"]}


def test_the_run_file_holds_needs_registers_and_spills_and_no_result(project, snapshot):
    project.write("waits.cu", SOURCE)
    test = "cuda/silu/waits[F32]"

    project.write("gate_suite.py", SUITE.format(needs='needs="sm_70"'))
    ran, compiled = compile_for(project, "--arch", "sm_61,sm_75")
    assert ran.code == 0
    assert compiled[test, "sm_61"]["status"] == "needs"
    assert "sm_70" in compiled[test, "sm_61"]["reason"]
    assert compiled[test, "sm_75"]["registers"] == 32
    assert compiled[test, "sm_75"]["spill_bytes"] > 0
    assert (ran.run["results"], ran.run["devices"]) == ([], [])
    assert ran.out.strip().splitlines()[-1] == snapshot


def test_compiling_nothing_has_no_answer(project):
    project.write("waits.cu", SOURCE)
    project.write("gate_suite.py", SUITE.format(needs='needs="sm_80"'))

    assert compile_for(project, "--arch", "sm_75")[0].code == 3
    assert compile_for(project, "--arch", "sm_990")[0].code == 3
