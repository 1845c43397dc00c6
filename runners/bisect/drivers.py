"""Searching over drivers that a process can choose through its environment.

Such a driver is a Vulkan ICD file, a toolkit's paths or a container image. Every probe is a recorded run.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Literal

from gate.engine.api.declaration import Route
from gate.engine.bisect.models import CommitGraph, FailureModel, ProbeRequest
from gate.engine.bisect.records import ActiveSearch, DriverProbe, Probe, Signature
from gate.engine.bisect.search import Search
from gate.engine.errors import Interrupted, UsageError
from gate.engine.hardware.devices import Device, DriverVersion, parse_version
from gate.engine.records import BUILD, FAILING, Run
from gate.engine.text import counted
from gate.runners.bisect.failures import signature_in, why_nothing_was_judged
from gate.runners.config.schema import DriverOverride
from gate.runners.job import Job, Observer, Quiet
from gate.runners.run.plan import NamedCard
from gate.runners.run.run import run_job
from gate.runners.system import environment
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.discovery import probe


@contextmanager
def switched(variables: dict[str, str]) -> Iterator[None]:
    """Set variables in gate's own environment, from which it finds the devices and records the stack."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@dataclass(frozen=True)
class Driver:
    name: str
    variables: dict[str, str] = field(compare=False)


def ordered_drivers(overrides: Sequence[DriverOverride], context: WorkerContext) -> list[list[Driver]]:
    """One list for each family of ICD files, by version. Other drivers form one list, in the order given."""
    if len(overrides) < 2:
        raise UsageError("a search needs two drivers or more; give --driver again, or add a [[driver]] table")
    families: dict[str, list[tuple[DriverVersion, Driver]]] = {}
    names: list[str] = []
    for override, variables in [(override, override.variables(context.root)) for override in overrides]:
        device = _device(override, variables, context) if override.icd else None
        family, version = (device.driver_family, device.driver_version) if device else ("", "")
        name = override.name or " ".join(filter(None, [family, version, *override.env]))
        name = environment.scrub(name, context.root)
        names.append(name)
        unique = f"{name} ({names.count(name)})" if names.count(name) > 1 else name
        families.setdefault(family, []).append((parse_version(version) or (), Driver(unique, variables)))
    return [
        [driver for _, driver in sorted(ordered, key=lambda pair: pair[0])] for ordered in families.values()
    ]


def _device(override: DriverOverride, variables: dict[str, str], context: WorkerContext) -> Device:
    with switched(variables):
        probed = probe(Route("vulkan"), context)
    if not probed.devices:
        raise UsageError(f"the ICD file {override.icd} gives no Vulkan device: {probed.reason}")
    return probed.devices[0]


class _OutOfBudget(Exception):
    pass


@dataclass
class DriverSearch:
    families: Sequence[Sequence[Driver]]  # each in order, oldest first
    job: Job
    context: WorkerContext
    observer: Observer
    keep: Callable[[Run], None]
    budget: int
    runs: dict[str, list[Run]] = field(default_factory=dict)
    _signature: Signature | None = None
    _edges: dict[str, str] = field(default_factory=dict)
    _notes: list[str] = field(default_factory=list)

    @cached_property
    def _card(self) -> NamedCard:
        return NamedCard(self.job.card, self.observer)

    def run(self) -> ActiveSearch:
        try:
            finished = self._search()
        except (Interrupted, _OutOfBudget) as error:
            finished = False
            cause = "was interrupted" if isinstance(error, Interrupted) else "used up its --budget"
            self._notes.append(f"The search {cause}.")
        return ActiveSearch.model_validate(
            {
                "test": self._signature and self._signature.test,
                "finished": finished,
                "drivers": [self._summary(driver) for ordered in self.families for driver in ordered],
                "notes": self._notes,
                **self._edges,
            }
        )

    def _search(self) -> bool:
        ends = [driver for ordered in self.families for driver in dict.fromkeys([ordered[-1], ordered[0]])]
        for driver in ends:
            self._run_on(driver)
        # Two ends that agree say nothing of what lies between them: faults come and go.
        inner = (ordered[index] for ordered in self.families for index in _by_halves(0, len(ordered) - 1))
        while not (signature := self._driver_dependent_failure()):
            if not (driver_between := next(inner, None)):
                self._notes.append("No selected test fails on one of these drivers and passes on another.")
                return False
            self._run_on(driver_between)
        self._signature = signature
        ordered = next(ordered for ordered in self.families if self._indices(ordered, "fail"))
        failing, passing = self._indices(ordered, "fail"), self._indices(ordered, "pass")
        first = next((index for index in failing if passing and passing[0] < index), failing[0])
        after = next((index for index in passing if index > first), len(ordered))
        last = max(index for index in failing if index < after)
        began = self._edge(ordered[: first + 1], "last_good", "first_bad")
        return self._edge(ordered[last : after + 1][::-1], "fixed_in", "last_bad") and began

    def _indices(self, ordered: Sequence[Driver], outcome: str) -> list[int]:
        return [index for index, driver in enumerate(ordered) if self._summary(driver).outcome == outcome]

    def _edge(self, span: Sequence[Driver], good: str, bad: str) -> bool:
        """Find where the failure of the last driver in `span` begins. False if that cannot be told."""
        assert self._signature is not None
        if not (passing := self._indices(span, "pass")):
            return True
        drivers = {driver.name: driver for driver in span[passing[-1] :]}
        names = list(drivers)

        def ask(request: ProbeRequest) -> Probe:
            self._run_on(drivers[request.commit])
            return self._probes(drivers[request.commit])[-1]

        steady = self._signature.kind and self._signature.outcome != "flaky"  # gate has rerun it already
        earlier = [probe for driver in drivers.values() for probe in self._probes(driver)]
        search = Search(CommitGraph.line(names), FailureModel.steady() if steady else FailureModel(), earlier)
        conclusion = search.run(ask, budget=self.budget)
        if conclusion.status not in ("found", "hidden"):
            self._notes.append(f"The failure is flaky, and {names[0]} cannot be told from {names[-1]}.")
            return False
        suspects = list(conclusion.suspects)
        self._edges |= {good: names[names.index(suspects[0]) - 1], bad: suspects[-1]}
        return True

    def _run_on(self, driver: Driver) -> None:
        if sum(map(len, self.runs.values())) >= self.budget:
            raise _OutOfBudget
        self.observer.note(f"{driver.name}: testing")
        with switched(driver.variables):
            context = replace(self.context, extra_env=(*self.context.extra_env, *driver.variables))
            run = run_job(self.job, context, Quiet(self.observer.warn))
        if not run.complete:
            raise Interrupted
        if not run.failed_build:
            self._card.check(run.devices)
        self.keep(run)
        self.runs.setdefault(driver.name, []).append(run)
        failing = sum(result.outcome in FAILING for result in run.results)
        summary = f"{failing} of {counted(len(run.judged), 'test')} failed"
        self.observer.note(f"{driver.name}: {summary if run.judged else why_nothing_was_judged(run)}")

    def _driver_dependent_failure(self) -> Signature | None:
        """A failure of a test that passes on another driver."""
        runs = [run for of_driver in self.runs.values() for run in of_driver]
        passing = {(r.test, r.device) for run in runs for r in run.results if r.outcome == "pass"}
        # A whole command and the build have a result only when they fail.
        any_clean_run = any(run.judged and not run.failed for run in runs)
        for run in runs:
            for result in run.results:
                passes = (result.test, result.device) in passing or (any_clean_run and not result.cases)
                if result.outcome in FAILING and passes:
                    return signature_in(run, result, self.job.project.config)
        return None

    def _probes(self, driver: Driver) -> list[Probe]:
        if not (signature := self._signature):
            return []
        probes = []
        for run in self.runs.get(driver.name, ()):
            probe = signature.probe_of(driver.name, run.results)
            if not run.judged or (probe.absent and signature.test != BUILD):
                probe = Probe(commit=driver.name, skip=f"not tested: {why_nothing_was_judged(run)}")
            probes.append(probe)
        return probes

    def _summary(self, driver: Driver) -> DriverProbe:
        runs, probes = self.runs.get(driver.name, []), self._probes(driver)
        failures = sum(probe.failed for probe in probes) if probes else sum(run.failed for run in runs)
        skips = [probe.skip for probe in probes]
        skips = skips or ["" if run.judged else why_nothing_was_judged(run) for run in runs]
        if not runs:
            return DriverProbe(name=driver.name)
        if not failures and all(skips):
            return DriverProbe(name=driver.name, outcome="skipped", runs=len(runs), note=skips[-1])
        outcome: Literal["pass", "fail"] = "fail" if failures else "pass"
        return DriverProbe(name=driver.name, outcome=outcome, runs=len(runs), failures=failures)


def _by_halves(low: int, high: int) -> Iterator[int]:
    """The indices between these two: the middle, then the middles of the halves."""
    cuts = [low, high]
    while middles := [(start + end) // 2 for start, end in pairwise(cuts) if end - start > 1]:
        yield from middles
        cuts = sorted(cuts + middles)
