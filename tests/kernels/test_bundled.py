import json

import pytest

from gate.kernels.shared import TYPES
from gate.kernels.vulkan import build
from tests.support import toolchains

pytestmark = pytest.mark.slow

SAMPLE = "([Q4_K] and not (matvec and plain)) or (F16] and not matmul) or softmax or rms_norm"
# These share their decoding with dequantize and matvec, which take every type.
VARIANTS_ON_FEW_TYPES = "not (matmul and (gemm or plain)) or [F16] or [Q4_0] or [Q6_K]"


def passing(ran):
    return {result["kernel"] for result in ran.run["results"] if result["outcome"] == "pass"}


@pytest.mark.vulkan
def test_every_bundled_kernel_passes_on_the_cpu_and_on_lavapipe(project):
    """Lavapipe is slow to compile matvec and matvec_int8, so most types go to one or the other."""
    for_int8 = "matvec[Q and not ([Q4_0] or [Q8_0])"
    for_floats = "matvec_int8[IQ4_NL] or matvec_int8[MXFP4]"
    selection = f"({VARIANTS_ON_FEW_TYPES}) and not (vulkan and (({for_int8}) or {for_floats}))"

    ran = project.run("-k", selection, env=toolchains.new_mesa() | {"LP_NATIVE_VECTOR_WIDTH": "256"})

    assert ran.code == 0, ran
    assert set(ran.outcomes.values()) == {"pass"}
    assert {"gemm_f16", "gemm_plain", "matvec_plain", "matvec_int8_plain"} <= passing(ran)
    covered = {(result["backend"], result["op"], result["type"]) for result in ran.run["results"]}
    types = {"convert": ["F16", "BF16"], "quantize": ["Q8_0"], "attention": ["F16", "Q8_0"]}
    types |= dict.fromkeys(["matmul", "dequantize"], TYPES)
    types |= dict.fromkeys(["softmax", "rms_norm", "gelu", "silu"], ("F32",))
    assert covered == {(backend, op, t) for backend in ("cpu", "vulkan") for op in types for t in types[op]}
    assert min(result["cases"] for result in ran.run["results"]) > 80
    for kernel, type in (("matvec", "F16"), ("matvec", "Q8_0"), ("matvec_int8", "Q4_K")):
        variants = ran.results[f"vulkan/matmul/{kernel}[{type}]"]["variants"]
        assert min(variants["aligned spans"], variants["any alignment"]) > 0


@pytest.mark.vulkan
@pytest.mark.parametrize(
    ("mesa", "width"), [(toolchains.new_mesa, 128), (toolchains.new_mesa, 512), (toolchains.old_mesa, 256)]
)
def test_a_sample_passes_at_other_subgroup_sizes_and_on_the_old_driver(project, mesa, width):
    ran = project.run(
        "--backend", "vulkan", "-k", SAMPLE, env=mesa() | {"LP_NATIVE_VECTOR_WIDTH": str(width)}
    )

    assert ran.code == 0, ran
    assert {"matvec", "matvec_int8", "gemm_plain", "softmax", "attention"} <= passing(ran)
    assert ran.run["devices"][0]["stack"]["compiler"].endswith(f"{width} bits")


@pytest.mark.vulkan
def test_the_plain_variants_stand_in_on_a_device_without_float16(project):
    env = toolchains.old_mesa() | {"GALLIUM_OVERRIDE_CPU_CAPS": "sse4.1"}

    ran = project.run("--backend", "vulkan", "-k", "convert or (gemm and Q4_0)", env=env)

    assert passing(ran) == {"convert_plain", "gemm_plain"}, ran
    assert "shaderFloat16" in ran.results["vulkan/matmul/gemm_f16[Q4_0]"]["reason"]


@pytest.mark.vulkan
@pytest.mark.parametrize(
    ("driver", "selection"),
    [
        (toolchains.new_mesa, "convert or softmax or (matvec_int8 and Q8_0) or gemm_f16[F16]"),
        (toolchains.swiftshader, "convert_plain or silu or quantize[Q8_0] or matvec_int8_plain[Q8_0]"),
    ],
)
def test_a_current_validation_layer_finds_nothing_in_the_backend_or_the_shaders(project, driver, selection):
    env = driver() | toolchains.new_validation_layer() | {"LP_NATIVE_VECTOR_WIDTH": "256"}

    ran = project.run("--backend", "vulkan", "--sanitizer", "validation", "-k", selection, env=env)

    assert set(ran.outcomes.values()) == {"pass"}, ran


def test_the_shaders_compile_for_three_generations_of_amd_cards_and_are_listed_as_only_compiled(project):
    toolchains.radv()
    project.commit()

    ran = project.gate(
        "compile",
        "--arch",
        "gfx803,gfx1030,gfx1100",
        "-k",
        "softmax or attention[F16] or [Q4_0]",
        "--json",
        "../compiled.json",
    )

    compilations = json.loads((project.root.parent / "compiled.json").read_text())["compilations"]
    assert ran.code == 0, ran
    assert {c["test"].partition("[")[0] for c in compilations if c["status"] != "compiles"} == {
        "vulkan/matmul/gemm_f16"
    }
    assert all(c["registers"] and c["occupancy"] for c in compilations if c["status"] == "compiles")
    project.write(
        "rows.j2",
        "{% for row in hardware_checks %}{{ row.card }} {{ row.backend }} {{ row.kind }},{% endfor %}",
    )
    rows = project.gate("supported", "--template", "rows.j2", "--output", "-").out
    assert all(f"{name} vulkan compiled," in rows for name in ("gfx803", "gfx1030", "gfx1100")), rows


def test_the_shipped_spirv_matches_its_glsl():
    shipped = {path.name: path.read_bytes() for path in (build.FOLDER / "spirv").iterdir()}

    assert shipped == build.compile_all(toolchains.glslc()), "run `make shaders`"


def test_every_cuda_kernel_compiles_for_an_old_card_and_a_new_one(project):
    ran = project.gate(
        "compile", "--arch", "sm_61,sm_90", "-k", VARIANTS_ON_FEW_TYPES, "--json", "compiled.json"
    )

    compilations = json.loads((project.root / "compiled.json").read_text())["compilations"]
    others = {
        (entry["architecture"], entry["test"].partition("[")[0], entry["status"], entry["reason"].split()[-1])
        for entry in compilations
        if entry["status"] != "compiles"
    }
    assert ran.code == 0, ran
    assert len(compilations) == 2 * 64
    assert others == {
        ("sm_61", "cuda/matmul/gemm_f16", "needs", "sm_70"),
        ("sm_61", "cuda/convert/convert", "needs", "sm_80"),
    }


def test_the_gemm_compiles_for_tensor_cores_without_asynchronous_copies(project):
    ran = project.gate("compile", "--arch", "sm_75", "-k", "gemm_f16[F16]", "--json", "compiled.json")

    assert ran.code == 0, ran
    compilations = json.loads((project.root / "compiled.json").read_text())["compilations"]
    assert {entry["status"] for entry in compilations} == {"compiles"}


@pytest.mark.gpu
def test_the_cuda_kernels_pass_on_a_card(project):
    toolchains.cuda_gpu()
    del project.env["CUDA_VISIBLE_DEVICES"]

    ran = project.run("--backend", "cuda:0")

    assert ran.code == 0, ran
