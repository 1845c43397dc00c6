"""Commands that are narrowed to some tests, run by the real programs."""

import subprocess

import pytest

from gate.runners.config.schema import TestCommand
from gate.runners.external.rerun import narrowed
from gate.runners.parsers.registry import TEST_FORMATS
from tests.support import toolchains


def narrow(command, *names, **keys):
    found = narrowed(TestCommand(name="t", command=command, format="junit", **keys), names)
    return found and found.command


def output_of(command, folder):
    return subprocess.run(
        command, shell=True, cwd=folder, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ).stdout


@pytest.mark.slow
def test_ctest_runs_only_the_named_test(project):
    toolchains.program("ctest")
    project.write(
        "CTestTestfile.cmake", 'add_test("a.b(1)" true)\nadd_test("axb1" true)\nadd_test("a.b(1)2" true)'
    )

    output_of(narrow("ctest --output-junit out.xml", "a.b(1)"), project.root)

    assert [row.name for row in TEST_FORMATS["junit"].read((project.root / "out.xml").read_text()).rows] == [
        "a.b(1)"
    ]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["cargo test --offline", "cargo test --offline -- --show-output"])
def test_cargo_runs_only_the_named_test(project, command):
    toolchains.program("cargo")
    project.write("Cargo.toml", '[package]\nname = "k"\nversion = "0.1.0"\n[lib]\ndoctest = false\n')
    project.write("src/lib.rs", "mod m { #[test] fn first() {} #[test] fn second() {} }")

    printed = output_of(narrow(command, "k::m::second"), project.root)

    assert [row.name.rpartition("::")[2] for row in TEST_FORMATS["cargo"].read(printed).rows] == ["second"]


def test_backend_ops_gets_the_parameters_of_each_case():
    command = narrow("build/bin/test-backend-ops -b CUDA0", "ADD(type=f16,ne=[1,2])")

    assert command == r"build/bin/test-backend-ops -b CUDA0 -p '^(type=f16,ne=\[1,2\])$'"


def test_a_template_gets_each_name_as_one_word(tmp_path):
    command = narrow("./all", "a b", "$(touch x)", rerun="printf '%s|' {tests}")

    assert output_of(command, tmp_path) == "a b|$(touch x)|"


@pytest.mark.parametrize(
    "command", ["./run-tests", "pytest | tee log", "make && pytest", "pytest # all", "cargo run"]
)
def test_any_other_command_runs_whole(command):
    assert narrow(command, "a") is None
