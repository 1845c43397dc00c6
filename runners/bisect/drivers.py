"""Drivers that a process chooses through its environment: a Vulkan ICD file, a toolkit's paths, an image.

Putting switchable drivers in order. Versions have one only within a family.

Searching over drivers that can be switched for each process. Every probe is a recorded run.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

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
    """In gate's own environment, from which it both finds the devices and records the stack."""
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


def ordered_drivers(switches: Sequence[DriverOverride], context: WorkerContext) -> list[list[Driver]]:
    """ICD files go by family and version. Other drivers form one line, in the order given."""
    if len(switches) < 2:
        raise UsageError("a search needs two drivers or more; give --driver again, or add a [[driver]] table")
    lines: dict[str, list[tuple[DriverVersion, Driver]]] = {}
    names: list[str] = []
    for switch, variables in [(switch, switch.variables(context.root)) for switch in switches]:
        device = _device(switch, variables, context) if switch.icd else None
        family, version = (device.driver_family, device.driver_version) if device else ("", "")
        name = switch.name or " ".join(filter(None, [family, version, *switch.env]))
        names.append(name := environment.scrub(name, context.root))
        unique = name + f" ({names.count(name)})" * (names.count(name) > 1)
        lines.setdefault(family, []).append((parse_version(version) or (), Driver(unique, variables)))
    return [[driver for _, driver in sorted(line, key=lambda pair: pair[0])] for line in lines.values()]


def _device(switch: DriverOverride, variables: dict[str, str], context: WorkerContext) -> Device:
    with switched(variables):
        found = probe(Route("vulkan"), context)
    if not found.devices:
        raise UsageError(f"the ICD file {switch.icd} gives no Vulkan device: {found.reason}")
    return found.devices[0]


class _OutOfBudget(Exception):
    pass


@dataclass
class DriverSearch:
    lines: Sequence[Sequence[Driver]]  # each in order, oldest first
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
            self._notes.append(
                "It was interrupted." if isinstance(error, Interrupted) else "The budget ended."
            )
        return ActiveSearch.model_validate(
            {
                "test": self._signature and self._signature.test,
                "finished": finished,
                "drivers": [self._tried(driver) for line in self.lines for driver in line],
                "notes": self._notes,
                **self._edges,
            }
        )

    def _search(self) -> bool:
        ends = [driver for line in self.lines for driver in dict.fromkeys([line[-1], line[0]])]
        for driver in ends:
            self._run_on(driver)
        # Two ends that agree say nothing of what lies between them: faults come and go.
        inner = (line[index] for line in self.lines for index in _by_halves(0, len(line) - 1))
        while not (signature := self._telling_failure()):
            if not (driver_between := next(inner, None)):
                self._notes.append("No selected test fails on one of these drivers and passes on another.")
                return False
            self._run_on(driver_between)
        self._signature = signature
        line = next(line for line in self.lines if self._places(line, "fail"))
        failing, passing = self._places(line, "fail"), self._places(line, "pass")
        first = next((place for place in failing if passing and passing[0] < place), failing[0])
        after = next((place for place in passing if place > first), len(line))
        last = max(place for place in failing if place < after)
        began = self._edge(line[: first + 1], "last_good", "first_bad")
        return self._edge(line[last : after + 1][::-1], "fixed_in", "last_bad") and began

    def _places(self, line: Sequence[Driver], outcome: str) -> list[int]:
        return [place for place, driver in enumerate(line) if self._tried(driver).outcome == outcome]

    def _edge(self, stretch: Sequence[Driver], good: str, bad: str) -> bool:
        """Find where the failure of the stretch's last driver begins. False if that cannot be told."""
        assert self._signature is not None
        if not (passing := self._places(stretch, "pass")):
            return True
        drivers = {driver.name: driver for driver in stretch[passing[-1] :]}
        names = list(drivers)

        def ask(question: ProbeRequest) -> Probe:
            self._run_on(drivers[question.commit])
            return self._probes(drivers[question.commit])[-1]

        steady = self._signature.kind and self._signature.outcome != "flaky"  # gate has rerun it already
        earlier = [probe for driver in drivers.values() for probe in self._probes(driver)]
        search = Search(CommitGraph.line(names), FailureModel.steady() if steady else FailureModel(), earlier)
        found = search.run(ask, budget=self.budget)
        if found.status not in ("found", "hidden"):
            self._notes.append(f"The failure is flaky, and {names[0]} cannot be told from {names[-1]}.")
            return False
        suspects = list(found.suspects)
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
        said = (
            f"{failing} of {counted(len(run.judged), 'test')} failed"
            if run.judged
            else why_nothing_was_judged(run)
        )
        self.observer.note(f"{driver.name}: {said}")

    def _telling_failure(self) -> Signature | None:
        """A failure of a test that passes on another driver."""
        runs = [run for own in self.runs.values() for run in own]
        passing = {(one.test, one.device) for run in runs for one in run.results if one.outcome == "pass"}
        # A whole command and the build have a result only when they fail.
        silent = any(run.judged and not run.failed for run in runs)
        for run in runs:
            for result in run.results:
                passes = (result.test, result.device) in passing or (silent and not result.cases)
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

    def _tried(self, driver: Driver) -> DriverProbe:
        runs, probes = self.runs.get(driver.name, []), self._probes(driver)
        failures = sum(probe.failed for probe in probes) if probes else sum(run.failed for run in runs)
        skips = [probe.skip for probe in probes] or [
            "" if run.judged else why_nothing_was_judged(run) for run in runs
        ]
        outcome = "untested" if not runs else "fail" if failures else "skipped" if all(skips) else "pass"
        note = skips[-1] if outcome == "skipped" else ""
        return DriverProbe.model_validate(
            {"name": driver.name, "outcome": outcome, "runs": len(runs), "failures": failures, "note": note}
        )


def _by_halves(low: int, high: int) -> Iterator[int]:
    """The indices between these two: the middle, then the middles of the halves."""
    cuts = [low, high]
    while middles := [(start + end) // 2 for start, end in pairwise(cuts) if end - start > 1]:
        yield from middles
        cuts = sorted(cuts + middles)
