"""The code and the device on which a saved case failed, and how those of a replay differ."""

from importlib.metadata import version

from gate.engine.devices import Device
from gate.engine.records import Code
from gate.engine.saved import FailureEnvironment
from gate.runners import stacks
from gate.runners.git import git
from gate.runners.project import Project
from gate.runners.suites import BUNDLED


def code_of(project: Project, suite: str) -> Code:
    """The project's commit says nothing of gate's own kernels."""
    return Code() if suite == BUNDLED else project.describe_code({project.portable_name(suite): ""})


def circumstances(code: Code, suite: str, device: Device) -> FailureEnvironment:
    """The card is named as the device names itself, since a replay has no --card."""
    stack = stacks.identify(device).stack
    return FailureEnvironment(
        commit=code.commit or "",
        dirty=code.dirty,
        changes=code.changes,
        library=f"gate {version('gpu-kernel-gate')}" if suite == BUNDLED else device.library,
        card=stack.label,
        driver=stack.driver,
        compiler=stack.compiler,
    )


def where_it_failed(then: FailureEnvironment | None) -> str:
    if then is None:
        return "The file does not say where it failed, so a pass here may show no fix."
    code = [f"at commit {_revision(then)}"] * bool(then.commit) + [f"in {then.library}"] * bool(then.library)
    return ", ".join([f"It failed on {then.card}", f"driver {then.driver}", *code]) + "."


def differences(then: FailureEnvironment, now: FailureEnvironment) -> list[str]:
    pairs = {
        "card": (then.card, now.card),
        "driver": (then.driver, now.driver),
        "compiler": (then.compiler, now.compiler),
        "library": (then.library, now.library),
        "commit": (_revision(then), _revision(now)),
    }
    found = [
        f"The {name} differs: {here or 'unknown'} here, {there} where it failed"
        for name, (there, here) in pairs.items()
        if there and there != here
    ]
    edited = then.commit and pairs["commit"][0] == pairs["commit"][1] and then.changes != now.changes
    return found + ["The uncommitted changes differ from those with which it failed"] * bool(edited)


def doubt_of_a_fix(then: FailureEnvironment, now: FailureEnvironment, project: Project) -> str | None:
    """Why a pass here need not mean that the fault is gone."""
    if (then.card, then.driver, then.compiler) != (now.card, now.driver, now.compiler):
        return "This pass shows no fix: replay it on the card, driver and compiler where it failed"
    if then.commit and git(project.root, "merge-base", "--is-ancestor", then.commit, "HEAD") is None:
        return (
            f"This pass may show no fix: commit {then.commit[:12]} is not in this checkout's history, "
            "so this code may never have had the fault"
        )
    if then == now and then.commit and not then.dirty:
        return "This pass may show no fix: it failed at this very commit, on this card and driver"
    return None


def _revision(one: FailureEnvironment) -> str:
    return one.commit[:12] + " with uncommitted changes" * bool(one.commit and one.dirty)
