"""The command line. Each command imports what it needs when it runs, so that `gate --help` stays quick."""

import atexit
import errno
import gc
import os
import sys

import typer

from gate.cli import admin, bisect, compare, import_, init, publish, report, run, runner, serve, site
from gate.engine.errors import InfrastructureError, Interrupted, UsageError
from gate.engine.text import masked

USAGE, NO_ANSWER = 2, 3
GC_THRESHOLD = 50_000  # at the default of 700, collecting takes a sixth of the time of a short command

app = typer.Typer(
    help="Test GPU kernels for wrong results and performance regressions, by card, driver and commit.",
    epilog="Exit codes: 0 passed, 1 a failure or regression, 2 bad usage or input, 3 no answer.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    init.init,
    run.run,
    run.replay,
    compare.compare,
    compare.calibrate,
    compare.drift,
    run.merge,
    run.compile,
    run.devices,
    report.report,
    publish.plan,
    publish.sandbox,
    publish.publish,
):
    app.command()(command)
app.command("import")(import_.import_)
app.command()(report.supported)
app.command()(site.site)
app.command()(runner.runner)
app.command()(runner.job)
app.add_typer(bisect.app, name="bisect")
app.command()(serve.serve)
app.add_typer(admin.tokens, name="token")
app.add_typer(admin.remote, name="remote")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"gate {version('gpu-kernel-gate')}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(
        False, "--version", callback=_show_version, is_eager=True, help="Show the version."
    ),
) -> None:
    pass


def main() -> None:
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)  # the last collection would walk every library for nothing
    try:
        app(prog_name="gate")
    except UsageError as error:
        _exit(str(error), USAGE)
    except Interrupted:
        _exit("interrupted before anything was tested", NO_ANSWER)
    except InfrastructureError as error:
        _exit(str(error), NO_ANSWER)
    except Exception as error:  # Python would exit 1, which says that a kernel failed
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            _exit(f"cannot write {error.filename or 'a file or the output'}: {error.strerror}", NO_ANSWER)
        if os.environ.get("GATE_DEBUG"):
            raise
        _exit(f"internal error, {type(error).__name__}: {error} (GATE_DEBUG=1 shows where)", NO_ANSWER)


def _exit(message: str, code: int) -> None:
    for stream, text in ((sys.stdout, ""), (sys.stderr, f"gate: {masked(message)}\n")):
        try:
            print(text, end="", file=stream, flush=True)
        except OSError:  # it goes to a full disk, and Python's own last flush would change the exit code
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(code)
