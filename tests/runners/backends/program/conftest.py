import subprocess
from pathlib import Path

import pytest

from tests.support import toolchains


@pytest.fixture(scope="session")
def fake(tmp_path_factory):
    """The path of fake.c's program."""
    program = tmp_path_factory.mktemp("fake") / "fake"
    source = Path(__file__).with_name("fake.c")
    subprocess.run([toolchains.program("cc"), "-o", program, source, "-lm"], check=True)
    return str(program)
