import subprocess
import time
from pathlib import Path

import psutil
import pytest

from tests import rigs


@pytest.fixture(scope="session")
def fake(tmp_path_factory):
    """The path of fake.c's program."""
    program = tmp_path_factory.mktemp("fake") / "fake"
    source = Path(__file__).with_name("fake.c")
    subprocess.run([rigs.program("cc"), "-o", program, source, "-lm"], check=True)
    return str(program)


def eventually(condition):
    for _ in range(6000):
        if found := condition():
            return found
        time.sleep(0.01)
    return False


def started_in(folder):
    """The ids that fake.c's processes have noted."""
    path = folder / "pids"
    return [int(line) for line in path.read_text().split()] if path.exists() else []


def have_ended(pids):
    def has_ended(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert pids
    return eventually(lambda: all(map(has_ended, pids)))
