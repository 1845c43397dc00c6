import json

from tests import rigs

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
    return ran, {(one["test"], one["architecture"]): one for one in ran.run["compilations"]}


def test_story_4_an_undeclared_need_is_a_compile_error_and_a_declared_one_is_said_early(project):
    project.write("waits.cu", SOURCE)
    test = "cuda/silu/waits[F32]"

    project.write("gate_suite.py", SUITE.format(needs=""))
    ran, found = compile_for(project, "--arch", "sm_61,sm_75")
    assert ran.code == 1
    assert found[test, "sm_61"]["reason"] == 'waits.cu(2): error: identifier "__nanosleep" is undefined'

    project.write("gate_suite.py", SUITE.format(needs='needs="sm_70"'))
    ran, found = compile_for(project, "--arch", "sm_61,sm_75")
    assert ran.code == 0
    assert (found[test, "sm_61"]["status"], found[test, "sm_61"]["reason"]) == ("needs", "needs sm_70")
    assert found[test, "sm_75"]["registers"] == 32
    assert found[test, "sm_75"]["spill_bytes"] > 0
    assert (ran.run["results"], ran.run["devices"]) == ([], [])
    assert "nothing was tested" in ran.out
    assert project.gate("report").code == 3


def test_compiling_nothing_has_no_answer(project):
    project.write("waits.cu", SOURCE)
    project.write("gate_suite.py", SUITE.format(needs='needs="sm_80"'))

    assert compile_for(project, "--arch", "sm_75")[0].code == 3
    assert compile_for(project, "--arch", "sm_990")[0].code == 3


def test_story_4_the_projects_own_build_shows_a_link_error_on_an_older_architecture(project):
    rigs.program("cc")
    project.write(
        "main.c",
        """
        int fused(void);
        #if ARCH >= 80
        int fused(void) { return 0; }
        #endif
        int main() { return fused(); }
        """,
    )
    project.write(
        "gate.toml",
        """
        [compile]
        architectures = ["sm_75", "sm_80"]
        command = "cc -DARCH={number} main.c -o {architecture}"
        """,
    )

    ran, found = compile_for(project)

    assert ran.code == 1
    assert [one["status"] for one in found.values()] == ["compile_error", "compiles"]
    assert "undefined reference to `fused'" in found["build", "sm_75"]["reason"]
