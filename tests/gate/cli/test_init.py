import ast
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from gate.engine.api.kernel import collecting
from gate.engine.errors import UsageError
from gate.engine.hardware.devices import Device
from gate.engine.text import PLACEHOLDER
from gate.runners import backends
from gate.runners.config.load import read_config
from gate.runners.system import hardware
from gate.scaffold import ggml_backend
from gate.scaffold.detect import KernelSource, survey
from gate.scaffold.write import REQUEST_FILE, RUNNER_FILE, write_starter
from tests.support import toolchains

WORKFLOW = ".github/workflows/gate.yml"
FILES = ("gate.toml", "gate_suite.py", WORKFLOW, REQUEST_FILE, RUNNER_FILE)
CUDA = "// __global__ void old(int)\n__global__ void __launch_bounds__(128) softmax_rows(float* x) {}\n"
SHADER = "#version 450\nlayout(local_size_x = 64) in;\nvoid main() {}\n"
TWICE = """#version 450
layout(constant_id = 0) const uint BLOCK_SIZE = 32;
layout(local_size_x_id = 0, local_size_y = 1, local_size_z = 1) in;
layout(binding = 0) buffer D { float data[]; };
layout(push_constant) uniform P { uint n; };
void main() {
    uint i = gl_WorkGroupID.x * BLOCK_SIZE + gl_LocalInvocationID.x;
    if (i < n) data[i] *= 2;
}
"""
PROJECTS = {
    "ggml": {"CMakeLists.txt": "", "ggml/include/ggml.h": "", "ggml/src/softmax.cu": CUDA},
    "cargo": {"Cargo.toml": "[package]", "shaders/mul_mat.comp": SHADER, "target/copy.comp": SHADER},
    "cmake": {"CMakeLists.txt": "", "src/rows.cu": CUDA, "src/host.cu": "int main() {}", "a.metal": "kernel"},
    "pytest": {"tests/test_it.py": "def test_it(): pass"},
}
AWKWARD_NAMES = [
    'a"b\'c"""',
    "line\nraise SystemExit(9)\n#",
    "carriage\rreturn \\ back",
    "${{ secrets.X }} <<7*7>> {% x %}: #",
    "naïve \u2028 🙂",
]


def fill(project, files):
    for name, text in files.items():
        project.write(name, text)


def init(project, *, force=False):
    return write_starter(project.root, force=force)


def accept_suggestions(path):
    path.write_text(re.sub(r"^# ", "", path.read_text(), flags=re.M))


def with_axes(text):
    return re.sub(r'(?<=": )\.\.\.', '["n"]', text).replace("dims=...", 'dims={"n": 300}')


def declared_in(path):
    with collecting() as suite:
        exec(compile(with_axes(path.read_text()), path, "exec"), {})
    return [declared.kernel for declared in suite.kernels.values()]


def workflow_of(project, file=RUNNER_FILE):
    return yaml.safe_load((project.root / file).read_text())


def step(project, name):
    return next(s for s in workflow_of(project)["jobs"]["kernels"]["steps"] if s.get("name") == name)["run"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["empty", "cargo", "cmake"])
def test_the_starter_runs_and_says_that_it_tests_none_of_the_users_kernels(project, kind, snapshot):
    fill(project, PROJECTS.get(kind, {}))

    message = project.gate("init")
    ran = project.run()

    assert message.code == 0, message
    assert all((project.root / name).is_file() for name in FILES)
    assert message.out == snapshot
    assert ran.code == 3, ran
    assert ran.outcomes == {f"cpu/silu/{PLACEHOLDER}[F32]": "pass"}
    assert "placeholder" in ran.out.splitlines()[-1]


@pytest.mark.slow
def test_a_comparison_says_that_only_the_placeholder_ran_and_that_card_chose_nothing(project):
    init(project)
    project.commit()

    ran = project.compare("--no-bench", "--card", "RTX 3090", base="HEAD")

    assert ran.code == 3, ran
    assert "only the placeholder" in ran.out
    assert "--card" in ran.err


def test_a_change_to_the_policy_of_another_branch_starts_the_workflow(project):
    project.git("init", "--quiet")
    write_starter(project.write("c++/silu.comp", SHADER).parent, force=False)

    request, main = (workflow_of(project, file)[True]["push"] for file in (REQUEST_FILE, WORKFLOW))

    assert request["paths"] == [r"c\+\+/gate.toml"]
    assert request["branches-ignore"] == [*main["branches"], "gh-readonly-queue/**"]


@pytest.mark.slow
def test_the_suggested_pytest_command_runs_every_test_of_a_project_that_fails_fast(project):
    fill(
        project,
        {"pytest.ini": "[pytest]\naddopts = -x", "test_it.py": "def test_a(): 1 / 0\ndef test_b(): pass"},
    )
    init(project)
    accept_suggestions(project.root / "gate.toml")
    [test] = read_config(project.root / "gate.toml").test
    env = project.env | {"PATH": str(Path(sys.executable).parent)}

    done = subprocess.run(test.command, shell=True, cwd=project.root, env=env, capture_output=True, text=True)

    assert "1 failed, 1 passed" in done.stdout


@pytest.mark.parametrize("url", ["", "gate"])
def test_the_workflow_never_installs_gate_by_name(project, url, snapshot):
    init(project)
    env = {"GATE_URL": url, "PATH": str(project.root)}

    done = subprocess.run(
        ["/bin/bash", "-ec", step(project, "Find gate")], env=env, capture_output=True, text=True
    )

    assert done.returncode == 1
    assert done.stdout == snapshot


@pytest.mark.parametrize(
    ("kind", "build", "tests", "kernels"),
    [
        ("ggml", "cmake", ["test-backend-ops"], []),
        ("cargo", "cargo", ["cargo"], ["vulkan/matmul", "cpu/matmul"]),
        ("cmake", "cmake", ["ctest"], ["cuda/softmax", "metal/metal_a_reference", "cpu/matmul"]),
        ("pytest", "make", ["pytest"], []),
    ],
    ids=PROJECTS,
)
def test_the_suggestions_fit_the_project_and_are_valid(project, kind, build, tests, kernels, snapshot):
    fill(project, PROJECTS[kind])

    message = init(project)
    accept_suggestions(project.root / "gate.toml")
    declared = []
    if kind != "ggml":
        accept_suggestions(project.root / "gate_suite.py")
        _, *declared = declared_in(project.root / "gate_suite.py")

    config = read_config(project.root / "gate.toml")
    assert message == snapshot
    assert config.build[0].split()[0] == build
    assert len(config.cards.required) == 2
    assert config.cards.optional_backends == ["metal"]
    assert [test.name for test in config.test] == tests
    assert [f"{kernel.backend}/{kernel.op}" for kernel in declared] == kernels
    for kernel in declared:
        backends.check(kernel)


@pytest.mark.vulkan
def test_the_draft_of_a_plain_shader_passes_as_it_is(project):
    project.copy_example("glsl")
    message = init(project, force=True)
    suite = project.root / "gate_suite.py"
    accept_suggestions(suite)
    suite.write_text(with_axes(suite.read_text()))  # of the other shaders, whose ops gate does not know

    ran = project.run("-k", "matvec", env=toolchains.new_mesa() | toolchains.with_glslc())

    assert ran.outcomes == {"vulkan/matmul/vulkan_matvec_q4_0[Q4_0]": "pass"}, ran
    assert "glslc" in message


@pytest.mark.parametrize(
    ("name", "buffers", "pushed", "expected"),
    [
        (
            "rms_norm",
            ["", "readonly", "readonly"],
            "float eps; uint dim;",
            "(out, x, weight, case.eps, case.cols)",
        ),
        ("gelu", ["readonly", "writeonly"], "uint n, /* m, */ mode;", "(x, out, out.size, ...)"),
        ("softmax", [""], "uint n;", "args = (out, case.cols)"),
        ("mul_mat_q8_0", ["readonly"] * 3 + [""], "uint M, K;", "(w, x, ..., out, case.rows, case.cols)"),
        ("mul_mat_q8_0", [""], "", 'types=["Q8_0"]'),
    ],
)
def test_a_shaders_draft_follows_its_bindings_and_push_constants(project, name, buffers, pushed, expected):
    blocks = [
        f"layout(binding = {at}) {how} buffer B{at} {{ float b{at}[]; }};" for at, how in enumerate(buffers)
    ]
    project.write(
        f"{name}.comp", "\n".join([*blocks[::-1], f"layout(push_constant) uniform P {{ {pushed} }};"])
    )

    init(project)

    assert expected in (project.root / "gate_suite.py").read_text()
    accept_suggestions(project.root / "gate_suite.py")
    assert len(declared_in(project.root / "gate_suite.py")) == 2


def test_the_draft_of_a_shader_that_works_in_place_says_so(project, snapshot):
    project.write("softmax.comp", "layout(binding = 0) buffer B { float b[]; };")

    init(project)

    assert (project.root / "gate_suite.py").read_text() == snapshot


@pytest.mark.parametrize(
    ("file", "entry", "op"),
    [
        ("dequant_q4_0.cu", "", "dequantize"),
        ("quantize_q8_0.cu", "", "quantize"),
        ("mul_mat_vec_q4_k.cu", "", "matmul"),
        ("norm.cu", "RMSNormKernel", "rms_norm"),
        ("soft_max.cu", "kernel_f32", "softmax"),
        ("Swish.comp", "", "silu"),
        ("gelu.cu", "flash_attn", "attention"),
        ("scan.cu", "prefix", None),
        ("rms_norm.cu", "layer_norm", None),
        *(
            (f"{name}.cu", "", None)
            for name in [
                *("softmax_back", "rms_norm_back", "log_softmax", "gelu_erf", "silu_mul", "mul_mat_id"),
                *("quantile", "quantize_q8_1", "transforms", "properties"),
            ]
        ),
    ],
)
def test_the_op_is_guessed_only_from_a_name_that_says_nothing_else(file, entry, op):
    assert KernelSource(file, "cuda", entry).op == op


@pytest.mark.parametrize(
    ("parameters", "inputs", "out"),
    [
        ("const float* __restrict__ in, float *out, int n", '{"in_": ...}', '{"out": ...}'),
        ("float* a, float* b, int n, float* c", '{"a": ..., "b": ...}', '{"c": ...}'),
        ("float* out", '{"out_": ...}', '{"out_": ...}'),
    ],
)
def test_an_unknown_cuda_kernel_gets_an_op_with_its_own_arrays(project, parameters, inputs, out):
    project.write("scan.cu", f"__global__ void scan({parameters}) {{}}")

    init(project)

    suite = project.root / "gate_suite.py"
    assert f"inputs={inputs}, out={out}" in suite.read_text()
    accept_suggestions(suite)
    assert declared_in(suite)[1].op == "cuda_scan_reference"


@pytest.mark.slow
@pytest.mark.vulkan
def test_an_unknown_shader_that_works_in_place_passes_once_its_blanks_are_filled(project, snapshot):
    project.write("twice.comp", TWICE)
    init(project)
    suite = project.root / "gate_suite.py"
    assert suite.read_text() == snapshot
    accept_suggestions(suite)
    text = re.sub(r"raise NotImplementedError.*", "data *= 2", with_axes(suite.read_text()))
    suite.write_text(text.replace("grid=...", "grid=-(-case.n // 32)").replace(", ...)", ", case.n)"))

    ran = project.run("-k", "twice", env=toolchains.new_mesa() | toolchains.with_glslc())

    assert list(ran.outcomes.values()) == ["pass"], ran


@pytest.mark.slow
def test_a_tests_only_start_runs_the_projects_own_tests_and_nothing_else(project, snapshot):
    fill(project, PROJECTS["pytest"])

    message = project.gate("init", "--tests-only")
    ran = project.run(env={"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"})

    assert message.out == snapshot
    assert [name for name in FILES if not (project.root / name).exists()] == ["gate_suite.py"]
    assert (ran.code, list(ran.outcomes.values())) == (0, ["pass"]), ran


@pytest.mark.parametrize(
    ("kind", "tests", "name", "backend"),
    [
        ("cargo", {"src/lib.rs": "#[test] fn it() {}"}, "cargo", "vulkan"),
        ("ggml", {"CMakeLists.txt": "include(CTest)"}, "ctest", "cuda"),
    ],
)
def test_a_tests_only_start_needs_tests_and_holds_them_to_the_gpu(project, kind, tests, name, backend):
    fill(project, PROJECTS[kind])
    with pytest.raises(UsageError, match="found no tests"):
        write_starter(project.root, force=False, tests_only=True)
    assert not (project.root / "gate.toml").exists()
    fill(project, tests)

    write_starter(project.root, force=False, tests_only=True)

    config = read_config(project.root / "gate.toml")
    assert [(test.name, test.backends) for test in config.test] == [(name, [backend])]
    assert (config.suite, config.ggml, bool(config.build)) == (None, None, name == "ctest")


def test_a_tests_only_start_does_not_pretend_to_have_changed_the_settings(project):
    fill(project, PROJECTS["pytest"])
    assert "--tests-only" in init(project)

    with pytest.raises(UsageError, match="--force"):
        write_starter(project.root, force=False, tests_only=True)


def test_the_suggested_cargo_command_counts_for_the_projects_backend(project):
    fill(project, PROJECTS["cargo"])
    init(project)
    accept_suggestions(project.root / "gate.toml")

    [test] = read_config(project.root / "gate.toml").test

    assert test.backends == list(test.evidence) == ["vulkan"]
    assert "--no-fail-fast -- --show-output" in test.command


@pytest.mark.slow
def test_a_shader_is_not_taken_for_a_suite(project, snapshot):
    project.write("silu.comp", SHADER)

    ran = project.gate("run", "silu.comp")

    assert ran.code == 2, ran
    assert ran.err.replace(f"{project.root}/", "") == snapshot


@pytest.mark.parametrize(
    ("card", "compilers", "option"),
    [
        ("NVIDIA GeForce RTX 3090", ["nvcc", "glslc"], "-DGGML_CUDA=ON"),
        ("NVIDIA GeForce RTX 3090", ["hipcc", "glslc"], "-DGGML_VULKAN=ON"),
        ("AMD Radeon RX 7900 XTX", ["nvcc", "hipcc"], "-DGGML_HIP=ON"),
        ("Intel Arc A770", ["nvcc"], None),
        (None, ["nvcc", "glslc"], None),
    ],
)
def test_a_ggml_tree_gets_the_backend_of_this_machine(project, monkeypatch, card, compilers, option):
    fill(project, PROJECTS["ggml"])
    monkeypatch.setattr(hardware, "installed", lambda: [Device("", 0, card, "gpu", 0, 0)] if card else [])
    monkeypatch.setattr(ggml_backend, "shutil", SimpleNamespace(which=compilers.__contains__))

    init(project)

    configure = read_config(project.root / "gate.toml").build[0]
    assert re.findall(r"-DGGML_\S+", configure) == ([option] if option else [])


def test_a_ggml_tree_is_tested_through_its_build(project, monkeypatch, snapshot):
    monkeypatch.setattr(hardware, "installed", tuple)
    fill(project, PROJECTS["ggml"])

    message = init(project)

    config = read_config(project.root / "gate.toml")
    assert (config.ggml, config.suite) == ("build", None)
    assert "--target ggml" in config.build[-1]
    assert not (project.root / "gate_suite.py").exists()
    assert "placeholder" not in message
    assert "--ggml build" not in step(project, "Test the kernels")
    project.write("gate_suite.py", "mine")
    assert init(project, force=True) == snapshot


def test_a_ggml_tree_whose_settings_name_no_build_needs_the_option(project):
    fill(project, PROJECTS["ggml"] | {"gate.toml": "timeout_s = 5"})

    assert "gate run --ggml build" in init(project)
    assert "--ggml build --json" in step(project, "Test the kernels")
    assert not (project.root / "gate_suite.py").exists()


def test_a_large_project_gets_a_short_suite_with_each_backend_in_it(project, snapshot):
    fill(project, {f"k{number}/rows.cu": CUDA for number in range(30)} | {"z.comp": SHADER})

    init(project)

    text = (project.root / "gate_suite.py").read_text()
    assert text == snapshot
    accept_suggestions(project.root / "gate_suite.py")
    assert len(declared_in(project.root / "gate_suite.py")) == 1 + 8


@pytest.mark.parametrize("name", AWKWARD_NAMES)
def test_names_from_the_project_stay_text(project, name):
    project.git("init", "--quiet")
    root = project.root / f"in {name}."
    fill(project, {f"{root.name}/{name}.cu": CUDA, f"{root.name}/{name}.metal": "kernel"})

    write_starter(root, force=False)

    suite = root / "gate_suite.py"
    assert len(ast.parse(suite.read_text()).body) == 4  # a docstring, two imports and the placeholder
    assert tomllib.loads((root / "gate.toml").read_text()) == {"suite": "gate_suite.py", "timeout_s": 20}
    folder = workflow_of(project)["env"]["PROJECT"]
    assert folder == root.name.replace("${{", "${{ '${{' }}")
    accept_suggestions(suite)
    assert [kernel.source for kernel in declared_in(suite)] == [None, str(root / f"{name}.cu"), None]


@pytest.mark.slow
def test_a_file_is_overwritten_only_by_force(project, snapshot):
    suite = project.write("gate_suite.py", "mine")

    message = init(project)
    assert suite.read_text() == "mine"
    assert message == snapshot

    again = project.gate("init")
    assert again.code == 2, again
    assert "--force" in again.err
    assert suite.read_text() == "mine"

    assert project.gate("init", "--force").code == 0
    assert PLACEHOLDER in suite.read_text()


def test_a_project_with_a_suite_of_its_own_gets_no_placeholder(project):
    fill(project, {"gate.toml": 'suite = "mine.py"', "mine.py": ""})

    init(project)

    assert not (project.root / "gate_suite.py").exists()
    assert (project.root / WORKFLOW).exists()


def test_a_start_below_the_top_of_the_repository_is_pointed_out(project, snapshot):
    project.git("init", "--quiet")
    source = project.write("src/lib.rs", "")

    assert init(project) == snapshot(name="at the top")
    assert write_starter(source.parent, force=False) == snapshot(name="below it")


def test_a_link_is_never_written_through(project):
    elsewhere = project.root.parent / "elsewhere"
    suite = project.root / "gate_suite.py"
    suite.symlink_to(elsewhere)

    init(project)
    assert suite.is_symlink()

    init(project, force=True)
    assert PLACEHOLDER in suite.read_text()
    assert not elsewhere.exists()


def test_unreadable_sources_are_passed_over(project):
    os.mkfifo(project.root / "pipe.cu")
    (project.root / "gone.comp").symlink_to("nowhere")
    (project.root / "loop").symlink_to(".")

    assert survey(project.root).sources == []


def test_a_file_that_cannot_be_written_is_named(project):
    project.write(".github", "a file")

    with pytest.raises(UsageError, match=r" \.github/workflows/gate\.yml: Not a directory"):
        init(project)
