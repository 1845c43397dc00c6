"""What the project publishes from its own run files."""

import re
import shutil

import pytest

from tests.support import toolchains

pytestmark = pytest.mark.slow

RESULTS = toolchains.REPOSITORY / "results"


def test_supported_gpus_is_what_the_smoke_runs_give_with_real_cards_apart(project):
    shutil.copy(toolchains.REPOSITORY / "SUPPORTED_GPUS.md", project.root)
    assert project.gate("import", *RESULTS.glob("*-smoke.json"), *RESULTS.glob("*-compile.json")).code == 0

    checked = project.gate("supported", "--check")

    assert checked.code == 0, f"`make supported` rewrites it: {checked}"
    cards, compiled, others = re.split(
        r"^## .*", (project.root / "SUPPORTED_GPUS.md").read_text(), flags=re.M
    )[1:]
    assert "H200" in cards
    assert ("gfx1100" in compiled, "gfx" in cards + others, "pass" in compiled) == (True, False, False)
    assert "llvmpipe" not in cards
    assert "CPU" not in cards
    assert "H200" not in others
    assert "llvmpipe (software device)" in others


def test_the_readmes_comment_is_quoted_from_a_real_comparison(project):
    quoted = re.findall(r"^> (.+)", (toolchains.REPOSITORY / "README.md").read_text(), flags=re.M)

    comment = project.gate("publish", "--dry-run", RESULTS / "h200-slower.json").out.splitlines()

    assert len(quoted) > 5
    assert [line for line in comment if line in quoted] == quoted
