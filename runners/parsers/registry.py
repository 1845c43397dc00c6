"""Readers of other programs' test output. Each is a pure function from text to a Log.

Readers of benchmark programs' output. Each is a pure function from text to a Reading.
"""

from collections.abc import Callable

from gate.runners.parsers import backend_ops, cargo, json_benchmarks, junit, llama_bench
from gate.runners.parsers.json_benchmarks import read_regex
from gate.runners.parsers.logs import Log
from gate.runners.parsers.metrics import BenchmarkReport, Metric, Unreadable, to_common

__all__ = ["READERS", "RUN_READERS", "BenchmarkReport", "Metric", "Unreadable", "read_regex", "to_common"]


TEST_READERS: dict[str, Callable[[str], Log]] = {
    "cargo": cargo.read,
    "junit": junit.read,
    "test-backend-ops": backend_ops.read,
}


READERS: dict[str, Callable[[str], BenchmarkReport]] = {
    "llama-bench": llama_bench.read,
    "google-benchmark": json_benchmarks.read_google_benchmark,
    "pytest-benchmark": json_benchmarks.read_pytest_benchmark,
    "jsonl": json_benchmarks.read_jsonl,
}
# For text that may hold several runs, whose figures must not become samples of one.
RUN_READERS: dict[str, Callable[[str], list[BenchmarkReport]]] = {
    "llama-bench": llama_bench.readings,
    "google-benchmark": json_benchmarks.google_benchmark_runs,
    "pytest-benchmark": json_benchmarks.pytest_benchmark_runs,
    "jsonl": json_benchmarks.jsonl_runs,
}
