"""What a change can affect."""

import pytest

from gate.engine.errors import UsageError
from gate.engine.gating.scope import Affected, Scope
from gate.runners.checkout.changed_files import scope_of
from gate.runners.config.load import parse_config

RULES = """
[[affects]]
paths = ["src/cuda/**"]
backends = "ggml-cuda"

[[affects]]
paths = ["src/*/rope.*"]
tests = "rope"

[[affects]]
paths = ["web/**"]
nothing = true

[[affects]]
paths = ["prompts/*.md"]

[[test]]
name = "unit"
command = "pytest"
format = "junit"
"""
CUDA, ROPE = Affected(["ggml-cuda"]), Affected([], "rope")


def scope(project, *changed, rules=RULES, **existing):
    for name, text in existing.items():
        project.write(name, text)
    base = project.commit()
    for name in changed:
        project.write(name, "changed")
    return scope_of(project.root, base, project.commit(), parse_config(rules))


@pytest.mark.parametrize(
    ("changed", "parts"),
    [
        (["README.md", "docs/a b/é.RST", "LICENSE-MIT", "docs/plot.png", "tests/README.md"], []),
        (["web/app.js", "README.md"], []),
        (["src/cuda/add.cu", "docs/add.md"], [CUDA]),
        (["src/cuda/rope.cu"], [CUDA, ROPE]),
        (["src/cpu/rope.c", "web/app.js"], [ROPE]),
    ],
)
def test_documents_and_mapped_files_narrow_the_scope(project, changed, parts):
    assert scope(project, *changed) == Scope(parts)


@pytest.mark.parametrize(
    "file",
    [
        *("CMakeLists.txt", "requirements.txt", "docs/conf.py", "src/common.h", "texture.png", "gate.toml"),
        *(
            "tests/golden.md",
            "benches/input.md",
            "prompts/system.md",
            "gate_suite.py",
            "README.py",
            "pkg/prompt.md",
        ),
    ],
)
def test_any_other_file_can_affect_everything(project, file):
    assert scope(project, file, "README.md", "src/cuda/add.cu").is_everything


@pytest.mark.parametrize(
    "user",
    [
        {"src/lib.rs": '#![doc = include_str!("../README.md")]'},
        {"src/lib.rs": 'include_str!(\n"../README.md"\n)'},
        {"src/lib.rs": 'include_str!(concat!("../", env!("CARGO_PKG_README")))'},
        {"tests/test_readme.py": 'Path("README.md").read_text()'},
        {"gate.toml": 'command = "python check.py README.md"'},
        {"tests/test_docs.py": 'Path().glob("*.md")'},
        {"Makefile": "version.c: README.md"},
        {"pytest.ini": "addopts = --doctest-glob=*.md"},
        {"CMakeLists.txt": "file(STRINGS README.md version)"},
        {"Makefile": "k.c:\n\t./gen.sh", "gen.sh": "perl tools/table", "tools/table": 'glob("*.md")'},
        {"gate_suite.py": "from pkg.k import add", "pkg/k.py": 'open("README.md")'},
        {"gate.toml": 'build = ["python -m gen"]', "gen/__main__.py": 'open("README.md")'},
    ],
)
def test_a_document_that_is_compiled_or_tested_is_code(project, user):
    assert scope(project, "README.md", **user).is_everything


def test_any_code_may_read_a_particular_document_or_need_a_deleted_one(project):
    assert scope(project, "table.md", **{"k.py": 'open("table.md")', "README.md": ""}).is_everything
    project.write("pyproject.toml", 'readme = "README.md"')
    base = project.commit()
    project.git("rm", "README.md")
    assert scope_of(project.root, base, project.commit(), parse_config("")).is_everything


@pytest.mark.parametrize(
    ("file", "code"),
    [
        ("k.py", 'open(f"{name}.md")'),
        ("k.py", "open(name + '.md')"),
        ("k.py", 'Path("docs").iterdir()'),
        ("k.c", 'snprintf(path, 99, "%s.md", name);'),
        ("k.c", '*file = fopen("docs/table.md", "r");'),
        ("k.cpp", 'for (auto &file : directory_iterator("docs")) {}'),
        ("k.rs", 'path.with_extension("md")'),
        ("k.rs", 'read_dir("../docs")'),
        ("k.sh", "cat $name.md"),
        ("k.sh", "cat docs/*"),
        ("k.sh", "find docs -type f"),
        ("k.sh", "curl https://example.invalid/a; cat docs/table.md"),
    ],
)
def test_a_document_that_is_read_under_a_computed_name_is_code(project, file, code):
    assert scope(project, "docs/table.md", **{file: code}).is_everything


def test_a_script_that_nothing_calls_does_not_make_the_readme_code(project):
    files = {"Makefile": "# upload.py is for releases", "upload.py": 'open("README.md")'}
    assert scope(project, "README.md", **files) == Scope([])


def test_a_document_is_code_if_git_cannot_search_the_sources(project):
    project.write("k.py", 'open("table.md")')
    base = project.commit()
    project.write("table.md", "changed")
    head, blob = project.commit(), project.git("rev-parse", "HEAD:k.py").strip()
    (project.root / ".git/objects" / blob[:2] / blob[2:]).unlink()

    assert scope_of(project.root, base, head, parse_config("")).is_everything


def test_a_rule_can_leave_files_out(project):
    rules = '[[affects]]\npaths = ["web/**", "!web/*.wgsl"]\nnothing = true'

    assert scope(project, "web/app.js", rules=rules) == Scope([])
    assert scope(project, "web/add.wgsl", rules=rules).is_everything


def test_a_misspelt_rule_leaves_nothing_out(project):
    assert scope(project, "a.cu", rules='[[affects]]\npaths = "*.cu"\nbackends = "cdua"').is_everything


def test_a_document_that_is_only_mentioned_is_not(project):
    assert scope(project, "README.md", **{"src/a.c": "// see README.md"}) == Scope([])
    assert scope(
        project, "CHANGELOG.md", rules="", **{"tests/never_run.py": 'open("CHANGELOG.md")'}
    ) == Scope([])


def test_a_source_that_is_renamed_into_a_document_or_a_link_that_is_named_like_one_counts(project):
    project.write("a.c", "int a;")
    first = project.commit()
    project.git("mv", "a.c", "a.md")
    second = project.commit()
    (project.root / "b.md").symlink_to("a.md")

    assert scope_of(project.root, first, second, parse_config("")).is_everything
    assert scope_of(project.root, second, project.commit(), parse_config("")).is_everything


def test_no_rule_covers_the_settings_or_splits_a_ratio(project):
    ratio = '[[ratio]]\nname = "r"\ncell = "a"\nto = "b"\nmax = 2.0\n'

    assert scope(project, "gate.toml", rules='[[affects]]\npaths = "**"\nnothing = true').is_everything
    assert scope(project, "src/cuda/add.cu", rules=RULES + ratio).is_everything
    assert scope(project).is_everything


def test_a_rule_that_contradicts_itself_is_refused():
    with pytest.raises(UsageError, match="no room for backends"):
        parse_config('[[affects]]\npaths = "a"\nnothing = true\nbackends = "cuda"')
