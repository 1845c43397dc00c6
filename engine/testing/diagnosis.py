"""Diagnosing a failure: which sizes, layouts and values fail. A guess is reported only once it is tested."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain

from gate.engine.case import Case
from gate.engine.cases.filter import parse
from gate.engine.errors import InfrastructureError, Interrupted
from gate.engine.judging.judge import Finding
from gate.engine.judging.kernel_under_test import KernelUnderTest
from gate.engine.ops.edges import around_powers_of_two
from gate.engine.testing import wrong_outputs
from gate.engine.testing.probes import Clue, Prober
from gate.engine.testing.reproduce import Reproducer

MAX_TILE = 1024
COUNTER_EXAMPLES_SOUGHT = 24
MAX_WORK = 1 << 21
CRASH_PROBES_S = 120  # more time to find the parameters behind a crash, each of which costs seconds on a GPU


@dataclass
class Diagnosis:
    sentences: list[str] = field(default_factory=list)
    conditions: list[str] = field(default_factory=list)
    cause: str = ""

    @property
    def where(self) -> str:
        return " and ".join(self.conditions)

    def add(self, clue: Clue) -> None:
        self.sentences.append(clue.sentence)
        if clue.condition:
            self.conditions.append(clue.condition)
        self.cause = self.cause or clue.cause


def diagnose(
    subject: KernelUnderTest,
    reproducer: Reproducer,
    *,
    others: Sequence[Case],
    budget_s: float,
    is_known: Callable[[Case, Finding], bool],
) -> Diagnosis:
    """`others` are the test's planned cases, on which a claim of "only when" is checked.

    `is_known` marks the failures that have another cause, and so say nothing about this one.
    """
    diagnosis = Diagnosis()
    is_racy = reproducer.repeated < reproducer.reruns or reproducer.varies
    if is_racy:
        diagnosis.add(Clue("differs between identical runs, as a race or uninitialised memory would"))
    elif len(reproducer.vectors) > 1:
        diagnosis.add(Clue("depends on what an earlier case left behind, such as stale scratch memory"))
    # A write that always strays has a region, even if it races with the right ones.
    always_strays = reproducer.finding.kind == "stray_write" and reproducer.repeated == reproducer.reruns
    if reproducer.reruns and len(reproducer.vectors) == 1 and (always_strays or not is_racy):
        deadline = time.monotonic() + budget_s
        prober = Prober(subject, reproducer.vectors[0], reproducer.finding, deadline, is_known)
        with suppress(TimeoutError, Interrupted, InfrastructureError):
            for clue in chain(
                () if is_racy else wrong_outputs.output_clues(prober), _case_clues(prober, others)
            ):
                diagnosis.add(clue)
    return diagnosis


def _case_clues(prober: Prober, others: Sequence[Case]) -> Iterator[Clue]:
    case = prober.vector.case
    fitted = [prober.subject.fit(other) for other in others]
    affordable = [other for other in fitted if other and math.prod(other.shape.values()) <= MAX_WORK]
    patient = prober
    if prober.finding.kind == "crash" and case.params:
        patient = replace(prober, deadline=prober.deadline + CRASH_PROBES_S)
    # A fault that needs rare values comes and goes with the size, which would look like a rule.
    draws = () if prober.finding.is_costly else (1, 2, 3)
    if any(patient.fails(replace(case, seed=case.seed + 2 * draw)) is False for draw in draws):
        yield Clue(f"needs particular values: the same shape passes with other {case.profile} ones")
        return
    for guesses, asked in ((_choice_guesses, patient), (_value_and_size_guesses, prober)):
        for guess in guesses(asked, case):
            if _nothing_fails_outside(asked, guess, affordable):
                yield guess


def _choice_guesses(prober: Prober, case: Case) -> Iterator[Clue]:
    if case.layout != "contiguous" and prober.fails(replace(case, layout="contiguous")) is False:
        words = {"strided": "rows are padded", "offset": "arrays start off vector alignment"}.get(
            case.layout, f"an input is {case.layout}"
        )
        yield Clue(f"fails only when {words}", case.layout, f'layout == "{case.layout}"')
    names = list(case.params)
    for name in _params_that_matter(prober, case, names) if prober.finding.is_costly else names:
        value = case.params[name]
        choices = dict.fromkeys([*prober.vector.op.params[name], value])
        answers = {
            other: other == value or prober.fails(replace(case, params=case.params | {name: other}))
            for other in choices
        }
        if False in answers.values():
            failing = [other for other, fails in answers.items() if fails]
            words = " or ".join(map(str, failing))
            spelt = ", ".join(f'"{each}"' if isinstance(each, str) else str(each) for each in failing)
            condition = f"{name} == {spelt}" if len(failing) == 1 else f"{name} in [{spelt}]"
            yield Clue(f"fails only when {name} is {words}", f"{name} {words}", condition)


def _params_that_matter(prober: Prober, case: Case, names: list[str]) -> Iterator[str]:
    """Change many at once, since each case that still crashes costs a new process."""
    listed = prober.vector.op.params
    others = {name: [value for value in listed[name] if value != case.params[name]] for name in names}
    changed = {name: values[len(values) // 2] for name, values in others.items() if values}
    if not changed or prober.fails(replace(case, params=case.params | changed)):
        return
    if len(names := list(changed)) == 1:
        yield from names
        return
    yield from _params_that_matter(prober, case, names[: len(names) // 2])
    yield from _params_that_matter(prober, case, names[len(names) // 2 :])


def _value_and_size_guesses(prober: Prober, case: Case) -> Iterator[Clue]:
    if case.profile != "ordinary" and prober.fails(replace(case, profile="ordinary")) is False:
        yield Clue(f"the same shape passes with ordinary values, and fails with the {case.profile} ones")
    for dim in sorted(case.shape, key=lambda dim: dim != "cols"):
        yield from _size_guesses(prober, case, dim)


def _size_guesses(prober: Prober, case: Case, dim: str) -> Iterator[Clue]:
    """The simplest rule that explains which sizes fail while the other dimensions stay as they are."""
    size, step = case.shape[dim], prober.subject.vectors.steps[dim]
    tiles = [1 << bit for bit in range(1, MAX_TILE.bit_length()) if 1 << bit > step]
    tiles += [8 * step, 4 * step]
    counts = {1, 2, 3, *around_powers_of_two(4, 16), size // step - 1, size // step + 1, 2 * size // step}
    sizes = {count * step for count in counts} | {tile * times for tile in tiles for times in (1, 3)}
    sizes |= {tile + step for tile in tiles} | {-(-size // tile) * tile for tile in tiles}
    max_size = max(2 * size, MAX_WORK * size // math.prod(case.shape.values()))
    tried = {n: prober.fails(case.resized(**{dim: n})) for n in sorted(sizes - {size}) if 0 < n <= max_size}
    failing = [size, *(n for n, fails in tried.items() if fails)]
    passing = [n for n, fails in tried.items() if fails is False]

    least = min(failing)
    above = [n for n in passing if n > least]
    # A rule about multiples must be the only reason why larger sizes pass, and rest on at least two of them.
    for tile in sorted(set(tiles)) if len(above) > 1 else ():
        remainder = f"{dim} % {tile}"
        if all(n % tile for n in failing) and not any(n % tile for n in above):
            yield Clue(f"fails only when {dim} is not a multiple of {tile}", remainder, f"{remainder} != 0")
            break
        if len(failing) > 1 and not any(n % tile for n in failing) and all(n % tile for n in above):
            yield Clue(f"fails only when {dim} is a multiple of {tile}", remainder, f"{remainder} == 0")
            return
    if failing == [size] and size + step in passing:
        yield Clue(f"fails only when {dim} is {size}", condition=f"{dim} == {size}")
    elif least - step in passing:
        yield Clue(f"fails only when {dim} is more than {least - step}", condition=f"{dim} > {least - step}")


def _nothing_fails_outside(prober: Prober, guess: Clue, cases: list[Case]) -> bool:
    """Look for a counter-example among the test's own cases, which vary in every other way."""
    if not guess.condition:
        return True
    condition = parse(guess.condition)
    outside = [case for case in cases if not condition.holds(case)]
    spread = outside[:: max(1, len(outside) // COUNTER_EXAMPLES_SOUGHT)]
    return bool(spread) and not any(prober.fails(case) for case in spread)
