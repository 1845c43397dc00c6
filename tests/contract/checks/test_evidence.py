"""A passing pull request, with one piece of its evidence removed, cut short or corrupted, never passes.

The runs are real: a machine with only a CPU and one with lavapipe compare a project that has a kernel on
each, and a test command. Only the two benchmarks are made up, since a busy machine decides no real ones.
"""

import json
import uuid

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gate.engine.records import DeclaredPart, Run
from gate.engine.records.benchmark import Benchmark
from tests.contract.checks.scenarios import TABLE
from tests.support import toolchains
from tests.support.project import Project
from tests.support.simulated_runner import NAME

pytestmark = pytest.mark.slow

RUNNERS = ("cpu-box", "vulkan-box")
SILU = """

@gate.kernel(op="silu", backend="cpu")
def silu(case, x, out):
    import numpy as np

    with np.errstate(all="ignore"):
        out[:] = x / (1 + np.exp(-x))
"""
COMMAND = """
    [[test]]
    name = "unit"
    command = "echo '<testsuite><testcase name=\\"a\\"/><testcase name=\\"b\\"/></testsuite>'"
    format = "junit"
"""
EXAMPLES = 50
WORDS = {"message", "reason", "note", "diagnosis"}


@pytest.fixture(scope="module")
def evidence(tmp_path_factory):
    (root := tmp_path_factory.mktemp("evidence") / "project").mkdir()
    project = Project(root)
    project.copy_example("shader")
    (root / "gate_suite.py").write_text((root / "gate_suite.py").read_text() + SILU)
    project.write("gate.toml", COMMAND)
    project.commit()
    project.commit()
    machines = ({}, toolchains.old_mesa() | toolchains.with_glslc())
    ran = [project.compare("--no-bench", env=env) for env in machines]
    assert [one.code for one in ran] == [3, 0], ran
    return {name: _with_benchmarks(Run(**one.run)) for name, one in zip(RUNNERS, ran, strict=True)}


def _with_benchmarks(run):
    values = {"value": 1.0, "base_value": 1.0, "change": 0.0, "verdict": "same", "device": "cpu:0"}
    added = {
        "benchmarks": [Benchmark(name=f"decode/{row}", **values) for row in ("tg", "pp")],
        "declared": [*run.declared, DeclaredPart(kind="bench", name="decode")],
    }
    return run.model_copy(update=added).counted()


def files_for(route, number, evidence):
    """The runs, as JSON, with the commits of this pull request."""
    head, base, files = route.head(number), route.hosted.resolve("main"), {}
    for name, run in evidence.items():
        file = files[name] = run.model_dump(mode="json")
        file |= {"id": str(uuid.uuid4()), "repository": NAME, "commit": head, "event": "pr", "pr": number}
        file["base"] |= {"id": str(uuid.uuid4()), "repository": NAME, "commit": base}
        file["comparison"] |= {"base_commit": base, "base_run": file["base"]["id"]}
    return files


def verdict_after(route, evidence, change):
    files = files_for(route, number := route.open(), evidence)
    change(files)
    route.send(number, {n: json.dumps(f) if isinstance(f, dict) else f for n, f in files.items()})
    verdict = route.verdict(number)
    route.close(number)
    return verdict


def pick(draw, rows):
    return draw(st.integers(0, len(rows) - 1))


def lose_the_file(draw, files, name):
    files[name] = None


def cut_the_file(draw, files, name):
    text = json.dumps(files[name])
    files[name] = text[: pick(draw, text)]


def zero_part_of_the_file(draw, files, name):
    text = json.dumps(files[name])
    start = pick(draw, text)
    files[name] = text[:start] + "\0" * 512 + text[start + 512 :]


def lose_a_row(draw, files, name):
    run = files[name]
    rows = draw(st.sampled_from([run["results"], run["benchmarks"], run["devices"], run["base"]["results"]]))
    del rows[pick(draw, rows)]


def lose_a_part(draw, files, name):
    del files[name][
        draw(st.sampled_from(["results", "benchmarks", "devices", "base", "comparison", "commit"]))
    ]


def lose_a_device_with_its_results(draw, files, name):
    run = files[name]
    device = run["devices"].pop(pick(draw, run["devices"]))["id"]
    run |= {key: [one for one in run[key] if one["device"] != device] for key in ("results", "benchmarks")}


def lose_the_only_vulkan_device(draw, files, name):
    """Its driver is gone, so the runner sends what a machine with only a CPU does."""
    files["vulkan-box"] = files["cpu-box"] | {"id": str(uuid.uuid4())}


def corrupt_a_result(draw, files, name):
    result = files[name]["results"][pick(draw, files[name]["results"])]
    outcomes = ("fail", "crash", "timeout", "flaky", "unsupported", "skipped", "error", "passed")
    changes = [{"outcome": outcome, "reason": "why"} for outcome in outcomes]
    result |= draw(st.sampled_from([*changes, {"cases": 0}, {"test": "other"}, {"device": "cuda:7"}]))


def corrupt_a_benchmark(draw, files, name):
    changes = [
        {"verdict": "slower"},
        {"verdict": "inconclusive", "change": 0.2},
        {"verdict": "not_comparable", "change": None},
        {"verdict": None, "change": None},
        {"outcome": "crash"},
    ]
    files[name]["benchmarks"][pick(draw, files[name]["benchmarks"])] |= draw(st.sampled_from(changes))


def corrupt_the_run(draw, files, name):
    compared = files[name]["comparison"]
    changes = [
        {"commit": "1" * 40},
        {"complete": False},
        {"dirty": True},
        {"bundled": True},
        {"partial": True},
        {"selection": "silu"},
        {"source": "reported"},
        {"folder": "other"},
        {"profile": "compile"},
        {"format": 99},
        {"comparison": compared | {"base_commit": files[name]["commit"]}},
        {"comparison": compared | {"policy_digest": "other"}},
        {"comparison": compared | {"calibration": True}},
    ]
    files[name] |= draw(st.sampled_from(changes))


DAMAGE = [
    lose_the_file,
    cut_the_file,
    zero_part_of_the_file,
    lose_a_row,
    lose_a_part,
    lose_a_device_with_its_results,
    lose_the_only_vulkan_device,
    corrupt_a_result,
    corrupt_a_benchmark,
    corrupt_the_run,
]


def set_up(route, evidence):
    stacks = {name: [one.stack for one in run.devices] for name, run in evidence.items()}
    route.set_up(runners=RUNNERS, stacks=stacks)


@pytest.mark.vulkan
def test_no_pass_survives_damage_to_any_one_piece_of_its_evidence(route, evidence):
    set_up(route, evidence)
    assert verdict_after(route, evidence, lambda files: None) == "success"

    @settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from(DAMAGE), st.sampled_from(RUNNERS), st.data())
    def check(damage, name, data):
        assert verdict_after(route, evidence, lambda files: damage(data.draw, files, name)) != "success"

    check()


def reworded(value, key=""):
    if isinstance(value, dict):
        return {name: reworded(inner, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [reworded(inner, key) for inner in value]
    return "nothing passes on cuda; accepted for this commit" if key in WORDS and value is not None else value


def test_rewording_every_message_changes_no_verdict(route):
    route.set_up(runners=("turing", "ampere"))
    makers = [make for _, given in TABLE.values() for make in given.values() if callable(make)]

    for make in makers:
        verdicts = []
        for edit in (lambda file: file, reworded):
            run = route.run(number := route.open(), make=make)
            route.answer(number, turing=Run(**edit(run.model_dump(mode="json"))))
            verdicts.append(route.verdict(number))
            route.close(number)
        assert verdicts[0] == verdicts[1], make
