"""Each op and type's cases, cut into slices, with references computed on spare cores while devices work.

Every kernel on every device takes one slice before any takes the next. So each reference is computed once,
and only a few slices' references are in memory at a time.

Compiling `.cu` files into the cache on spare cores, so that a card does not wait for the compiler.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from queue import SimpleQueue
from typing import TypeVar

from gate.engine.api.declaration import Kernel, Route
from gate.engine.case import SMOKE, Profile
from gate.engine.cases.generate import PlannedCase, edges, plan
from gate.engine.cases.vectors import ReferenceProvider, TestVector, VectorFactory
from gate.engine.errors import InfrastructureError, Interrupted, UsageError
from gate.engine.ops.registry import Catalog
from gate.runners.backends import compile_cache
from gate.runners.run.plan import Test
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.client import Died, TimedOut, Worker
from gate.runners.worker.discovery import LOAD_TIMEOUT_S
from gate.runners.worker.references import WorkerReferences, vectors_of

MAX_HELPERS = 6
SLICE_BYTES = 64 << 20
SLICE_CASES = 256  # the smoke profile's lists fit, so their tests end one by one

Argument = TypeVar("Argument")
Made = TypeVar("Made")


MAX_COMPILERS = 4
_NO_CARD = {"CUDA_VISIBLE_DEVICES": ""}


@dataclass
class Group:
    """The tests of one op and type."""

    tests: list[Test]
    vectors: VectorFactory
    planned: list[PlannedCase] = field(default_factory=list)
    ended: bool = False  # every test has its verdict, so its other slices need no references


@dataclass(frozen=True)
class Slice:
    group: Group
    planned: list[PlannedCase]
    is_last: bool
    solved: list[TestVector] = field(default_factory=list)  # whatever is missing is solved when it is needed


def by_group(tests: Sequence[Test]) -> dict[tuple[str, str], list[Test]]:
    grouped: dict[tuple[str, str], list[Test]] = {}
    for test in tests:
        grouped.setdefault((test.kernel.op, test.type), []).append(test)
    return grouped


def spare_cores(devices: int) -> int:
    """The supervisor and a device's worker take turns, so together they fill about one core."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(0, cores - devices)


class Slicer:
    def __init__(
        self,
        catalog: Catalog,
        profile: Profile,
        seed: int,
        reference: ReferenceProvider,
        context: WorkerContext,
    ) -> None:
        self._catalog, self._profile, self._seed, self._reference = catalog, profile, seed, reference
        # A checkout's folder or search paths would let its code into the helpers.
        self._context = replace(context, root=Path.cwd(), variables={})
        self._idle: SimpleQueue[WorkerReferences] = SimpleQueue()
        self._helpers = 0

    def slices(self, tests: Sequence[Test]) -> Generator[Slice, None, None]:
        grouped = by_group(tests)
        groups = (
            Group(own, vectors_of(self._catalog, *key, self._reference)) for key, own in grouped.items()
        )
        cores = spare_cores(len({test.backend for test in tests}))
        if self._profile.searched_cases > SLICE_CASES:  # references then outweigh the device's own work
            self._helpers = min(MAX_HELPERS, cores and cores + 1)
        else:  # a helper takes most of a second to start
            self._helpers = min(MAX_HELPERS, cores, len(grouped)) if len(grouped) > 2 else 0
        if not self._helpers:
            yield from (one for group in groups for one in self._cut(group))
            return
        helpers = [WorkerReferences(self._context) for _ in range(self._helpers)]
        for helper in helpers:
            self._idle.put(helper)
        pool = ThreadPoolExecutor(len(helpers))
        try:
            cut = _ahead(pool, self._cut, groups, len(helpers))
            yield from _ahead(pool, self._solved, (one for own in cut for one in own), len(helpers))
        finally:
            pool.shutdown(cancel_futures=True)
            for helper in helpers:
                helper.close()

    def _cut(self, group: Group) -> list[Slice]:
        vectors = group.vectors
        if self._has_help(group):
            with self._helper() as helper:
                group.planned = helper.plan(vectors, self._profile, self._seed)
        group.planned = group.planned or plan(vectors.op, vectors.fmt, self._profile, self._seed)
        kernels = _unlike(group.tests)
        parts: list[list[PlannedCase]] = [[]]
        nbytes = 0
        for one in group.planned:
            own = sum(map(vectors.nbytes, filter(None, {vectors.fit(k, one.case) for k in kernels})))
            if parts[-1] and (nbytes + own > SLICE_BYTES or len(parts[-1]) == SLICE_CASES):
                parts, nbytes = [*parts, []], 0
            parts[-1].append(one)
            nbytes += own
        return [Slice(group, part, part is parts[-1]) for part in parts]

    def _solved(self, part: Slice) -> Slice:
        group = part.group
        if self._has_help(group) and not group.ended:
            with self._helper() as helper:
                cases = [one.case for one in part.planned]
                return replace(part, solved=helper.solve_for(group.vectors, _unlike(group.tests), cases))
        return part

    def _has_help(self, group: Group) -> bool:
        """Helpers load no suite, so they know only gate's own ops and formats."""
        return self._helpers > 0 and not self._catalog.is_own(group.vectors.op.name, group.vectors.fmt.name)

    @contextmanager
    def _helper(self) -> Iterator[WorkerReferences]:
        """If it fails, the supervisor does the work itself."""
        helper = self._idle.get()
        try:
            with suppress(Interrupted, InfrastructureError):
                yield helper
        finally:
            self._idle.put(helper)


def _ahead(
    pool: ThreadPoolExecutor, make: Callable[[Argument], Made], given: Iterable[Argument], count: int
) -> Iterator[Made]:
    """Like `pool.map`, but only `count` results ahead of the reader."""
    pending: deque[Future[Made]] = deque()
    for one in given:
        pending.append(pool.submit(make, one))
        if len(pending) > count:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def _unlike(tests: list[Test]) -> list[Kernel]:
    """One of each set of kernels that take the same cases, to the same precision."""
    bare = (
        replace(test.kernel, name="", backend="", route=Route(""), needs=(), source=None, declared_at="")
        for test in tests
    )
    return list({repr(kernel): kernel for kernel in bare}.values())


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
    if not count or not (compile_cache.cache_folder() or compile_cache.FOLDER_VARIABLE in context.env):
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
