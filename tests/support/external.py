import shlex

import pytest

from gate.engine.case import PROFILES
from gate.engine.hardware.devices import Device
from gate.runners.config.project import Project
from gate.runners.external import run as external_run
from gate.runners.job import Job
from gate.runners.run.run import run_job
from gate.runners.system import hardware
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.backend import Limits
from gate.runners.worker.discovery import RouteDevices
from tests.support import toolchains

OUTPUTS = toolchains.REPOSITORY / "tests/data/outputs"
TURING = Device("", 0, "NVIDIA GeForce RTX 2080 Ti", "gpu", 0, 0, "u1", "sm_75", "NVIDIA", "615.71.09")


def sample(name):
    return (OUTPUTS / name).read_text()


def outcomes(run):
    return {result.test: result.outcome for result in run.results}


def cargo_log(*rows, printed=""):
    """One test binary's output. A row is "name" or "name ... verdict"."""
    rows = [row if " ... " in row else f"{row} ... ok" for row in rows]
    passed, failed, ignored = (
        sum(row.endswith(word) for row in rows) for word in ("ok", "FAILED", "ignored")
    )
    counts = f"{passed} passed; {failed} failed; {ignored} ignored; 0 measured; 0 filtered out"
    lines = [f"running {len(rows)} tests", printed, *(f"test {row}" for row in rows)]
    return "\n".join([*lines, f"test result: {'FAILED' if failed else 'ok'}. {counts}\n"])


class Silent:
    def note(self, message):
        pass


class Commands:
    """A project that gate runs in this process, on a machine with the cards that a test gives it."""

    def __init__(self, root):
        self.root, self.context = root, WorkerContext(root)
        self.cards, self.vulkan = [TURING], []

    def run(self, config, **options):
        (self.root / "gate.toml").write_text(config)
        job = Job(
            project=Project.containing(self.root),
            suite=None,
            profile=PROFILES["smoke"],
            limits=Limits(20, 20),
            build=True,
            commands=True,
            **options,
        )
        return run_job(job, self.context, Silent())

    def printing(self, output, keys="", *, format="cargo", then="true", stderr="", **options):
        (self.root / "output").write_text(output)
        command = f"printf %s {shlex.quote(stderr)} >&2; cat output; {then}"
        return self.run(
            f"[[test]]\nname='unit'\nformat='{format}'\ncommand='''{command} '''\n{keys}", **options
        )


@pytest.fixture
def commands(tmp_path, monkeypatch):
    project = Commands(tmp_path)
    monkeypatch.setattr(hardware, "installed", lambda: project.cards)
    monkeypatch.setattr(external_run, "probe", lambda route, _: RouteDevices(route, project.vulkan))
    return project


def summary(tests):
    return f"test result: ok. {len(tests)} passed; 0 failed; 0 ignored; 0 measured; 0 filtered out\n"


def successes(tests):
    captured = "".join(
        f"---- {name} stdout ----\n{printed}\n\n" for name, printed in tests.items() if printed
    )
    return f"\nsuccesses:\n\n{captured}\nsuccesses:\n" + "".join(f"    {name}\n" for name in tests)


def shown(**tests):
    rows = "".join(f"test {name} ... ok\n" for name in tests)
    return f"running {len(tests)} tests\n{rows}{successes(tests)}{summary(tests)}"


def junit(**tests):
    case = '<testcase name="{}"><system-out>running</system-out><system-err>{}</system-err></testcase>'
    return f"<testsuite>{''.join(case.format(*test) for test in tests.items())}</testsuite>"
