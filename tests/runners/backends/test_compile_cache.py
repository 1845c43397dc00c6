"""The cache of compiled kernels. A stale entry would be a false green."""

import os
import shutil
from functools import partial

import pytest

from gate.runners.backends import compile_cache
from gate.runners.backends.base import KernelFault
from gate.runners.backends.compile_cache import Untraceable, fingerprint
from gate.runners.backends.cuda import nvrtc
from gate.runners.backends.vulkan import shaders
from tests.support import toolchains

CUDA = '#include "inner/first.h"\nextern "C" __global__ void k(float* x) { x[0] = VALUE + EXTRA; }\n'
GLSL = """#version 450
#extension GL_GOOGLE_include_directive : require
#include "inner/first.h"
layout(binding = 0) buffer B { float x[]; };
void main() { x[0] = VALUE + EXTRA; }
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GATE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache/compiled"


@pytest.fixture(params=["cuda", "glsl"])
def build(request, project, monkeypatch):
    """Compiles with the real compiler, and counts how often that ran."""
    project.write("k.cu", CUDA)
    project.write("k.comp", GLSL)
    project.write("inner/first.h", '#include "second.h"\n')
    project.write("inner/second.h", "#define VALUE 1.0f\n")
    monkeypatch.setenv("PATH", toolchains.with_glslc()["PATH"])

    def compile_in(root=project.root, extra="0.0f"):
        if request.param == "glsl":
            return shaders.load_shader(root / "k.comp", [("EXTRA", extra)], ()).code
        return nvrtc.compile_source(
            root / "k.cu", "k", architecture="sm_80", defines=[("EXTRA", extra)], options=()
        ).cubin

    module, name = (shaders, "compile_glsl") if request.param == "glsl" else (nvrtc, "_compile")
    real, compile_in.calls = getattr(module, name), []
    monkeypatch.setattr(module, name, lambda *given: compile_in.calls.append(given) or real(*given))
    return compile_in


@pytest.mark.slow
def test_the_same_sources_compile_once_wherever_they_lie(build, project, tmp_path):
    first = build()
    shutil.copytree(project.root, tmp_path / "clone")

    assert build() == build(tmp_path / "clone") == first
    assert len(build.calls) == 1
    assert build(extra="2.0f") != first


@pytest.mark.slow
def test_a_nested_header_counts_even_with_its_size_and_time_unchanged(build, project):
    header = project.root / "inner/second.h"
    first, status = build(), header.stat()
    header.write_text("#define VALUE 3.0f\n")
    os.utime(header, ns=(status.st_atime_ns, status.st_mtime_ns))

    assert build() != first
    header.unlink()
    with pytest.raises(KernelFault, match=r"second\.h"):
        build()


@pytest.mark.slow
def test_a_damaged_entry_a_full_disk_or_no_cache_only_cost_a_compile(build, cache, monkeypatch, tmp_path):
    first = build()
    (entry,) = cache.iterdir()
    entry.write_bytes(entry.read_bytes()[:-8])
    assert build() == first
    for folder in ("off", "/dev/full/cache"):
        monkeypatch.setenv("GATE_CACHE_DIR", folder)
        assert build() == first
    assert len(build.calls) == 4

    monkeypatch.setenv(compile_cache.FOLDER_VARIABLE, str(tmp_path / "checkout.compiled"))
    assert build() == build() == first
    assert len(build.calls) == 5


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ('  #  include "lib/a.h"', []),
        ('#/* why\n */include /**/ "lib/a.h"', []),
        ('#inc\\\r\nlude "lib/a.h"', []),
        ('%:include "lib/a.h"', []),
        ('\ufeff#include"lib/a.h"', []),
        ('#if 0\n#include "lib/a.h"\n#endif', []),
        ('#if __has_include("lib/a.h")\n#endif', []),
        ('#include "link.h"', []),
        ("#include <a.h>", ["-Ilib", "-O3", "-DA=b/c"]),
        ("#include <a.h>", ["-I", "lib"]),
        ("#include <a.h>", ["--include-path=lib", "--use_fast_math"]),
        ("#include <theirs.h>", ["-Ilib"]),
    ],
)
def test_a_header_counts_however_it_is_reached(project, tmp_path, text, options):
    source = project.root / "k.cu"
    source.write_bytes(text.encode())
    project.write("lib/a.h", '#include "b.h"\n#include "a.h"')
    project.write("lib/b.h", "1")
    (project.root / "link.h").symlink_to("lib/a.h")
    (toolkit := tmp_path / "toolkit").mkdir()
    (toolkit / "theirs.h").write_text("#include NAMED_BY_MACRO\n#include <a.h>")
    taken = partial(fingerprint, source, options, start=project.root, toolkit=[toolkit])
    before = taken()

    project.write("lib/unrelated.h", "1")
    assert taken() == before
    project.write("lib/b.h", "2")
    assert taken() != before


def test_a_new_header_that_hides_another_counts(project):
    source = project.write("k.cu", '#include "a.h"')
    project.write("lib/a.h", "1")
    before = fingerprint(source, ["-Ilib"], start=project.root)
    project.write("a.h", "2")

    assert fingerprint(source, ["-Ilib"], start=project.root) != before


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (b"#include HEADER", []),
        (b'#include "lib\\a.h"', []),
        (b"char* when = __TIME__;", []),
        ('#include "a.h"'.encode("utf-16"), []),
        (b"", ["--pre-include=a.h"]),
        (b"", ["-include", "a.h"]),
        (b"", ["@flags"]),
        (b"", ["-Ione,two"]),
    ],
)
def test_what_cannot_be_traced_is_not_cached(project, content, options):
    (source := project.root / "k.cu").write_bytes(content)
    files = partial(fingerprint, source, options, start=project.root)

    with pytest.raises(Untraceable):
        files()
    assert [compile_cache.cached(source, (), files, lambda code=code: code) for code in (b"a", b"b")] == [
        b"a",
        b"b",
    ]


def test_a_file_saved_during_the_compile_is_not_cached(project):
    source = project.write("k.cu", "old")
    cached = partial(compile_cache.cached, source, (), partial(fingerprint, source, [], start=project.root))

    assert cached(lambda: source.write_text("new") and source.read_bytes()) == b"new"
    source.write_text("old")
    assert cached(source.read_bytes) == b"old"


def test_the_entries_that_were_used_longest_ago_make_room(project, cache, monkeypatch):
    monkeypatch.setattr(compile_cache, "MAX_BYTES", 250)
    cache.mkdir(parents=True)
    for age, name in enumerate(["a" * 64, "b" * 64, "c" * 64, "notes.txt"]):
        (cache / name).write_bytes(bytes(100))
        os.utime(cache / name, (1000 - age, 1000 - age))

    compile_cache.cached(project.write("k.cu", ""), (), lambda: "files", lambda: b"code")

    assert {"a" * 64, "b" * 64, "notes.txt"} <= {path.name for path in cache.iterdir()}
    assert not (cache / ("c" * 64)).exists()
