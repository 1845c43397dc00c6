"""`gate run --ggml` on conda-forge's llama.cpp, and on builds put together from its libraries."""

import ctypes
import json
import re
import shutil
import subprocess

import pytest

from gate.runners.backends.ggml.library import Api
from tests.support import toolchains
from tests.support.suites import portable

pytestmark = pytest.mark.slow

CPU = ("--backend", "ggml-cpu")
SIMPLE_OPS = {name: name for name in ("rms_norm", "gelu", "silu")}
SIMPLE_OPS |= {"convert": "cpy", "softmax": "soft_max", "rope": "rope_ext", "attention": "flash_attn_ext"}


def link_libraries(folder):
    folder.mkdir(parents=True)
    for library in (toolchains.llama_cpp() / "lib").glob("libggml*"):
        (folder / library.name).symlink_to(library)
    return folder


def compile_library(path, source, *options):
    command = [toolchains.program("cc"), "-shared", "-fPIC", "-o", path, "-xc", "-", "-xnone", *options]
    subprocess.run(command, input=source, text=True, check=True)
    return path


@pytest.mark.ggml
def test_the_cpu_backend_passes_every_built_in_op(project):
    simple = " or ".join(f"/{op}/{function}[" for op, function in SIMPLE_OPS.items())
    sample = f"{simple} or /quantize/ or ((/matmul/ or /moe/ or /dequantize/) and Q4_1)"

    ran = project.run("--ggml", toolchains.llama_cpp(), *CPU, "-k", sample)

    assert ran.code == 0, ran
    assert set(ran.outcomes.values()) == {"pass"}
    assert len({result["op"] for result in ran.results.values()}) == 11
    assert min(result["cases"] for result in ran.results.values()) > 80
    (coverage,) = ran.run["op_coverage"]
    assert "MUL_MAT_ID" not in coverage["others"] and "ADD" in coverage["others"]
    (device,) = ran.run["devices"]
    assert device["stack"]["kind"] == "cpu"
    assert device["library"].startswith("ggml 0.12.0")
    assert "OPENMP" in device["stack"]["build_flags"]


@pytest.mark.ggml
def test_the_blas_backend_gets_shapes_that_it_takes(project):
    ran = project.run("--ggml", toolchains.llama_cpp(), "--backend", "ggml-blas", "-k", "Q8_0")

    assert ran.run["untested_types"] == []
    assert ran.outcomes == {"ggml-blas/matmul/mul_mat[Q8_0]": "pass"}, ran
    assert ran.results["ggml-blas/matmul/mul_mat[Q8_0]"]["declined"] == 0


@pytest.mark.parametrize("function", ["ggml_prec_set_acc", "ggml_flash_attn_ext_set_prec"])
def test_attention_gets_its_precision_through_the_function_of_either_version(tmp_path, function):
    library = compile_library(tmp_path / "ggml.so", f"void {function}(int *op, int to) {{ *op = to; }}")
    precision = ctypes.c_int()

    Api([ctypes.CDLL(library)]).prec_set_acc(ctypes.byref(precision), 10)

    assert precision.value == 10


@pytest.mark.ggml
def test_a_stray_write_inside_libggml_is_caught(project, tmp_path, snapshot):
    overrun = """
        #include <math.h>
        void ggml_vec_silu_f32(int n, float *y, const float *x) {
            for (int i = 0; i < n; i++) y[i] = x[i] / (1 + expf(-x[i]));
            if (n == 33) y[n] = 0;
        }
    """
    (project.root / toolchains.llama_cpp().name).mkdir()  # named like the build, and not it
    preload = {"LD_PRELOAD": str(compile_library(tmp_path / "overrun.so", overrun, "-lm"))}

    ran = project.run("--ggml", toolchains.llama_cpp(), *CPU, "-k", "/silu[", env=preload)

    assert ran.code == 1, ran
    failure = ran.results["ggml-cpu/silu/silu[F32]"]["failure"]
    assert (failure["kind"], failure["case"]["shape"]) == ("stray_write", {"rows": 1, "cols": 33})
    assert project.gate("replay", failure["file"], env=preload).code == 1
    absent = project.gate("replay", failure["file"], "--backend", "vulkan")
    assert absent.err == snapshot

    shutil.move(project.root / failure["file"], project.root / "sent.npz")
    unplaced = project.gate("replay", "sent.npz")
    assert unplaced.code == 2, unplaced
    assert "--ggml DIR" in unplaced.err
    project.write("gate.toml", f'ggml = "out"\nbuild = "ln -s {toolchains.llama_cpp()} out"')
    assert project.gate("replay", "sent.npz", env=preload).code == 1


@pytest.mark.ggml
def test_a_backend_without_a_device_is_no_answer_when_it_is_asked_for(project):
    ran = project.run("--ggml", toolchains.llama_cpp(), "--backend", "ggml-vulkan")

    assert (ran.code, ran.outcomes) == (3, {}), ran
    assert [entry["backend"] for entry in ran.run["untested"] if entry["required"]] == ["ggml-vulkan"]


@pytest.mark.ggml
def test_the_best_loadable_variant_runs_and_a_broken_backend_shows_as_not_run(project):
    folder = link_libraries(project.root / "build/bin")
    real = toolchains.llama_cpp() / "lib"
    for variant, score, registry in [("old", 1, "0"), ("best", 2, "ggml_backend_cpu_reg()"), ("new", 0, "0")]:
        source = f"""
            void *ggml_backend_cpu_reg(void);
            int ggml_backend_score(void) {{ return {score}; }}
            void *ggml_backend_init(void) {{ return {registry}; }}
        """
        linking = (real / "libggml-cpu.so", f"-Wl,-rpath,{real}")
        compile_library(folder / f"libggml-novel-{variant}.so", source, *linking)
    (folder / "libggml-cuda.so").write_text("no library")

    ran = project.run("--ggml", "build", "-k", "/silu[ and not cpu")

    assert ran.outcomes == {"ggml-novel/silu/silu[F32]": "pass"}, ran
    reasons = {entry["backend"]: entry["reason"] for entry in ran.run["untested"]}
    assert set(reasons) == {"ggml-cuda", "ggml-vulkan"}
    assert "libggml-cuda.so" in reasons["ggml-cuda"]


@pytest.mark.ggml
def test_a_build_that_borrows_a_backend_from_another_is_refused(project):
    folder = link_libraries(project.root / "build")
    for library in folder.glob("libggml-cpu*"):
        library.unlink()

    ran = project.run("--ggml", "build", "-k", "silu")

    assert ran.code == 2, ran
    assert "libggml-cpu" in ran.err


@pytest.mark.parametrize(
    "files", [[], ["README"], ["libggml.so"]], ids=["no folder", "no library", "bad library"]
)
def test_a_folder_without_a_usable_libggml_is_bad_usage(project, files, snapshot):
    for name in files:
        project.write(f"build/{name}", "text")

    ran = project.run("--ggml", "build")

    assert ran.code == 2, ran
    assert portable(project, ran.err) == snapshot


@pytest.mark.ggml
def test_the_example_builds_and_then_tests(project, tmp_path):
    toolchains.program("cmake")
    project.copy_example("llama-cpp")
    libraries = link_libraries(tmp_path / "libraries")
    project.write(  # in place of llama.cpp's own, which takes minutes
        "CMakeLists.txt",
        f"""
        cmake_minimum_required(VERSION 3.14)
        project(llama.cpp NONE)
        add_custom_target(ggml COMMAND ${{CMAKE_COMMAND}} -E create_symlink {libraries} bin)
        """,
    )

    ran = project.run(*CPU, "-k", "rope_ext")

    assert (ran.code, ran.outcomes) == (0, {"ggml-cpu/rope/rope_ext[F32]": "pass"}), ran


@pytest.mark.ggml
def test_a_run_is_its_commits_only_if_the_build_steps_made_its_libggml(project, tmp_path):
    installed, outside = toolchains.llama_cpp() / "lib", tmp_path / "libraries"
    outside.mkdir()
    for library in installed.glob("*.so*"):
        (outside / library.name).symlink_to(library)
    step = f"cp -a {outside} build && cp -a --remove-destination {installed}/libggml* build"
    project.write("gate.toml", f"ggml = 'build'\nbuild = '{step}'\n")
    project.write(".gitignore", "/build\n/older\n")
    project.commit()

    def run(*options):
        ran = project.run(*CPU, "-k", "rope_ext", *options)
        assert ran.code == 0, ran
        return ran.run

    built = run()
    shutil.copytree(project.root / "build", project.root / "older", symlinks=True)

    assert (built["dirty"], {name.partition("/")[0] for name in built["files"]}) == (False, {"build"})
    assert run("--no-build")["dirty"]
    assert run("--ggml", "older")["dirty"]
    assert "../libggml-base.so.0.12.0" in run("--ggml", outside)["dirty_files"]


@pytest.fixture
def own_types(project):
    (project.root / "build").symlink_to(toolchains.llama_cpp())
    source = (toolchains.REPOSITORY / "examples/llama-cpp/own_types.py").read_text()

    def run(*options, old="", new=""):
        project.write("gate_suite.py", source.replace(old, new))
        return project.run(*CPU, *options)

    return run


@pytest.mark.ggml
def test_a_forks_own_type_is_judged_by_the_suites_decoder(own_types):
    ran = own_types("-k", "[Q1_0] and not moe", old='("build")', new='("build", kv_cache="Q1_0")')

    assert (ran.code, set(ran.outcomes.values())) == (0, {"pass"}), ran
    assert {result["op"] for result in ran.results.values()} == {"dequantize", "matmul", "attention"}


@pytest.mark.ggml
def test_a_forks_type_that_disagrees_with_the_suite_fails(own_types):
    ran = own_types("-k", "mul_mat[Q1_0]", old='bitorder="little"', new='bitorder="big"')

    assert (ran.code, ran.outcomes) == (1, {"ggml-cpu/matmul/mul_mat[Q1_0]": "fail"}), ran


@pytest.mark.ggml
@pytest.mark.parametrize(
    ("old", "new"),
    [('"Q1_0"', '"Q1_9"'), ("block_bytes=18", "block_bytes=20"), ('("build")', '("build", kv_cache="Q1")')],
    ids=["name", "block size", "kv_cache"],
)
def test_a_format_that_the_build_lacks_is_bad_usage(own_types, old, new, snapshot):
    ran = own_types(old=old, new=new)

    assert ran.code == 2, ran
    assert re.sub(r"\.py:\d+", ".py:LINE", ran.err) == snapshot


@pytest.mark.ggml
def test_devices_lists_the_backends_of_a_build(project):
    project.write("gate.toml", 'ggml = "build"')
    unbuilt = project.gate("devices", "--json")
    assert unbuilt.code == 0, unbuilt
    assert "ggml" in json.loads(unbuilt.out)["unusable"]
    assert project.gate("devices", "--ggml", "build").code == 2

    link_libraries(project.root / "build/bin")
    listed = json.loads(project.gate("devices", "--json").out)

    assert {"cpu:0", "ggml-cpu:0"} <= {device["id"] for device in listed["devices"]}
    assert "ggml-vulkan" in listed["unusable"]
    assert "--ggml build" in project.gate("run", "build").err
