"""Running a project's build steps and test commands."""

from gate.engine.errors import UsageError
from gate.runners.jobs import Job, Observer, Part
from gate.runners.process import Workplace


def build(job: Job, workplace: Workplace, observer: Observer) -> Part:
    """Run the steps in order. The Part has a result only if one of them failed."""
    if job.project.config.build:
        raise UsageError("build steps are not supported yet")
    return Part()


def run_tests(job: Job, workplace: Workplace, observer: Observer) -> Part:
    if job.project.config.test:
        raise UsageError("[[test]] commands are not supported yet")
    return Part()
