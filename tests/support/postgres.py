"""A private PostgreSQL server on a Unix socket, for tests and benchmarks."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path


def programs():
    """The folder of initdb and pg_ctl, which Debian keeps off the PATH."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    found = debian[-1] if debian else shutil.which("initdb")
    return found and Path(found).resolve().parent


def _run(folder, program, *arguments):
    # PostgreSQL refuses to run as root.
    owner = {"user": "nobody", "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}
    if owner:
        shutil.chown(folder, "nobody")
    command = [programs() / program, "--pgdata", folder / "data", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, **owner)
    assert done.returncode == 0, done.stdout + done.stderr


def start(folder, *settings):
    if not (folder / "data").exists():
        _run(
            folder, "initdb", "--no-sync", "--auth=trust", "--username=gate", "--encoding=UTF8", "--locale=C"
        )
    options = " ".join(["-c listen_addresses=''", f"-k '{folder}' -p 5432", *(f"-c {s}" for s in settings)])
    _run(folder, "pg_ctl", "--log", folder / "log", "--wait", "--options", options, "start")


@contextmanager
def server(folder, *settings):
    """Yield a URL with {} for a database's name. Data that is already in the folder is kept."""
    start(folder, *settings)
    try:
        yield f"postgresql://gate@/{{}}?host={folder}&port=5432"
    finally:
        _run(folder, "pg_ctl", "--mode=fast", "--wait", "stop")
