"""Reading `/gate` commands from a comment."""

import pytest

from gate.checks import commands
from gate.checks.commands import BisectCommand, SlashCommand
from gate.engine.errors import UsageError
from tests.support.simulated_runner import AMPERE, TURING

SHA = "ab" * 20


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"Thanks!\r\n/Gate  OK\u00a0{SHA.upper()} \r\n", [SlashCommand("ok", SHA)]),
        (f'/gate accept {SHA} -k "matvec and Q4_0"', [SlashCommand("accept", SHA, "matvec and Q4_0")]),
        (
            "/gate rerun `RTX 2080 Ti`\n/gate rerun",
            [SlashCommand("rerun", text=TURING), SlashCommand("rerun")],
        ),
        (
            "/gate bisect RTX 3090 \u2014good=v1.2 -k \u201ca or b\u201d",
            [SlashCommand("bisect", bisection=BisectCommand(card=AMPERE, good="v1.2", selection="a or b"))],
        ),
        (f"Say /gate ok {SHA}\n> /gate rerun\n    /gate rerun\n/gateway", []),
        ("```\n/gate rerun\n```\n<!--\n/gate rerun\n-->", []),
    ],
)
def test_commands_are_read_as_people_type_them(body, expected):
    assert list(map(commands.parse, commands.lines(body))) == expected


@pytest.mark.parametrize(
    "line",
    [
        "rerurn",
        f"accept {SHA[:7]}",
        f"accept {SHA} a and",
        "bisect --good",
        "bisect --god x",
        "bisect --bad stranger:main",
        "bisect --bad a/../../b",
        "bisect 'V100",
    ],
)
def test_a_command_that_cannot_be_read_says_why(line, snapshot):
    with pytest.raises(UsageError) as raised:
        commands.parse(line)

    assert str(raised.value) == snapshot
