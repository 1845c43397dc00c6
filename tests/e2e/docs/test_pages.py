"""Every command, setting, suite and link in the pages is checked by the code that would really read it."""

import json
import os
import re
import runpy
import tomllib
from unittest import mock
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
import yaml

import gate
from gate.engine.api.kernel import collecting
from gate.runners import backends
from gate.runners.agent.config import RunnerConfig, read_runner_config
from gate.runners.config.load import parse_config
from gate.runners.config.schema import Config
from tests.e2e.docs import parsing
from tests.e2e.docs.pages import EVERY_PAGE, SHELLS, Page
from tests.support import toolchains

RUN_IN_TEST_COMMANDS = (*SHELLS, "csv", "jinja")
ONLY_SHOWN = ("text", "markdown", "rust", "glsl")  # output, diagrams, and a few lines of a user's own code
RUNNER_KEYS = RunnerConfig.model_fields.keys() - Config.model_fields.keys()


def load_toml(text, folder):
    """A piece of runner.toml gets the two keys that are required, and the files that it names."""
    if not RUNNER_KEYS & (keys := tomllib.loads(text).keys()):
        return parse_config(text)
    if "server" not in keys:
        text = f'server = "https://gate.example.org"\n{text}'
    if "repository" not in keys:
        text += '\n[[repository]]\nname = "team/kernels"'
    (path := folder / "runner.toml").write_text(text)
    with mock.patch.object(os, "access", return_value=True):
        return read_runner_config(path)


def load_python(text, folder):
    """A piece of a suite gets its imports, a format's two functions and the sources that it names."""
    if "import torch" in text:
        toolchains.torch()
    for name in re.findall(r'source="([^"]+)"', text):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    (path := folder / "gate_suite.py").write_text(text)
    # No build here has a fork's types, so only the arguments of that call are checked.
    with collecting() as suite, mock.patch("gate.ggml.declare", autospec=True) as declare:
        runpy.run_path(str(path), {"gate": gate, "np": np, "decode": mock.Mock(), "encode": mock.Mock()})
    assert suite.kernels or declare.called, "it declares no kernel"
    for declared in suite.kernels.values():
        backends.check(declared.kernel)


LOADERS = {
    "toml": load_toml,
    "python": load_python,
    "json": lambda text, _: json.loads(text),
    "yaml": lambda text, _: yaml.safe_load(text),
}


def check_block(block, folder):
    if block.language not in (*RUN_IN_TEST_COMMANDS, *ONLY_SHOWN):
        assert block.language in LOADERS, (
            f"nothing checks a block marked {block.language!r}: mark commands as sh and output as text, "
            "or add the language to LOADERS in tests/e2e/docs/test_pages.py"
        )
        LOADERS[block.language](block.text, folder)


def check_link(link, page):
    if (parts := urlsplit(link.text)).scheme:
        return
    target = page.path.parent / unquote(parts.path) if parts.path else page.path
    assert target.exists(), "there is no such file"
    if parts.fragment and target.suffix == ".md":
        assert unquote(parts.fragment) in Page(target).anchors(), "that page has no such heading"


def faults_of(page, folder):
    exported = {}
    checks = [
        (page.blocks(), lambda block: check_block(block, folder)),
        (page.commands(), lambda command: parsing.check_command(command.text, exported)),
        (page.spans(), lambda span: parsing.check_span(span.text)),
        (page.links(), lambda link: check_link(link, page)),
    ]
    for snippets, check in checks:
        for snippet in snippets:
            try:
                check(snippet)
            except Exception as error:
                yield f"{snippet.place}: {snippet.text.splitlines()[0]}: {error}"


@pytest.mark.slow
def with_marks(page):
    return pytest.param(
        page, id=page.name, marks=[pytest.mark.torch] if "import torch" in page.path.read_text() else []
    )


@pytest.mark.parametrize("page", list(map(with_marks, EVERY_PAGE)))
def test_commands_parse_and_settings_load_and_links_lead_somewhere(page, tmp_path):
    assert not (faults := list(faults_of(page, tmp_path))), "\n".join(faults)


@pytest.mark.parametrize(
    ("right", "slip", "wrong"),
    [
        ("`gate run --json`", "json", "jsn"),
        ("`gate devices`", "devices", "devices cuda"),
        ("| a |\n|-|\n| `gate token create\\|list [--db URL]` |", "list", "show"),
        ("`/gate bisect [CARD] [--good REV]`", "good", "old"),
        ("`python benchmarks/verdicts.py --prs N`", "prs", "pulls"),
        ("`make lint`", "lint", "fluff"),
        ('`pip install ".[server]"`', "server", "service"),
        ("```sh\ngate compare main HEAD\n```", " HEAD", ""),
        ("```sh\nsudo -u gate A=1 /opt/bin/gate run \\\n  --seed 1 > log 2>&1\n```", "seed 1", "seed x"),
        ("```console\n$ true | gate import -\ngate says so\n```", "import", "export"),
        ("```sh\ncp examples/deployment/Caddyfile /etc\n```", "Caddyfile", "Caddy"),
        ("```toml\n[compare]\ncards = 3\n```", "cards", "card"),
        ('```toml\n[[slot]]\nname = "a"\n```', "name", "label"),
        ('```python\n@gate.kernel(op="silu", backend="cpu")\ndef f(case, x, out): ...\n```', "silu", "slu"),
        ("```text\ngate run\n```", "text", ""),
        ("[a](page.md)", "page", "other"),
        ("## Options of `gate run`\n[a](#options-of-gate-run)", "Options", "Flags"),
    ],
)
def test_a_slip_in_a_page_is_caught(tmp_path, right, slip, wrong):
    (path := tmp_path / "page.md").write_text(right)
    assert list(faults_of(Page(path), tmp_path)) == []

    path.write_text(right.replace(slip, wrong))
    assert len(list(faults_of(Page(path), tmp_path))) == 1
