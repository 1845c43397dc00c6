"""Compiling `.cu` files into the cache on spare cores, so that a card does not wait for the compiler."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace

from gate.engine.catalog import Catalog
from gate.engine.errors import InfrastructureError, Interrupted, UsageError
from gate.engine.problems import VectorFactory
from gate.engine.profiles import SMOKE
from gate.engine.search import edges
from gate.runners.backends import compiled
from gate.runners.discovery import LOAD_TIMEOUT_S
from gate.runners.planning import Test
from gate.runners.process import Died, TimedOut, Worker, WorkerContext
from gate.runners.slices import MAX_HELPERS, by_group, spare_cores

MAX_COMPILERS = 4
_NO_CARD = {"CUDA_VISIBLE_DEVICES": ""}


@contextmanager
def precompiling(
    tests: Sequence[Test], catalog: Catalog, suite: str, context: WorkerContext
) -> Iterator[None]:
    """Nothing depends on this. What it fails to compile, the device's worker compiles, and reports on."""
    pending = deque(
        test
        for group in by_group(tests).values()
        for test in group
        if test.kernel.route.module == "cuda" and test.kernel.source and not test.twin
    )
    # Where cores are few, references need them more.
    cores = spare_cores(len({test.backend for test in tests}))
    count = min(MAX_COMPILERS, max(cores - MAX_HELPERS, cores // 3), len(pending) // 2)
    if not count or not (compiled.cache_folder() or compiled.FOLDER_VARIABLE in context.env):
        yield
        return
    apart = replace(context, stop=threading.Event(), variables=context.variables | _NO_CARD)
    with ThreadPoolExecutor(count) as pool:
        for _ in range(count):
            pool.submit(compile_all, pending, catalog, suite, apart)
        try:
            yield
        finally:
            apart.stop.set()


def compile_all(pending: deque[Test], catalog: Catalog, suite: str, context: WorkerContext) -> None:
    with (
        suppress(IndexError, Interrupted, InfrastructureError, UsageError, Died, TimedOut),
        Worker(context) as worker,
    ):
        worker.ask("load", suite=suite, timeout_s=LOAD_TIMEOUT_S)
        while test := pending.popleft():
            vectors = VectorFactory(catalog, test.kernel.op, test.type)
            fitted = (vectors.fit(test.kernel, one.case) for one in edges(vectors.op, vectors.fmt, SMOKE, 0))
            worker.ask(
                "compile",
                test=test.id,
                architecture=test.backend.device.architecture,
                cases=[vars(case) for case in fitted if case],
                timeout_s=LOAD_TIMEOUT_S,
            )
