"""Using spare cores while the devices work: to compute references, and to compile kernels ahead.

The cases of each op and type are cut into slices, and every kernel on every device takes one slice before
any takes the next. So each reference is computed once, and only a few slices are in memory at a time.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from queue import SimpleQueue
from typing import TypeVar

from gate.engine.api.declaration import Kernel, Route
from gate.engine.case import SMOKE, Profile
from gate.engine.cases.generate import PlannedCase, edges, plan
from gate.engine.cases.vectors import ReferenceProvider, TestVector, VectorFactory
from gate.engine.errors import InfrastructureError, Interrupted, UsageError
from gate.engine.ops.registry import Catalog
from gate.runners.backends import card_backends, compile_cache, spec_of
from gate.runners.run.plan import Test
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.client import Worker, WorkerDied, WorkerTimedOut
from gate.runners.worker.discovery import LOAD_TIMEOUT_S
from gate.runners.worker.references import WorkerReferences, vectors_of

MAX_HELPERS = 6  # processes that compute references
MAX_COMPILERS = 4
SLICE_BYTES = 64 << 20
SLICE_CASES = 256  # the smoke profile's lists fit, so their tests end one by one

Argument = TypeVar("Argument")
Made = TypeVar("Made")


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
        groups = (Group(grouped[key], vectors_of(self._catalog, *key, self._reference)) for key in grouped)
        cores = spare_cores(len({test.backend for test in tests}))
        if self._profile.searched_cases > SLICE_CASES:  # references then outweigh the device's own work
            self._helpers = min(MAX_HELPERS, cores + 1) if cores else 0
        else:  # a helper takes most of a second to start
            self._helpers = min(MAX_HELPERS, cores, len(grouped)) if len(grouped) > 2 else 0
        if not self._helpers:
            yield from chain.from_iterable(map(self._cut, groups))
            return
        helpers = [WorkerReferences(self._context) for _ in range(self._helpers)]
        for helper in helpers:
            self._idle.put(helper)
        pool = ThreadPoolExecutor(len(helpers))
        try:
            cut = _ahead(pool, self._cut, groups, len(helpers))
            yield from _ahead(pool, self._solved, chain.from_iterable(cut), len(helpers))
        finally:
            pool.shutdown(cancel_futures=True)
            for helper in helpers:
                helper.close()

    def _cut(self, group: Group) -> list[Slice]:
        vectors = group.vectors
        if self._uses_helpers(group):
            with self._helper() as helper:
                group.planned = helper.plan(vectors, self._profile, self._seed)
        group.planned = group.planned or plan(vectors.op, vectors.fmt, self._profile, self._seed)
        kernels = _distinct_kernels(group.tests)
        parts: list[list[PlannedCase]] = [[]]
        nbytes = 0
        for entry in group.planned:
            fitted = {vectors.fit(kernel, entry.case) for kernel in kernels}
            entry_bytes = sum(vectors.nbytes(case) for case in fitted if case)
            if parts[-1] and (nbytes + entry_bytes > SLICE_BYTES or len(parts[-1]) == SLICE_CASES):
                parts, nbytes = [*parts, []], 0
            parts[-1].append(entry)
            nbytes += entry_bytes
        return [Slice(group, part, part is parts[-1]) for part in parts]

    def _solved(self, part: Slice) -> Slice:
        group = part.group
        if self._uses_helpers(group) and not group.ended:
            with self._helper() as helper:
                cases = [entry.case for entry in part.planned]
                solved = helper.solve_for(group.vectors, _distinct_kernels(group.tests), cases)
                return replace(part, solved=solved)
        return part

    def _uses_helpers(self, group: Group) -> bool:
        """Helpers load no suite, so they know only gate's own ops and formats."""
        return self._helpers > 0 and not self._catalog.is_own(group.vectors.op.name, group.vectors.fmt.name)

    @contextmanager
    def _helper(self) -> Iterator[WorkerReferences]:
        """Borrow an idle helper. If it fails, the supervisor does the work itself."""
        helper = self._idle.get()
        try:
            with suppress(Interrupted, InfrastructureError):
                yield helper
        finally:
            self._idle.put(helper)


def _ahead(
    pool: ThreadPoolExecutor, make: Callable[[Argument], Made], arguments: Iterable[Argument], count: int
) -> Iterator[Made]:
    """Like `pool.map`, but only `count` results ahead of the reader."""
    pending: deque[Future[Made]] = deque()
    for argument in arguments:
        pending.append(pool.submit(make, argument))
        if len(pending) > count:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def _distinct_kernels(tests: list[Test]) -> list[Kernel]:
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
    """Compile into the cache in the background. Errors are ignored: the device's worker meets them again."""
    in_order = chain.from_iterable(by_group(tests).values())
    with_source = (test for test in in_order if test.kernel.source and not test.must_match)
    pending = deque(test for test in with_source if spec_of(test.kernel.route.module).offline_compiler)
    # Where cores are few, references need them more.
    cores = spare_cores(len({test.backend for test in tests}))
    count = min(MAX_COMPILERS, max(cores - MAX_HELPERS, cores // 3), len(pending) // 2)
    if not count or not (compile_cache.cache_folder() or compile_cache.FOLDER_VARIABLE in context.env):
        yield
        return
    hidden = {name: value for spec in card_backends().values() for name, value in spec.hide_cards.items()}
    background = replace(context, stop=threading.Event(), variables=context.variables | hidden)
    with ThreadPoolExecutor(count) as pool:
        for _ in range(count):
            pool.submit(compile_all, pending, catalog, suite, background)
        try:
            yield
        finally:
            background.stop.set()


def compile_all(pending: deque[Test], catalog: Catalog, suite: str, context: WorkerContext) -> None:
    ignored = (Interrupted, InfrastructureError, UsageError, WorkerDied, WorkerTimedOut)
    with suppress(IndexError, *ignored), Worker(context) as worker:  # IndexError: nothing is pending
        worker.ask("load", suite=suite, timeout_s=LOAD_TIMEOUT_S)
        while test := pending.popleft():
            vectors = VectorFactory(catalog, test.kernel.op, test.type)
            planned = edges(vectors.op, vectors.fmt, SMOKE, 0)
            cases = [vars(case) for edge in planned if (case := vectors.fit(test.kernel, edge.case))]
            request = {"test": test.id, "architecture": test.backend.device.architecture, "cases": cases}
            worker.ask("compile", **request, timeout_s=LOAD_TIMEOUT_S)
