from gate.engine.records import Compilation
from tests.support.history import steady
from tests.support.records import on, run_of

FAILS, PASSES = {"gemm": "fail", "gemv": "pass"}, {"gemm": "pass", "gemv": "pass"}


def test_the_matrix_keeps_apart_what_says_nothing_about_a_card(record, snapshot):
    record.add(
        run_of(FAILS),
        run_of(PASSES, devices=on(backend="cuda")),
        run_of(PASSES, card="T4", source="reported"),
        run_of(PASSES, devices=on("llvmpipe", kind="software")),
        run_of({"gemm": "error"}, card="unidentified device"),
        run_of(PASSES, card="H200", bundled=True),
    )

    assert steady(record.gate("report", "--commit", "1111").out) == snapshot


def test_variants_and_architectures_that_were_only_compiled_for_are_shown(record, snapshot):
    def ran(card, architecture, variant):
        run = run_of({"gemm": "pass"}, devices=on(card, backend="cuda", architecture=architecture))
        return run.model_copy(
            update={"results": [run.results[0].model_copy(update={"variants": {variant: 5}})]}
        )

    compiled = [
        Compilation(test="gemm", architecture="sm_61", status="compile_error", reason="no __nanosleep"),
        Compilation(test="gemm", architecture="sm_75", status="compiles"),
        Compilation(test="gemm", architecture="sm_120", status="compiles"),
        Compilation(test="gemm", architecture="sm_52", status="needs", reason="needs sm_70"),
    ]
    record.add(
        ran("Quadro T2000", "sm_75", "plain"),
        ran("A40", "sm_86", "fused"),
        run_of({}, devices=[], profile="compile", compilations=compiled),
    )

    rows = {row["card"]: row for row in record.json("--commit", "1111")["rows"]}

    assert (rows["Quadro T2000"]["variants"], rows["A40"]["variants"]) == ({"plain": 1}, {"fused": 1})
    compile_only = [row for row in record.supported_rows("kind", "card", "status") if row[0] == "compiled"]
    assert {card: status for _, card, status in compile_only} == {
        "sm_52": "unsupported",
        "sm_61": "fail",
        "sm_120": "pass",
    }
    assert steady(record.gate("report").out) == snapshot(name="report")
    assert record.gate("supported", "--output", "-").out == snapshot(name="supported")
