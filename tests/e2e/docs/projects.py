"""The project in which each page's commands run. A page with none of its own gets `a_change`.

Each function is given the page's Reader, and an ExitStack for what must end with the test.
"""

import shutil

from gate.engine.case import Case
from gate.engine.cases import saved
from gate.engine.cases.vectors import VectorFactory
from gate.engine.ops.registry import Catalog
from gate.runners.config.project import GGML
from tests.support import models, page_data, toolchains
from tests.support.pages import serving
from tests.support.records import run_of

DATA = toolchains.REPOSITORY / "tests/data"
SUITE = """
import os

import numpy as np

import gate


@gate.kernel(op="convert", backend="cpu", types=["F16"], limits={"cols": gate.Limit(max=64)})
def matvec_input(case, x, out):
    with np.errstate(over="ignore"):
        out[:] = x
"""
SHADER = """
@gate.kernel(
    op="convert",
    backend="vulkan",
    types=["F16"],
    needs=["shaderFloat16", "storageBuffer16BitAccess", "shaderRoundingModeRTEFloat16"],
    source="to_f16.spv",
)
def to_f16(case, x, out):
    return gate.Launch(grid=16, args=[x, out, case.cols])
"""
PROJECTS = {}


def project_of(page):
    def register(prepare):
        PROJECTS[page] = prepare
        return prepare

    return register


def a_change(reader, _):
    """A kernel that passes on main, and on a branch."""
    reader.write("gate_suite.py", SUITE)
    reader.write("gate.toml", "[compare]\nbench = false\n")  # a shared machine gives no verdict on speed
    reader.commit()
    reader.git("switch", "--quiet", "--create", "change")
    reader.commit()


def a_run_file(project):
    """Of a made-up card, at the tip of main."""
    project.write("gate_suite.py", SUITE)
    run = run_of({"silu": "pass"}, event="main", repository=project.root.name)
    return project.write("run.json", run.model_copy(update={"commit": project.commit()}).model_dump_json())


@project_of("docs/guides/github.md")
def a_run_to_publish(reader, _):
    a_run_file(reader)


@project_of("docs/guides/pages.md")
def a_run_of_main(reader, _):
    assert reader.gate("import", a_run_file(reader)).code == 0


@project_of("docs/guides/reports.md")
def a_record_of_several_cards(reader, _):
    tables = [DATA / "field-tests.csv", DATA / "field-benchmarks.csv"]
    assert reader.gate("import", a_run_file(reader), *tables).code == 0


@project_of("docs/guides/importing.md")
def results_from_elsewhere(reader, _):
    shutil.copy(toolchains.REPOSITORY / "results/h200-slower.json", reader.root / "run.json")
    shutil.copy(DATA / "field-tests.csv", reader.root / "tests.csv")
    shutil.copy(DATA / "field-benchmarks.csv", reader.root / "benchmarks.csv")
    shutil.copy(DATA / "outputs/cargo.plain.txt", reader.root / "cargo.log")


@project_of("docs/guides/drift.md")
def a_release_and_a_later_commit(reader, _):
    reader.write("figures", '{"name": "matvec", "value": 100, "unit": "tok/s"}')
    reader.write("gate.toml", '[[bench]]\nname = "matvec"\ncommand = "cat figures"\nformat = "jsonl"')
    reader.git("tag", "v1.2", reader.commit())
    reader.commit()


@project_of("docs/guides/bisecting.md")
def a_fault_and_two_drivers(reader, _):
    """A commit makes the kernel wrong, unless the older of two real drivers is chosen."""
    old, new = (mesa["VK_DRIVER_FILES"] for mesa in (toolchains.old_mesa(), toolchains.new_mesa()))
    reader.stand_ins |= {"old.json": old, "new.json": new}
    reader.write("gate_suite.py", SUITE)
    reader.git("tag", "v1.2", reader.commit())
    reader.write(
        "gate_suite.py", SUITE.replace("= x", f"= x if os.getenv('VK_DRIVER_FILES') == {old!r} else -x")
    )
    reader.commit()
    assert reader.gate("import", DATA / "field-tests.csv").code == 0


def save_cases(reader, case, **where):
    """Under each name that the page gives a saved case."""
    origin = saved.Origin(format=1, kind="wrong_value", cases=[case], **where)
    inputs = VectorFactory(Catalog(), case.op, case.type).of(case).inputs
    path = saved.save(reader.root.parent, saved.SavedCase(origin, [inputs]))
    for name in reader.named(".npz"):
        shutil.copy(path, reader.write(name, ""))


@project_of("docs/guides/failures.md")
def a_fixed_kernel_and_its_saved_case(reader, _):
    case = Case("convert", "F16", {"cols": 33})
    save_cases(reader, case, suite="gate_suite.py", kernel="matvec_input", backend="cpu")
    shutil.copy(toolchains.REPOSITORY / "examples/shader/to_f16.spv", reader.root)
    reader.write("gate_suite.py", SUITE + SHADER)
    reader.env |= toolchains.new_mesa()


@project_of("docs/guides/ggml.md")
def a_llama_cpp_build(reader, _):
    case = Case("matmul", "F32", {"rows": 2, "cols": 32, "batch": 1})
    save_cases(reader, case, suite=f"{GGML}:build", kernel="mul_mat", backend="ggml-cpu")
    (reader.root / "build").symlink_to(toolchains.llama_cpp())
    models.write_llama(reader.root / "model.gguf")


@project_of("docs/guides/other-hardware.md")
def a_cuda_kernel(reader, _):
    reader.copy_example("cuda")


@project_of("docs/guides/pytest.md")
def a_pytest_project(reader, _):
    reader.copy_example("callable")
    suite = reader.root / "gate_suite.py"
    fixed = suite.read_text().replace("case.cols - 255", "case.cols")
    small = "limits={'rows': gate.Limit(max=2), 'cols': gate.Limit(max=64), 'batch': gate.Limit(max=1)}"
    suite.write_text(fixed.replace("types=", f"{small}, types="))
    reader.write("test_other.py", "def test_other(): ...")
    reader.env["PYTEST_ADDOPTS"] = "-p no:hypothesispytest -p no:anyio -p no:benchmark"  # they slow its start


@project_of("docs/guides/runners.md")
def a_server_with_a_token(reader, stack):
    a_change(reader, stack)
    server = page_data.empty(reader.root.parent / "server.db")
    reader.stand_ins["https://gate.example.org"] = stack.enter_context(serving(server.app))
    reader.write(
        "../home/.gitconfig", f'[url "{reader.root}"]\ninsteadOf = https://github.com/team/kernels.git'
    )
    (token := reader.root.parent / "token").write_text(server.tokens["runner"])
    reader.env["EDITOR"] = f"cp {token}"
