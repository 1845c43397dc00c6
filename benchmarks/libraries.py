"""Judge the checks of one folder of examples/libraries on several seeds, and count the alarms.

    python benchmarks/libraries.py liger --seeds 0 1 2 3 4 --jobs 8 --json liger.json

The cases, workers and judge are those of `gate run`. Each job keeps its workers, and a test ends at its first
finding. Seeds run in turn, so that the first does most of the compiling.
"""

import argparse
import json
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil
from detection_runs import by_gate, planned_in

from gate.engine.case import SMOKE
from gate.engine.cases.generate import plan
from gate.engine.cases.vectors import VectorFactory
from gate.engine.judging.kernel_under_test import KernelUnderTest
from gate.engine.selection import matcher
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.backend import Limits
from gate.runners.worker.references import WorkerReferences

EXAMPLES = Path(__file__).resolve().parents[1] / "examples/libraries"


@cache
def suite_of(library: str) -> Any:
    return planned_in(EXAMPLES / library, EXAMPLES / library / "gate_suite.py")


@cache
def references_of(library: str) -> WorkerReferences:
    return WorkerReferences(WorkerContext(EXAMPLES / library), str(EXAMPLES / library / "gate_suite.py"))


def tests_of(library: str) -> list[str]:
    return [test.id for test in suite_of(library).tests]


def memory_mb() -> int:
    """Of this process and its workers, with shared pages divided among those that map them."""
    process = psutil.Process()
    return (
        int(sum(each.memory_full_info().pss for each in (process, *process.children(recursive=True)))) >> 20
    )


def run(library: str, test_id: str, seed: int) -> dict[str, Any]:
    suite = suite_of(library)
    test, began = next(test for test in suite.tests if test.id == test_id), time.monotonic()
    vectors = VectorFactory(suite.declarations.catalog, test.kernel.op, test.type, references_of(library))
    subject = KernelUnderTest(test.kernel, test.backend, vectors, Limits().case_s)
    verdict, detail = by_gate(subject, plan(vectors.op, vectors.fmt, SMOKE, seed))
    row = {"test": test_id, "seed": seed, "verdict": verdict, "detail": detail}
    return row | {"duration_s": round(time.monotonic() - began, 1), "memory_mb": memory_mb()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("library", choices=["fla", "liger", "pytorch"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("-k", default="", help="as in gate run")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--json", type=Path, required=True)
    options, rows = parser.parse_args(), []
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        tests, *_ = pool.map(tests_of, [options.library] * options.jobs)
        chosen = list(filter(matcher(options.k), tests))
        tasks = [pool.submit(run, options.library, test, seed) for seed in options.seeds for test in chosen]
        for task in as_completed(tasks):
            rows.append(row := task.result())
            print(*row.values(), flush=True)
            options.json.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
    print(dict(Counter(row["verdict"] for row in rows)))


if __name__ == "__main__":
    main()
