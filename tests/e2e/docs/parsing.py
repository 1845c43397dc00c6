"""Reading a command with its program's own parser, without carrying it out. Each check raises or asserts."""

import argparse
import os
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from contextlib import suppress
from itertools import product
from unittest import mock

import typer

from gate.checks import commands
from gate.cli import app
from tests.e2e.docs.pages import calls_in
from tests.support.toolchains import REPOSITORY

_GATE = typer.main.get_command(app)
_PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]


def check_command(command, exported):
    """A line of a shell block. `exported` gathers the variables that the page has set so far."""
    subprocess.run(["bash", "-n", "-c", command], check=True)
    for call in calls_in(command):
        exported.update(word.split("=", 1) for word in call if call[0] == "export" and "=" in word)
        with mock.patch.dict(os.environ, exported):
            _check_call(call, complete=True)


def check_span(text):
    """Inline code may only name a command, or be a synopsis such as `gate report [--format json|html]`."""
    if verb := re.fullmatch(r"/gate (\w+)", text):
        assert verb[1] in commands.VERBS, "there is no such command"
    elif text.startswith("/gate "):
        commands.parse(re.sub(r"\b(SHA|COMMIT)\b", "a" * 40, _without_brackets(text).removeprefix("/gate ")))
    elif re.match(r"gate [a-z-]", text):
        words = _without_brackets(text).split()
        for line in product(*([word] if word == "|" else word.split("|") for word in words)):
            _check_call(next(calls_in(" ".join(line))), complete=False)
    elif re.match(r"(python3?|make|pip install|bash) ", text):
        _check_call(next(calls_in(_without_brackets(text))), complete=False)


def _without_brackets(synopsis):
    """Those around what is optional. A test's id has brackets too, but no space before them."""
    return re.sub(r"(?<= )\[([^\[\]]*)\](\.\.\.)?", r"\1", synopsis)


def _check_call(call, *, complete):
    match call:
        case ["gate", *arguments]:
            _check_gate(_GATE, arguments, complete=complete)
        case ["python" | "python3", "-m", module, *arguments] if module.startswith("benchmarks."):
            _check_script(module.replace(".", "/") + ".py", arguments)
        case ["python" | "python3", script, *arguments] if script.startswith("benchmarks/"):
            _check_script(script, arguments)
        case ["make", *arguments]:
            subprocess.run(["make", "--dry-run", *arguments], cwd=REPOSITORY, check=True, capture_output=True)
        case ["pip" | "pipx", "install", *arguments]:
            _check_extras(arguments)
    for word in call:
        if re.match(r"(examples|results|\.ci)/", word) and call[0] != "gate":
            assert any(REPOSITORY.glob(word.rstrip("/"))), f"the repository has no {word}"


def _check_gate(command, arguments, *, complete):
    """Unless it is `complete`, arguments may be missing, and values may be placeholders."""
    if hasattr(command, "commands") and arguments and not arguments[0].startswith("-"):
        assert arguments[0] in command.commands, f"there is no command {arguments[0]}"
        _check_gate(command.commands[arguments[0]], arguments[1:], complete=complete)
    elif complete:
        with suppress(typer.Exit):  # as for --help
            command.make_context(command.name, list(arguments))
    else:
        context = typer.Context(command)
        with_value = [option for option in command.params if not getattr(option, "is_flag", True)]
        if arguments and any(arguments[-1] in option.opts for option in with_value):
            arguments = [*arguments, "VALUE"]
        _, left_over, _ = command.make_parser(context).parse_args(list(arguments))
        assert not left_over, f"it does not take {shlex.join(left_over)}"


class _Parsed(Exception):
    pass


def _check_script(name, arguments):
    """The script runs until it has read its arguments. One that has no parser is only looked for."""
    source = (script := REPOSITORY / name).read_text()
    if not re.search(r"parse_args\(|import main\b", source):
        assert "sys.argv" in source or not arguments, "it takes no arguments"
        return
    parse_args = argparse.ArgumentParser.parse_args

    def stop(parser, given=None):
        if any(re.fullmatch(r"[A-Z]+", word) for word in arguments):  # a placeholder fits no type
            for action in parser._actions:
                action.type = action.choices = None
        parser.error = mock.Mock(side_effect=_refuse)
        parse_args(parser, given)
        raise _Parsed

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", stop),
        mock.patch.multiple(sys, argv=[name, *arguments], path=[str(script.parent), *sys.path]),
        mock.patch.dict(os.environ),
        suppress(_Parsed),
    ):
        runpy.run_path(str(script), run_name="__main__")


def _refuse(message):
    raise ValueError(message)


def _check_extras(requirements):
    for named in re.findall(r"\[([\w,]+)\]", " ".join(requirements)):
        assert set(named.split(",")) <= set(_PROJECT["optional-dependencies"]), "there is no such extra"
