import pytest

from gate.runners.parsers.registry import FORMATS, detect
from tests.support.external import sample

SAMPLES = {
    "cargo": sample("cargo.plain.txt"),
    "junit": sample("junit.pytest.xml"),
    "test-backend-ops": sample("test-backend-ops.test.mesa26.2.3.txt"),
    "llama-bench": sample("llama-bench.nogpu.md"),
    "nvbench": sample("nvbench.json"),
    "criterion": sample("criterion.txt"),
    "google-benchmark": sample("google-benchmark.json"),
    "pytest-benchmark": sample("pytest-benchmark.json"),
    "jsonl": '{"name": "decode", "value": 1.5, "unit": "ms"}\n',
}


def detected(text):
    return [format.name for format, _ in detect(text)]


@pytest.mark.parametrize("name", [format.name for format in FORMATS if format.signature])
def test_each_format_has_a_sample_that_is_taken_for_no_other(name):
    assert detected(SAMPLES[name]) == [name]


def test_one_paste_may_hold_several_formats():
    assert detected(SAMPLES["llama-bench"] + SAMPLES["cargo"]) == ["cargo", "llama-bench"]


def test_what_a_test_prints_is_not_another_format():
    report = (
        f'<testsuite><testcase name="a"><system-out>{SAMPLES["cargo"]}</system-out></testcase></testsuite>'
    )

    assert detected(report) == ["junit"]
    assert detected(SAMPLES["cargo"] + SAMPLES["jsonl"]) == ["cargo"]


def test_the_idle_test_binaries_of_cargo_bench_are_no_test_log():
    idle = (
        "running 1 test\ntest a ... ignored\n\ntest result: ok. 0 passed; 0 failed; 1 ignored; 0 measured\n"
    )

    assert detected(idle + SAMPLES["criterion"]) == ["criterion"]
    assert detected(SAMPLES["cargo"] + SAMPLES["criterion"]) == ["cargo", "criterion"]
