import pytest

from gate.engine.errors import UsageError
from gate.engine.hardware.devices import Device
from gate.runners.run.plan import card_warning
from gate.runners.system import hardware, stacks

RTX, VAGUE, OTHER = "NVIDIA GeForce RTX 3090", "AMD Radeon Graphics", "Tesla T4"


def warning(monkeypatch, card, *names, installed=()):
    monkeypatch.setattr(
        hardware, "installed", lambda: [Device("", 0, name, "gpu", 0, 0) for name in installed]
    )
    devices = [Device("vulkan", index, name, "gpu", 0, 0) for index, name in enumerate(names)]
    return card_warning(card, [stacks.identify(device, card_name=card) for device in devices])


@pytest.mark.parametrize(
    ("card", "names"),
    [("rtx3090", [RTX]), ("Radeon 8060S", [OTHER, VAGUE]), ("V100", ["V100-SXM2-16GB"]), ("T4", [])],
)
def test_a_name_that_does_its_job_gets_no_warning(monkeypatch, card, names):
    assert warning(monkeypatch, card, *names) is None


def test_whoever_expects_a_choice_is_pointed_to_the_device(monkeypatch, snapshot):
    assert warning(monkeypatch, "RTX 3090", OTHER, RTX) == snapshot(name="among others")
    assert warning(monkeypatch, "RTX 3090", OTHER, installed=[RTX]) == snapshot(name="not reached")
    with pytest.raises(UsageError, match="'RTX 3090'"):
        warning(monkeypatch, "RTX 3090", OTHER, VAGUE)


@pytest.mark.slow
def test_a_card_that_is_not_here_is_refused_before_any_test(project):
    ran = project.run("-k", "silu", "--card", "Apple M1 Max")

    assert (ran.code, ran.run) == (2, None) and "--backend vulkan:1" in ran.err, ran


@pytest.mark.slow
@pytest.mark.parametrize(("inside", "code"), [("", 2), ("<failure/>", 1)])
def test_with_test_commands_it_is_refused_afterwards_and_hides_no_failure(project, inside, code):
    project.write("report.xml", f'<testsuite><testcase name="adds">{inside}</testcase></testsuite>')
    project.write("gate.toml", '[[test]]\nname = "unit"\ncommand = "cat report.xml"\nformat = "junit"')

    ran = project.run("--card", "Apple M1 Max")

    assert ran.code == code and "'Apple M1 Max'" in ran.err, ran
