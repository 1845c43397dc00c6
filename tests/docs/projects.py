"""The project in which each page's commands run. A page with none of its own gets `a_change`."""

import shutil
from contextlib import ExitStack

from tests import rigs
from tests.docs.reader import Reader
from tests.pages import world
from tests.pages.conftest import serving

DATA = rigs.REPOSITORY / "tests/data"
SUITE = """
import os

import numpy as np

import gate


@gate.kernel(op="convert", backend="cpu", types=["F16"])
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


def project_of(*pages):
    def register(prepare):
        PROJECTS.update(dict.fromkeys(pages, prepare))
        return prepare

    return register


def a_change(reader: Reader, _: ExitStack):
    """A kernel that passes on main, and on a branch."""
    reader.write("gate_suite.py", SUITE)
    reader.write("gate.toml", "[compare]\nbench = false\n")  # a shared machine gives no verdict on speed
    reader.commit()
    reader.git("switch", "--quiet", "--create", "change")
    reader.commit()


@project_of("docs/github.md")
def a_run_file(reader, stack):
    a_change(reader, stack)
    assert reader.gate("compare", "main", "HEAD", "--json", "run.json").code == 0


@project_of("docs/supported.md")
def a_run_of_main(reader, _):
    reader.write("gate_suite.py", SUITE)
    reader.commit()
    assert reader.gate("run").code == 0


@project_of("docs/records.md")
def a_record_of_several_cards(reader, stack):
    a_run_of_main(reader, stack)
    assert reader.gate("import", DATA / "field-tests.csv", DATA / "field-benchmarks.csv").code == 0


@project_of("docs/importing.md")
def results_from_elsewhere(reader, _):
    shutil.copy(rigs.REPOSITORY / "results/h200-slower.json", reader.root / "run.json")
    shutil.copy(DATA / "field-tests.csv", reader.root / "tests.csv")
    shutil.copy(DATA / "field-benchmarks.csv", reader.root / "benchmarks.csv")
    shutil.copy(DATA / "outputs/cargo.plain.txt", reader.root / "cargo.log")


@project_of("docs/bisecting.md")
def a_fault_and_two_drivers(reader, _):
    """A commit makes the kernel wrong, unless the older of two real drivers is chosen."""
    old, new = (mesa["VK_DRIVER_FILES"] for mesa in (rigs.old_mesa(), rigs.new_mesa()))
    reader.stand_ins |= {"old.json": old, "new.json": new}
    reader.write("gate_suite.py", SUITE)
    reader.git("tag", "v1.2", reader.commit())
    reader.write(
        "gate_suite.py", SUITE.replace("= x", f"= x if os.getenv('VK_DRIVER_FILES') == {old!r} else -x")
    )
    reader.commit()
    assert reader.gate("import", DATA / "field-tests.csv").code == 0


def save_cases(reader):
    """A real failure's case, under each name that the page gives one."""
    reader.write("gate_suite.py", SUITE.replace("= x", "= -x"))
    assert reader.gate("run").code == 1
    (saved,) = reader.root.glob(".gate/cases/*.npz")
    for name in reader.named(".npz"):
        shutil.copy(saved, reader.write(name, ""))


@project_of("docs/failures.md")
def a_mended_kernel_and_its_saved_case(reader, _):
    save_cases(reader)
    shutil.copy(rigs.REPOSITORY / "examples/shader/to_f16.spv", reader.root)
    reader.write("gate_suite.py", SUITE + SHADER)
    reader.env |= rigs.new_mesa()


@project_of("docs/ggml.md")
def a_llama_cpp_build(reader, _):
    save_cases(reader)
    (reader.root / "build").symlink_to(rigs.llama_cpp())
    reader.env |= rigs.new_mesa()


@project_of("docs/kernels.md")
def a_cuda_kernel(reader, _):
    reader.copy_example("cuda")


@project_of("docs/pytest.md")
def a_pytest_project(reader, _):
    reader.copy_example("callable")
    suite = reader.root / "gate_suite.py"
    mended = suite.read_text().replace("case.cols - 255", "case.cols")
    small = "limits={'rows': gate.Limit(max=2), 'cols': gate.Limit(max=64), 'batch': gate.Limit(max=1)}"
    suite.write_text(mended.replace("types=", f"{small}, types="))
    reader.write("test_other.py", "def test_other(): ...")


@project_of("docs/runners.md")
def a_server_with_a_token(reader, stack):
    a_change(reader, stack)
    server = world.empty(reader.root.parent / "server.db")
    reader.stand_ins["https://gate.example.org"] = stack.enter_context(serving(server.app))
    (token := reader.root.parent / "token").write_text(server.tokens["runner"])
    reader.env["EDITOR"] = f"cp {token}"
