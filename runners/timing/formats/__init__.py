"""Readers of benchmark programs' output. Each is a pure function from text to a Reading."""

from collections.abc import Callable

from gate.runners.timing.formats import frameworks, lines, llama_bench
from gate.runners.timing.formats.lines import read_regex
from gate.runners.timing.formats.readings import BenchmarkReport, Metric, Unreadable
from gate.runners.timing.formats.units import to_common

__all__ = ["READERS", "RUN_READERS", "BenchmarkReport", "Metric", "Unreadable", "read_regex", "to_common"]

READERS: dict[str, Callable[[str], BenchmarkReport]] = {
    "llama-bench": llama_bench.read,
    "google-benchmark": frameworks.read_google_benchmark,
    "pytest-benchmark": frameworks.read_pytest_benchmark,
    "jsonl": lines.read_jsonl,
}
# For text that may hold several runs, whose figures must not become samples of one.
RUN_READERS: dict[str, Callable[[str], list[BenchmarkReport]]] = {
    "llama-bench": llama_bench.readings,
    "google-benchmark": frameworks.google_benchmark_runs,
    "pytest-benchmark": frameworks.pytest_benchmark_runs,
    "jsonl": lines.jsonl_runs,
}
