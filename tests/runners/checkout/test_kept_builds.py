"""Builds that start from earlier ones, with real make and cc. The program prints what it was built from."""

import os
import subprocess
import time

import pytest

from gate.engine.case import SMOKE
from gate.runners.checkout.revision import Builder
from gate.runners.checkout.worktrees import scratch_for
from gate.runners.config.project import Project
from gate.runners.job import Job, Quiet
from gate.runners.system import cache, hardware
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.backend import Limits
from tests.support.project import Project as Folder

pytestmark = pytest.mark.slow

# It writes depfiles, but tracks neither headers nor flags, like many a hand-written one.
MAKEFILE = "prog: a.o b.o\n\tcc -o prog a.o b.o\n%.o: %.c\n\techo $< >> {log}; cc -MMD $(CFLAGS) -c $<\n"
MAIN = """
    #include <stdio.h>
    #include "value.h"
    #include "lib/value.h"
    #ifndef FLAG
    #define FLAG 0
    #endif
    int b(void);
    int main(void) { printf("%d %d %d %d", b(), HEADER, FLAG, LIBRARY); }
"""


@pytest.fixture
def built(project, tmp_path, monkeypatch):
    """Commits and builds. Gives the program's output, and the files that were compiled for it."""
    (log := tmp_path / "log").touch()
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    project.write("Makefile", MAKEFILE.format(log=log))
    project.write("gate.toml", 'build = ["make"]')
    project.write("a.c", MAIN)
    project.write("b.c", "int b(void) { return 1; }")
    project.write("value.h", "#define HEADER 1")
    library = Folder(project.root / "lib")
    library.write("value.h", "#define LIBRARY 1")
    library.commit()

    def build(commit=None):
        log.write_text("")
        job = Job(project=Project.containing(project.root), suite=None, profile=SMOKE, limits=Limits())
        commit, context = commit or project.commit(), WorkerContext(project.root)
        with scratch_for(project.root, fixed_path=True) as worktrees:
            builder = Builder(worktrees, context, Quiet(pytest.fail), project_cache=tmp_path / "kept")
            revision = builder.build(commit, "head", job, lambda job: job)
            if revision.failure:
                return "failed", sorted(log.read_text().split())
            printed = subprocess.check_output([revision.context.root / "prog"], text=True)
        return printed, sorted(log.read_text().split())

    assert build() == ("1 1 0 1", ["a.c", "b.c"])
    return build


def test_only_a_changed_source_is_compiled_again(project, built):
    assert built() == ("1 1 0 1", [])
    project.write("b.c", "int b(void) { return 2; }")
    project.write("README.md", "words")
    assert built() == ("2 1 0 1", ["b.c"])
    project.write("b.c", "int b(void) { return 1; }")
    assert built()[0] == "1 1 0 1"


def test_a_changed_header_flag_or_submodule_is_never_missed(project, built, monkeypatch):
    project.write("value.h", "#define HEADER 2")
    assert built() == ("1 2 0 1", ["a.c"])
    library = Folder(project.root / "lib")
    library.write("value.h", "#define LIBRARY 2")
    library.commit()
    assert built()[0] == "1 2 0 2"
    monkeypatch.setenv("CFLAGS", "-DFLAG=1")
    assert built()[0] == "1 2 1 2"
    project.write("gate.toml", 'build = ["make CFLAGS=-DFLAG=2"]')
    assert built()[0] == "1 2 2 2"


def test_a_new_compiler_or_driver_or_old_age_gives_a_clean_build(built, tmp_path, monkeypatch):
    (tools := tmp_path / "tools").mkdir()
    monkeypatch.setenv("PATH", f"{tools}:{os.environ['PATH']}")
    built()
    (tools / "nvcc").touch()
    assert built()[1] == ["a.c", "b.c"]
    monkeypatch.setattr(hardware, "installed", lambda: ("a card with another driver",))
    assert built()[1] == ["a.c", "b.c"]
    later = time.time() + cache.MAX_AGE_S + 60
    monkeypatch.setattr(time, "time", lambda: later)
    assert built()[1] == ["a.c", "b.c"]


def test_a_build_that_skips_a_changed_source_or_cannot_run_twice_starts_again(project, built):
    project.write("gate.toml", 'build = ["test -f prog || make"]')
    built()
    project.write("b.c", "int b(void) { return 2; }")
    assert built()[0] == "2 1 0 1"

    project.write("gate.toml", 'build = ["mkdir out && make"]')
    built()
    assert built()[0] == "2 1 0 1"


GENERATOR = '#include <stdio.h>\nint main(void) {{ puts("int b(void) {{ return {}; }}"); }}'
CMAKE = """
    cmake_minimum_required(VERSION 3.20)
    project(p C)
    add_executable(gen gen.c)
    add_custom_command(OUTPUT made.c COMMAND gen > made.c)
    add_executable(prog a.c made.c)
    set_target_properties(prog PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${{CMAKE_SOURCE_DIR}})
    set_property(TARGET prog PROPERTY RULE_LAUNCH_COMPILE "echo object >> {log};")
"""


@pytest.mark.parametrize("flags", ["", "-MMD"])
def test_a_source_that_another_includes_reaches_it_without_a_rule(project, built, flags):
    project.write("Makefile", f"prog: a.o b.o c.o\n\tcc -o prog $^\n%.o: %.c\n\tcc {flags} -c $<\n")
    project.write("b.c", '#include "c.c"\nint b(void) { return c; }')
    for value in (1, 2):
        project.write("c.c", f"static int c = {value};")
        assert built()[0] == f"{value} 1 0 1"


def test_cmake_keeps_its_objects_and_generates_again(project, built, tmp_path):
    project.write("CMakeLists.txt", CMAKE.format(log=tmp_path / "log"))
    project.write("gate.toml", 'build = ["cmake -B out", "cmake --build out"]')
    project.write("gen.c", GENERATOR.format(1))
    assert built() == ("1 1 0 1", ["object", "object"])
    project.write("gen.c", GENERATOR.format(2))
    assert built() == ("2 1 0 1", ["object"])
    project.write("value.h", "#define HEADER 3")
    assert built()[0] == "2 3 0 1"


@pytest.mark.parametrize(
    ("flags", "step"), [("$(shell cut -c3- flags.h)", "make"), ("", "make CFLAGS=$(cut -c3- flags.h)")]
)
def test_a_flag_that_is_computed_from_a_source_is_never_stale(project, built, flags, step):
    project.write("Makefile", f"CFLAGS = {flags}\n" + MAKEFILE.format(log=os.devnull))
    project.write("gate.toml", f'build = ["{step}"]')
    for value in (1, 2):
        project.write("flags.h", f"//-DFLAG={value}")
        assert built()[0] == f"1 1 {value} 1"


def test_git_finds_a_resumed_checkout_clean(project, built):
    project.write("gate.toml", 'build = ["git diff-index --quiet HEAD", "make"]')
    built()
    assert built(project.git("rev-parse", "HEAD").strip()) == ("1 1 0 1", [])


def test_a_deleted_or_broken_source_is_never_hidden_by_its_old_object(project, built):
    project.write("b.c", "not C")
    assert built()[0] == "failed"
    (project.root / "b.c").unlink()
    assert built()[0] == "failed"


def test_the_builds_that_were_used_longest_ago_make_room(project, built, tmp_path, monkeypatch):
    (first,) = (tmp_path / "kept/builds").iterdir()
    monkeypatch.setenv("GATE_CACHE_GB", str(2.5 * cache.size_of(first) / 1e9))
    for value in (2, 3, 4):
        project.write("value.h", f"#define HEADER {value}")
        built()

    assert len(list((tmp_path / "kept/builds").iterdir())) == 2
    assert built()[1] == []


@pytest.mark.parametrize(
    ("flags", "pragma"), [("-isystem vendor", ""), ("-Ivendor", "#pragma GCC system_header")]
)
def test_a_header_that_depfiles_leave_out_is_never_stale(project, built, flags, pragma):
    project.write("Makefile", f"CFLAGS = {flags}\n" + MAKEFILE.format(log=os.devnull))
    project.write("vendor/outer.h", f"{pragma}\n#include <inner.h>")
    project.write("b.c", "#include <outer.h>\nint b(void) { return INNER; }")
    for value in (1, 2):
        project.write("vendor/inner.h", f"#define INNER {value}")
        assert built()[0] == f"{value} 1 0 1"


def test_a_shader_that_the_assembler_embeds_is_never_stale(project, built):
    project.write("CMakeLists.txt", "project(p C)\nadd_executable(prog a.c b.c)")
    project.write("gate.toml", 'build = ["cmake .", "make"]')
    (project.root / "Makefile").unlink()
    embed = r'__asm__(".data; text: .incbin \"k.comp\"; .text"); extern char text;'
    project.write("b.c", f"{embed}\nint b(void) {{ return text - 48; }}")
    for value in (1, 2):
        project.write("k.comp", str(value))
        assert built()[0] == f"{value} 1 0 1"


def test_a_cargo_build_script_runs_again_whatever_it_says_that_it_reads(project, built):
    project.write("gate.toml", 'build = ["cargo build --offline", "cp target/debug/prog ."]')
    project.write("Cargo.toml", '[package]\nname = "prog"\nversion = "0.1.0"\nedition = "2021"')
    copy = 'std::fs::copy("k.rs", std::env::var("OUT_DIR").unwrap() + "/k.rs").unwrap();'
    project.write("build.rs", f'fn main() {{ println!("cargo:rerun-if-changed=build.rs"); {copy} }}')
    project.write("src/main.rs", 'fn main() { print!("{}", include!(concat!(env!("OUT_DIR"), "/k.rs"))); }')
    for value in "12":
        project.write("k.rs", value)
        assert built()[0] == value


def test_a_reworded_commit_does_not_keep_the_old_id(project, built):
    flags = "CFLAGS = -DFLAG=0x$(shell git rev-parse HEAD | cut -c-7)\n"
    project.write("Makefile", flags + MAKEFILE.format(log=os.devnull))
    for _ in range(2):
        assert int(built()[0].split()[2]) == int(project.git("rev-parse", "HEAD")[:7], 16)
