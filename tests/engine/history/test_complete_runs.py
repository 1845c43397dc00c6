"""A card is listed as passing only after a run that left none of the project's tests out on it."""

import pytest

from gate.engine.records import DeclaredPart, Gap, Result, Untested
from gate.engine.records.comparison import Comparison
from gate.engine.text import PLACEHOLDER
from tests.support.records import on, run_of, timing

TURING, AMPERE, NOWHERE = "RTX 2080 Ti", "RTX 3090", "unidentified device"
KERNELS = DeclaredPart(kind="kernels", backend="vulkan")
UNIT = DeclaredPart(kind="test", name="unit", backend="vulkan")


def kernel(outcome="pass", *, card=TURING, name="gemm", backend="vulkan"):
    return _result(f"{backend}/matmul/{name}", outcome, card, backend, "", kernel=name)


def command(outcome="pass", *, card=TURING, backend="vulkan"):
    return _result(f"{backend}/unit/a", outcome, card, backend, "/test:unit")


def _result(test, outcome, card, backend, via, **fields):
    id = f"{backend}:{[TURING, AMPERE, NOWHERE].index(card)}{via}"
    result = Result(test=test, backend=backend, device=id, outcome=outcome, cases=1, reason="why", **fields)
    return on(card, backend=backend)[0].model_copy(update={"id": id}), result


def run(*parts, **fields):
    devices = list({device.id: device for device, _ in parts}.values())
    return run_of({}, devices=devices, results=[result for _, result in parts], **fields)


def statuses(record):
    return {(row["card"], row["backend"]): row["status"] for row in record.json()["rows"]}


def missing(backend, **fields):
    return [Untested(backend=backend, reason="no driver", tests=1, **fields)]


NOT_TIMED = Comparison(base_commit="0" * 40, gaps=[Gap(kind="timings_discarded", message="noise")])
RUNS = {
    "everything ran": (run(kernel(), command(), declared=[KERNELS, UNIT]), "pass"),
    "another backend is absent": (
        run(kernel(), declared=[DeclaredPart(kind="kernels", backend="cuda")], untested=missing("cuda")),
        "pass",
    ),
    "another backend is broken": (run(kernel(), untested=missing("cuda", required=True)), "pass"),
    "another backend has an error": (run(kernel(), command("error", backend="cuda")), "pass"),
    "another card has an error": (run(kernel(), kernel("error", card=AMPERE)), "pass"),
    "the timings were discarded": (run(kernel(), comparison=NOT_TIMED), "pass"),
    "the placeholder is still there": (run(kernel(), kernel(name=PLACEHOLDER)), "pass"),
    "a command that names no backend ran elsewhere": (
        run(kernel(), command(backend="cuda"), declared=[DeclaredPart(kind="test", name="unit")]),
        "pass",
    ),
    "nothing is supported": (
        run(kernel("unsupported"), declared=[KERNELS], untested=missing("vulkan", required=True)),
        "unsupported",
    ),
    "a named suite": (run(kernel(), partial=True), "partial"),
    "a partial import": (run(command(), partial=True, source="reported"), "partial"),
    "the command was left out": (run(kernel(), declared=[KERNELS, UNIT]), "partial"),
    "a command that names no backend was left out": (
        run(kernel(), declared=[DeclaredPart(kind="test", name="unit")]),
        "partial",
    ),
    "the command ran on another card": (
        run(kernel(), command(card=AMPERE), declared=[KERNELS, UNIT]),
        "partial",
    ),
    "the kernels were left out": (run(command(), declared=[KERNELS, UNIT]), "partial"),
    "some kernels had no device": (run(kernel(), untested=missing("vulkan")), "partial"),
    "the command showed no device": (run(kernel(), command("error", card=NOWHERE)), "error"),
    "the file lacks a result": (run(kernel(), result_counts={"vulkan:0": 2}), "incomplete"),
    "only the placeholder": (run(kernel(name=PLACEHOLDER)), "untested"),
    "only the placeholder on this backend": (
        run(kernel(name=PLACEHOLDER), kernel(backend="cuda")),
        "untested",
    ),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_card_passes_only_if_nothing_was_left_out_on_it(record, name):
    made, status = RUNS[name]
    record.add(made)

    assert statuses(record)[TURING, "vulkan"] == status


def test_kernels_that_pass_do_not_outvote_a_commands_error_under_another_driver(record):
    device, error = command("error")
    unknown_driver = device.model_copy(update={"stack": on(driver="")[0].stack})
    record.add(run(kernel(), (unknown_driver, error)))

    assert record.supported_rows("status") == [["error"]]


@pytest.mark.parametrize(
    ("fields", "state"),
    [
        ({}, "no longer runs"),
        ({"partial": True}, "open"),
        ({"result_counts": {"vulkan:0": 2}}, "open"),
        ({"untested": missing("vulkan")}, "open"),
    ],
    ids=["complete", "named suite", "missing result", "no device"],
)
def test_only_a_complete_run_shows_that_a_failing_test_is_gone(record, fields, state):
    record.add(run(kernel("fail"), kernel(name="gemv")), run(kernel(name="gemv"), commit=2, **fields))

    assert [span["state"] for span in record.card()["open_failures"]] == [state]


def test_the_placeholder_closes_no_failure(record):
    record.add(run(kernel("fail")), run(kernel(name=PLACEHOLDER), commit=2))

    assert statuses(record) == {(TURING, "vulkan"): "fail"}


def test_a_failure_on_no_known_card_is_listed_until_its_backend_has_a_complete_run(record):
    record.add(run(command("fail", card=NOWHERE)))

    record.add(run(kernel(), commit=2, partial=True), run(kernel(backend="cuda"), commit=2))
    assert statuses(record)[NOWHERE, "vulkan"] == "fail"

    record.add(run(kernel(), command(), commit=3))
    assert (NOWHERE, "vulkan") not in statuses(record)


@pytest.mark.parametrize(
    ("fields", "wanted"),
    [({}, False), ({"env": {"GGML_X": "1"}}, False), ({"selection": "pp"}, True)],
    ids=str,
)
def test_timings_satisfy_a_wanted_card_in_a_project_with_no_tests(record, project, fields, wanted):
    ratio = '[[ratio]]\nname = "r"\ncell = "pp"\nto = "tg"\nmin = 1\n'
    project.write("gate.toml", f'{ratio}[cards]\nwanted = "{TURING}"')
    record.add(run_of({}, benchmarks=[timing(100)], **fields))

    assert bool(record.supported()["wanted"]) == wanted


@pytest.mark.slow
def test_real_runs_that_leave_out_a_command_do_not_list_the_cpu_as_passing(record, project):
    project.write(
        "gate_suite.py",
        """
        import numpy as np

        import gate

        @gate.kernel(op="silu", backend="cpu", limits={"rows": gate.Limit(max=2)})
        def silu(case, x, out):
            out[:] = x / (1 + np.exp(np.minimum(-x, 80)))
        """,
    )
    passes = """echo '<testsuite><testcase name="a"/></testsuite>'"""
    project.write("gate.toml", f'[[test]]\nname = "unit"\nformat = "junit"\ncommand = """{passes}"""')
    project.commit()
    seen = []
    for arguments in (["gate_suite.py"], ["--backend", "cpu:0"], []):
        assert project.gate("run", *arguments).code == 0
        seen += record.supported_rows("kind", "status")

    assert seen == [["cpu", "partial"], ["cpu", "partial"], ["cpu", "pass"]]
