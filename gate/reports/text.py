"""Phrases and table cells that several reports share."""

import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import date, datetime
from typing import TYPE_CHECKING

from gate.engine.records import OUTCOMES, Gap, Note, Outcome, Run, Stack
from gate.engine.text import counted
from gate.reports.document import Link

if TYPE_CHECKING:
    from gate.engine.history.status import CodeVersion, ConfigStatus
    from gate.engine.history.trends import RecordedRatio

AFFECTS_NOTHING = "no changed file can affect a test, so nothing was built or run"
BUNDLED_NOTE = "These results are from gate's bundled kernels. They check the device, not the project."
_COMPILED = {"pass": "compiles", "fail": "does not compile"}
BACKEND_ADVICE = (
    "To test only what this machine has, choose it with --backend. "
    "To let a backend go untested, add it to optional_backends under [cards] in gate.toml."
)


def describe_counts(outcomes: Mapping[Outcome, int]) -> str:
    counts = [f"{outcomes[outcome]} {outcome}" for outcome in OUTCOMES if outcomes.get(outcome)]
    return ", ".join(counts) or "none"


def place(stack: Stack) -> str:
    """Such as "H200 (sm_90) with NVIDIA 580.178.04"."""
    has_driver = stack.kind != "cpu" and (stack.driver_family or stack.driver_version)
    return f"{stack.label} with {stack.driver}" if has_driver else stack.label


def not_repeated(run: Run) -> Iterator[str]:
    """The work that a comparison saved."""
    if tests := sum(result.unaffected for result in run.results):
        yield f"Not run, since the change cannot affect them: {counted(tests, 'test')}."
    if benchmarks := sum(benchmark.identical for benchmark in run.benchmarks):
        yield f"Not timed, since their code is byte for byte the same: {counted(benchmarks, 'benchmark')}."
    if run.base and (reused := sum(result.reused for result in run.base.results)):
        results = counted(len(run.base.results), "result")
        yield f"Reused from an earlier job with this base: {reused:,} of its {results}."


def left_out(run: Run) -> Iterator[str]:
    if run.shard:
        yield f"This is shard {run.shard[0]} of {run.shard[1]}. `gate merge` gives the verdict of them all."
    yield from not_repeated(run)
    if cases := sum(result.left_out for result in run.results):
        yield f"Left out: {counted(cases, 'case')} too large for the memory here."
    if partial := [result for result in run.results if result.largest_share <= 1 / 2]:
        least = min(partial, key=lambda result: result.largest_share)
        advice = "" if run.profile == "full" else " --profile full goes further."
        yield (
            f"Left out: in {counted(len(partial), 'test')}, no case has all of its dims at once. "
            f"The largest of {least.test} is 1/{1 / least.largest_share:,.0f} of that.{advice}"
        )
    for ops in run.op_coverage:
        # Under -k, or on a backend for products alone, the list would be nearly every op.
        names = f" The others: {', '.join(ops.others)}." if 0 < len(ops.others) < ops.judged else ""
        total = ops.judged + len(ops.others)
        yield f"Judged on {ops.device}: {ops.judged} of the build's {total} ops.{names}"
    if run.untested_types:
        types = ", ".join(run.untested_types)
        yield f"Not tested, since gate does not know these types of the build: {types}."
    for untested in run.untested:
        if not (untested.required or run.requires(untested.backend)):
            tests = counted(untested.tests, f"{untested.backend} test")
            yield f"Not run: {tests}, because {untested.reason}."


def messages(reasons: Iterable[Gap | Note]) -> list[str]:
    return list(dict.fromkeys(reason.message for reason in reasons))


def natural(name: str) -> str:
    """A key that sorts sm_90 before sm_100."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name)


def day(moment: datetime) -> str:
    return moment.date().isoformat()


def with_age(moment: datetime, today: date) -> str:
    days = (today - moment.date()).days
    if days > 0:
        return f"{day(moment)} ({counted(days, 'day')} ago)"
    return f"{day(moment)} (today)" if days == 0 else day(moment)


def card_label(row: "ConfigStatus | RecordedRatio") -> str:
    """The name under which the card's history is kept, which may not be the one that it reported."""
    label = row.stack.model_copy(update={"card": row.card, "architecture": row.architecture}).label
    return Link.to(label, "cards", row.card)


def code_label(code: "CodeVersion | None") -> str:
    if code is None:
        return ""
    return Link.to(code.label, "commits", code.commit) if code.commit else code.label


def status_of(row: "ConfigStatus") -> str:
    """The status, linked to its run, or to the commit's page if it comes from several."""
    if len(row.runs) > 1 and row.code.commit:
        return Link.to(row.status, "commits", row.code.commit)
    return Link.to(row.status, "runs", row.runs[-1])


def status_word(kind: str, status: str) -> str:
    return _COMPILED.get(status, status) if kind == "compiled" else status


def tests_of(row: "ConfigStatus") -> str:
    return describe_counts(row.outcomes) if row.outcomes else ""


def setting_of(row: "ConfigStatus") -> str:
    """What tells the row from others on its card, backend and driver."""
    build = row.stack.reported_name if row.kind == "software" else ""
    return " ".join([*row.setting, build]).strip()
