"""To run on a Quadro T2000, kernels that need sm_80 must be left out, and fused ops must fall back.

NVRTC and the linker are real. card.c stands in for the cards, with memory scaled down to the smoke profile.
"""

import re
import shutil
from pathlib import Path

import pytest

from tests.e2e.stories.helpers import line_with, part
from tests.support import toolchains
from tests.support.history import steady

pytestmark = pytest.mark.slow

SOURCE = """
extern "C" __global__ void silu(const float* x, float* out) {
    float value = x[threadIdx.x];
#if FUSED
    value += __reduce_add_sync(0xffffffff, 0);  // from sm_80
#endif
    out[threadIdx.x] = value / (1 + expf(-value));
}
"""
SUITE = """
import gate

def launch(x, out, fused):
    return gate.Launch(entry="silu", grid=1, block=32, args=[x, out], defines={{"FUSED": int(fused)}})

@gate.kernel(op="silu", backend="cuda", source="silu.cu", needs={needs})
def fused_only(case, x, out):
    return launch(x, out, True)

@gate.kernel(op="silu", backend="cuda", source="silu.cu")
def with_fallback(case, x, out):
    return launch(x, out, int(gate.device().architecture[3:]) >= 80)
"""
BUILD = """
[compile]
architectures = ["sm_75", "sm_86"]
command = "cc -DARCH={number} main.c -o ../{architecture}"
"""
MAIN = """
int fused(void);
#if ARCH >= 80
int fused(void) {{ return 0; }}
#endif
int main(void) {{ return {call}; }}
"""


def without_counts(text):
    """Registers vary with the compiler's version, and the widths of the columns with them."""
    return re.sub(r"  +", "  ", re.sub(r"\d+ registers", "NN registers", text))


def test_compile_checks_cover_cards_that_nobody_owns(project, snapshot):
    toolchains.program("cc")
    project.write("gate.toml", BUILD)
    project.write("silu.cu", SOURCE)
    project.write("gate_suite.py", SUITE.format(needs=[]))
    project.write("main.c", MAIN.format(call="fused()"))
    project.commit()
    before = project.gate("compile")
    project.write("gate_suite.py", SUITE.format(needs=["sm_80"]))
    project.write("main.c", MAIN.format(call="ARCH >= 80 ? fused() : 0"))
    head = project.commit()
    after = project.gate("compile")

    assert (before.code, after.code) == (1, 0), (before, after)
    assert 'silu.cu(4): error: identifier "__reduce_add_sync" is undefined' in before.out
    assert "undefined reference to `fused'" in part(before.out, "COMPILE ERROR build for sm_75")
    assert steady(without_counts(part(after.out, "Kernel"))) == snapshot(name="compiled")
    listed, matrix = project.gate("supported", "--output", "-"), project.gate("report")
    assert steady(re.sub(r"NVRTC [\d.]+", "NVRTC", listed.out), head=head) == snapshot(name="supported")
    assert (listed.code, matrix.code) == (0, 3)
    assert matrix.err == snapshot(name="no answer")


def on(project, card, architecture, memory_bytes):
    """The run, and the cases that reached the card, each beginning with its size in bytes."""
    log = project.root.parent / f"{architecture}.log"
    settings = f"CARD_NAME='{card}' CARD_SM={architecture} CARD_BYTES={memory_bytes} CARD_LOG={log}"
    (project.root.parent / "card.sh").write_text(f"{settings} exec ../card")
    ran = project.run("--backend", "cuda", "--seed", 7)
    return ran, {tuple(line.split()) for line in log.read_text().splitlines()}


def test_the_matrix_shows_which_variant_ran_where_on_cases_that_fit(project, snapshot):
    shutil.copy(Path(__file__).with_name("card.c"), project.root)
    project.write("gate.toml", f'build = "{toolchains.program("cc")} card.c -o ../card -lm"')
    project.write(
        "gate_suite.py",
        """
        import gate

        for name, needs in (("with_fallback", []), ("fused_only", ["sm_80"])):
            gate.program(command=["sh", "../card.sh"], op="silu", backend="cuda", name=name, needs=needs)
        """,
    )
    head = project.commit()

    large, every_case = on(project, "NVIDIA A40", 86, 48 << 30)
    small, fitting = on(project, "Quadro T2000", 75, 256 << 10)
    matrix = project.gate("report")

    assert [ran.code for ran in (large, small, matrix)] == [0] * 3, (large, small)
    assert "UNSUPPORTED cuda/silu/fused_only[F32] on Quadro T2000 (sm_75)\n  needs sm_80\n" in small.out
    left_out = [sum(result["left_out"] for result in ran.results.values()) for ran in (small, large)]
    assert left_out[0] > 0
    assert left_out[1] == 0
    assert re.sub(r"\d+ cases?", "N cases", line_with(small.out, "memory")) == snapshot(name="left out")
    assert "seed 7" in small.out
    assert fitting < every_case  # one seed gives every card the same inputs
    assert max(int(case[0]) for case in fitting) < 256 << 10
    assert steady(re.sub(r"\d+ cases? too", "N cases too", matrix.out), head=head) == snapshot(name="matrix")
