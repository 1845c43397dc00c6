"""The manual's commands are run, in the order of their page."""

import re
from contextlib import ExitStack

import pytest

from tests.e2e.docs.pages import MANUAL, TUTORIAL, Page
from tests.e2e.docs.projects import PROJECTS, a_change, a_run_of_main
from tests.e2e.docs.reader import Reader, runnable

WITH_COMMANDS = [page for page in MANUAL if runnable(page) and page != TUTORIAL]


def blocks(language):
    return [pytest.param(block, id=block.place) for page in MANUAL for block in page.blocks(language)]


def on_any_machine(quoted):
    """A pattern for a line of output, with any CPU name, numbers and hashes."""
    parts = re.split(r"AMD EPYC CPU|[\da-f.]*\d[\da-f.]*", quoted)
    return re.compile(f"^{'.+'.join(map(re.escape, parts))}$", re.MULTILINE)


@pytest.mark.slow
def test_the_tutorial_works_as_written_in_an_empty_folder(project):
    reader = Reader(project.root, TUTORIAL)
    reader.programs |= {"git", "sed"}
    reader.write("../home/.gitconfig", "[user]\nname = Test\nemail = test@example.invalid")
    assert runnable(TUTORIAL) == TUTORIAL.commands()

    printed = reader.follow()

    quoted = [line for block in TUTORIAL.blocks("text") for line in block.text.splitlines()]
    assert [line for line in quoted if not on_any_machine(line).search(printed)] == [], printed


def test_each_prepared_project_belongs_to_a_page_with_commands():
    assert PROJECTS.keys() <= {page.name for page in WITH_COMMANDS}


@pytest.mark.vulkan
@pytest.mark.ggml
@pytest.mark.parametrize("page", WITH_COMMANDS, ids=lambda page: page.name)
def test_a_pages_commands_run(project, page):
    with ExitStack() as stack:
        PROJECTS.get(page.name, a_change)(reader := Reader(project.root, page), stack)
        reader.follow()


@pytest.mark.slow
@pytest.mark.parametrize("block", blocks("csv"))
def test_a_table_is_imported(project, block):
    ran = project.gate("import", project.write("table.csv", block.text))

    assert ran.code == 0, ran


@pytest.mark.slow
@pytest.mark.parametrize("block", blocks("jinja"))
def test_a_template_is_rendered(project, block):
    a_run_of_main(project, None)

    ran = project.gate("supported", "--output", "-", "--template", project.write("own.j2", block.text))

    assert ran.code == 0, ran
    assert block.text.partition("{")[0] in ran.out


@pytest.mark.parametrize(
    ("commands", "complaint"),
    [
        ("export A=1\nmkdir b$A\ncd b1\nls ../b1 && ls absent  # exits 2 if absent", "absent` should exit 0"),
        ("ls absent  # exits 2\nls  # exits 2", "`ls` should exit 2"),
        ("rm absent", "is not run. Prepare"),
        ("export GATE_DB=postgresql://db.invalid/gate", "names another host"),
    ],
)
def test_a_command_that_fails_or_is_neither_run_nor_listed_is_caught(project, tmp_path, commands, complaint):
    (path := tmp_path / "page.md").write_text(f"```sh\n{commands}\n```")

    with pytest.raises(AssertionError, match=complaint):
        Reader(project.root, Page(path)).follow()
