"""Running the command in a process forked from one that has its modules loaded.

Importing them takes about two seconds, and the tests run gate several hundred times.
`Project.start` still starts a whole new Python.
"""

import gc
import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

MODULES = [
    *("alembic.command", "sqlalchemy.dialects.sqlite", "pydantic.main", "pydantic.fields", "jinja2", "typer"),
    *("rich.progress", "rich.status", "hypothesis.strategies", "numpy.random", "scipy.special", "gguf"),
    *("psutil", "pynvml", "ml_dtypes", "tests.support.forked"),
    *("gate.cli", "gate.runners.compare.compare", "gate.runners.job", "gate.db.queries", "gate.db.runs"),
    *("gate.reports.progress", "gate.reports.run", "gate.reports.comparison", "gate.runners.run.run"),
]
INSTALLED_CARDS = "TEST_INSTALLED_CARDS"  # names, with commas, that take the place of this machine's cards
_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload(MODULES)


def gate(arguments, *, cwd, env, timeout_s):
    """The exit code, the standard output and the standard error."""
    with tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("out", "err")]
        process = _server.Process(target=_main, args=(arguments, cwd, env, streams))
        process.start()
        process.join(timeout_s)
        if process.exitcode is None:
            process.kill()
            raise TimeoutError(arguments)
        return process.exitcode, *(path.read_text() for path in streams)


def _install(names):
    from gate.engine.hardware.devices import Device
    from gate.runners.system import hardware

    hardware.installed = lambda: tuple(Device("", 0, name, "gpu", 0, 0) for name in names)


def _main(arguments, cwd, env, streams):
    gc.freeze()  # Hypothesis collects garbage once, which would copy every page of the server
    for number, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    if names := env.get(INSTALLED_CARDS):
        _install(names.split(","))
    sys.argv[1:] = arguments
    runpy.run_module("gate", run_name="__main__")
