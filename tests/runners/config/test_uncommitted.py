"""Which working trees are their commit."""

import shutil

import pytest

from gate.runners.config.project import Project as Origin
from tests.support.project import Project

TOML = """
build = "sh build.sh > build.txt"
assets = "weights.bin"

[[test]]
name = "unit"
command = "sh check > out/junit.xml; cat fixture"
format = "junit"
result_file = "out/junit.xml"
"""
SOURCE = '#include "table.dat"\nchar *used[] = {"golden.npy", "weights.bin", "run.json", "trace.log"};'


def differing(project):
    code = Origin.containing(project.root).describe_code({})
    assert code.dirty == bool(code.dirty_files) == bool(code.changes)
    return code.dirty_files


@pytest.fixture
def committed(project):
    project.write("gate.toml", TOML)
    project.write("main.c", SOURCE)
    project.write("check", "echo '<testsuite><testcase name=\"a\"/></testsuite>'; echo x > by_test.py")
    project.write("fixture", "")
    project.write("build.sh", "mkdir -p out; echo $$ > version.h; [ ! -e impl.h ] || touch impl.h")
    project.commit()
    return project


def test_untracked_sources_count_and_other_files_do_not(committed):
    committed.git("config", "status.showUntrackedFiles", "no")
    committed.git("rm", "--quiet", "--cached", "fixture")
    committed.git("commit", "--quiet", "--message=Forget a file")
    others = ["notes.txt", "trace.log", "main.o", "build.txt", "weights.bin", "out/junit.xml"]
    generated = ["b/CMakeCache.txt", "b/gen/config.h", "env/pyvenv.cfg", "env/a.py", "CMakeFiles/id.c"]
    sources = ["data/golden.npy", "src/CMakeLists.txt", "src/impl.cuh", "table.dat", "tests/test_new.py"]
    for name in (*others, *generated, *sources):
        committed.write(name, "x")
    committed.write("tool", "#!/bin/sh")

    assert differing(committed) == sorted([*sources, "fixture", "tool"])


@pytest.mark.slow
def test_what_a_run_writes_dirties_neither_it_nor_the_next(committed):
    runs = [committed.gate("run", "--json", "run.json", "--junit", "all.xml") for _ in range(2)]
    runs.append(committed.run())

    assert [ran.code for ran in runs] == [0, 0, 0], runs[0]
    assert not runs[-1].run["dirty"]
    assert differing(committed) == []
    committed.write("version.h", "edited by hand")
    assert differing(committed) == ["version.h"]


@pytest.mark.slow
def test_a_forgotten_source_stays_one_though_the_build_touches_it(committed):
    committed.write("impl.h", "")

    first, second = committed.run(), committed.run()

    assert first.run["dirty_files"] == second.run["dirty_files"] == ["impl.h"]
    assert "impl.h" in first.out


def test_two_versions_of_an_untracked_source_are_told_apart(committed):
    digests = set()
    for text in ("one", "two"):
        committed.write("impl.h", text)
        digests.add(Origin.containing(committed.root).describe_code({}).changes)

    assert len(digests) == 2


def test_a_project_in_a_subfolder_covers_the_whole_repository(project):
    project.write("gpu/gate.toml", "")
    project.commit()
    project.write("include/impl.h", "")

    assert differing(Project(project.root / "gpu")) == ["include/impl.h"]


@pytest.mark.parametrize(
    "hiding",
    [
        ("update-index", "--assume-unchanged", "main.c"),
        ("update-index", "--skip-worktree", "main.c"),
        ("config", "diff.blind.textconv", "true"),
    ],
)
def test_an_edit_that_git_is_told_to_overlook_counts(committed, hiding):
    committed.write(".git/info/attributes", "main.c diff=blind")
    committed.git(*hiding)
    assert differing(committed) == []

    committed.write("main.c", "edited")
    assert differing(committed) == ["main.c"]

    (committed.root / "main.c").unlink()
    assert differing(committed) == ["main.c"]


def test_what_a_sparse_checkout_leaves_out_is_no_change(committed):
    committed.write("docs/page.py", "")
    committed.commit()
    committed.git("sparse-checkout", "set", "src")

    assert not (committed.root / "docs").exists()
    assert differing(committed) == []


@pytest.mark.slow
@pytest.mark.parametrize("ignore", ["all", "dirty"])
def test_a_changed_submodule_counts_however_it_is_configured(project, tmp_path, ignore):
    library, inner = Project(tmp_path / "library"), Project(tmp_path / "inner")
    inner.write("kernel.c", "")
    local = ("-c", "protocol.file.allow=always", "submodule", "--quiet")
    for outer, submodule in ((library, inner), (project, library)):
        submodule.commit()
        outer.write("README", "")
        outer.commit()
        outer.git(*local, "add", str(submodule.root), "sub")
        outer.git("config", "--file=.gitmodules", "submodule.sub.ignore", ignore)
    project.commit()
    project.git("config", "diff.ignoreSubmodules", ignore)
    assert differing(project) == ["sub/sub"]  # not initialised

    project.git(*local, "update", "--init", "--recursive")
    nested = Project(project.root / "sub/sub")
    nested.write("build.log", "")
    assert differing(project) == []

    nested.write("kernel.c", "edited")
    nested.write("new.h", "")
    assert differing(project) == ["sub/sub/kernel.c", "sub/sub/new.h"]

    nested.commit()
    assert differing(project) == ["sub/sub"]

    shutil.rmtree(project.root / "sub")
    assert differing(project) == ["sub"]


@pytest.mark.slow
def test_a_suite_that_imports_a_bundled_kernel_is_not_dirty(project):
    project.write("gate_suite.py", "import gate.kernels.cpu.declarations\n")
    project.commit()

    ran = project.run("-k", "silu")

    assert (ran.code, ran.run["dirty"], list(ran.run["files"])) == (0, False, ["gate_suite.py"]), ran


def test_binaries_are_found_though_ignored_but_not_in_environments_caches_or_data(committed, tmp_path):
    stale = ["b/k.o", "b/k.spv", "b/kernels", "b/libk.so.1", "linked/libk.so", "target/unit.so"]
    others = ["env/lib/libc++.so", ".cache/k.cubin", "b/_version.py", "b/model.gguf", "b/k.o.d", "data/x.so"]
    marks = [
        "env/conda-meta/history",
        "linked/CMakeCache.txt",
        "target/CACHEDIR.TAG",
        "target/.rustc_info.json",
    ]
    for link in ("linked", "data"):
        (tmp_path / link).mkdir()
        (committed.root / link).symlink_to(tmp_path / link)
    (tmp_path / "linked/loop").symlink_to(tmp_path / "linked")
    for name in (*stale, *others, *marks):
        committed.write(name, "\0")
    committed.write(".git/info/exclude", "/b")
    (committed.root / "b/kernels").chmod(0o755)
    sources = Origin.containing(committed.root).sources

    assert list(sources.binaries(trusts_cargo=False)) == stale
    assert list(sources.binaries(trusts_cargo=True)) == stale[:-1]
