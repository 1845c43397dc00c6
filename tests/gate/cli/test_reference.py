import re

import typer.main

from gate.cli import app
from tests.support import toolchains


def commands(group, prefix=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


def test_the_reference_lists_each_commands_flags_and_no_others():
    page = (toolchains.REPOSITORY / "docs/commands.md").read_text()
    rows = [line.split(" | ", 1) for line in page.splitlines() if line.startswith("| `")]

    for name, command in commands(typer.main.get_command(app)):
        own = [first for first, _ in rows if first.startswith("| `-")] * (name == "run")
        own += [rest for first, rest in rows if f"`{name}`" in first]
        shown = [one for one in command.params if one.opts[0].startswith("-") and not one.hidden]
        flags = {(one.secondary_opts or one.opts)[0] for one in shown}
        assert set(re.findall(r"`(-[\w-]+)", " ".join(own))) == flags, name
