"""Waiting for other processes."""

import time

import psutil


def eventually(condition):
    for _ in range(6000):
        if value := condition():
            return value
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
