"""A binary that may be another commit's keeps a run from passing this one."""

import subprocess
import sys

import pytest

from tests.support.toolchains import new_mesa, with_glslc

PRINTS_A_RESULT = """
#include <stdio.h>
int main(void) { puts("<testsuite><testcase name='a'/></testsuite>"); }
"""
LOADS_A_LIBRARY = """
import ctypes, gate.kernels.cpu.declarations
ctypes.CDLL("out/libk.so")
"""
COMPILE = "mkdir -p out && cc main.c -o out/unit && cc -shared -fPIC main.c -o out/libk.so"


@pytest.mark.slow
@pytest.mark.parametrize("binary", ["out/unit", "out/libk.so"])
def test_a_binary_counts_for_the_commit_if_a_build_step_makes_it_or_git_has_it(project, binary):
    command = "[[test]]\nname = 'unit'\ncommand = 'A=1 ./out/unit'\nformat = 'junit'\n"
    build = f"mkdir -p out && cc main.c -o {binary}"
    if binary.endswith(".so"):
        command, build = "", f"{build} -shared -fPIC"
        project.write("gate_suite.py", LOADS_A_LIBRARY)
    project.write("main.c", PRINTS_A_RESULT)
    project.write(".gitignore", "/out")
    subprocess.run(build, shell=True, cwd=project.root, check=True)

    def run(settings, *options):
        project.write("gate.toml", f"{settings}\n{command}")
        project.git("add", "--all")
        project.git("commit", "--quiet", "--allow-empty", "--message=Configure")
        ran = project.run(*([] if command else ["-k", "silu"]), *options)
        assert ran.code == 0, ran
        return ran

    project.commit()
    by_hand = run("")
    assert by_hand.run["dirty"]
    assert f"no `build` step in gate.toml makes {binary}" in " ".join(by_hand.out.split())
    assert not run(f"build = '{build}'").run["dirty"]
    assert run(f"build = '{build}'", "--no-build").run["dirty"]
    assert not run("assets = 'out'").run["dirty"]
    project.git("add", "--force", binary)
    assert not run("").run["dirty"]


def commit_with_a_command(project, command, *, format="junit"):
    project.write("gate.toml", f"[[test]]\nname = 'unit'\ncommand = '{command}'\nformat = '{format}'\n")
    project.write("results.xml", "<testsuite><testcase name='a'/></testsuite>")
    project.write("main.c", PRINTS_A_RESULT)
    project.write(".gitignore", "/out\n/target\n/Cargo.lock")
    project.commit()


def is_dirty(project, *options, env=None):
    ran = project.run(*options, env=env)
    assert ran.code == 0, ran
    return ran.run["dirty"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", ["uname > /dev/null && out/unit", "sh script.sh", f"{sys.executable} loads.py"], ids=range(3)
)
def test_it_does_not_matter_how_a_command_reaches_a_binary(project, command):
    project.write("script.sh", "cd out && ./unit")
    project.write("loads.py", "import ctypes; ctypes.CDLL('out/libk.so').main()")
    commit_with_a_command(project, command)
    subprocess.run(COMPILE, shell=True, cwd=project.root, check=True)

    assert is_dirty(project)


@pytest.mark.slow
def test_a_command_may_build_what_it_runs_also_incrementally(project):
    project.write("Makefile", "out/unit: main.c\n\tmkdir -p out && cc main.c -o out/unit\n")
    commit_with_a_command(project, "make -s && out/unit")

    assert [is_dirty(project), is_dirty(project)] == [False, False]

    commit_with_a_command(project, "out/unit")
    assert is_dirty(project)


@pytest.mark.slow
def test_cargo_renews_what_was_built_by_hand(project):
    project.write("Cargo.toml", "[package]\nname = 'k'\nversion = '0.1.0'\n")
    project.write("src/lib.rs", "#[test] fn a() {}")
    commit_with_a_command(project, "cargo test --lib --target-dir target", format="cargo")
    subprocess.run("cargo test --lib --target-dir target", shell=True, cwd=project.root, check=True)

    assert not is_dirty(project)

    commit_with_a_command(project, "target/debug/deps/k-????????????????", format="cargo")
    assert is_dirty(project)


LOADS_AT_EACH_CALL = """
import ctypes, gate

def twice(x):
    ctypes.CDLL("out/libk.so")
    return 2 * x

gate.check(twice, reference=lambda x: 2 * x, backend="cpu", inputs={"x": ["n"]}, dims={"n": 8}, dtypes="f32")
"""


@pytest.mark.slow
def test_a_callable_may_load_a_library_only_when_it_is_called(project):
    project.write("gate_suite.py", LOADS_AT_EACH_CALL)
    project.write("main.c", PRINTS_A_RESULT)
    project.write(".gitignore", "/out")
    project.commit()
    subprocess.run(COMPILE, shell=True, cwd=project.root, check=True)

    assert is_dirty(project)


@pytest.mark.vulkan
def test_a_suite_of_shaders_uses_no_other_binary(project):
    project.write("gate_suite.py", "import gate.kernels.vulkan.declarations\n")
    project.commit()
    project.write("old.o", "")

    assert not is_dirty(project, "-k", "silu", env=new_mesa() | with_glslc())
