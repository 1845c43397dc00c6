"""A commit's check, as the pages of the commit and of its pull request show it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from gate.checks.commit_status import commit_status
from gate.db.server.targets import Target
from gate.engine.gating.decide import CheckState, Decision, ObligationStatus, RunnerStatus, decide
from gate.engine.gating.eligibility import WHY_EXCLUDED
from gate.engine.history.summary import shortened
from gate.engine.records import Run
from gate.engine.records.benchmark import Benchmark
from gate.engine.records.comparison import ACCEPTABLE, Change
from gate.pages import lookups
from gate.pages.dashboard import Dashboard
from gate.pages.page import Answer, Tone, nonempty, run_link
from gate.pages.runs import result_link
from gate.reports import benchmarks, comparison
from gate.reports.document import Coloured, Link, Section, Table
from gate.reports.pull_request import MatrixCell, in_natural_order, matrix_rows, title_of
from gate.reports.pull_request_findings import blamed_tests
from gate.reports.text import not_repeated, place

_TONES: dict[CheckState, Tone] = {"success": "green", "failure": "red"}
_FROM_RUNS = (
    "This verdict comes from the recorded runs alone. The check on GitHub may still wait for other cards."
)


@dataclass(frozen=True)
class ShownCheck:
    state: CheckState
    title: str
    decision: Decision
    notes: list[str] = field(default_factory=list)

    def answer(self, prefix: str = "") -> Answer:
        cause = _cause(self.decision) if self.state == "failure" else ""
        return _TONES.get(self.state, "yellow"), f"{prefix}{self.title}{cause}"


def of_target(dashboard: Dashboard, target: Target) -> ShownCheck:
    """Decided and worded as it is on GitHub."""
    status = commit_status(dashboard.connection, dashboard.limits, target)
    decision, notes = status.decision(dashboard.connection), list(status.notes)
    if decision.state == "approval":
        notes.append(f"To test it, someone with write access reads it and comments: /gate ok {target.head}")
    return ShownCheck(decision.state, title_of(decision), decision, notes)


def of_runs(dashboard: Dashboard, commit: str) -> ShownCheck | None:
    """Without a server: what is posted on GitHub if that is known, else what the recorded runs show."""
    runs, posted = lookups.comparisons_at(dashboard, commit), dashboard.checks.get(commit)
    if not (runs or posted):
        return None
    accepted = [expression for run in runs if run.comparison for expression in run.comparison.accepted]
    if posted and posted.state == "success":  # so whatever blocked was accepted in a comment
        accepted = [""]
    policy = dashboard.policy.model_copy(
        update={"settings_digest": None, "folder": runs[0].folder if runs else ""}
    )
    decision = decide(commit, policy, [RunnerStatus("", "optional", runs)], is_change=True, accepted=accepted)
    if posted and (posted.state == "failure" or decision.state != "failure"):
        return ShownCheck(posted.state, posted.title, decision)
    return ShownCheck(decision.state, title_of(decision), decision, [_FROM_RUNS])


def _cause(decision: Decision) -> str:
    """The first test that broke, and the benchmark that lost most."""
    causes = []
    if tests := [test for run in decision.runs for test, _ in blamed_tests(run)]:
        causes.append(f"First: {tests[0]}")
    if slower := [benchmark for run in decision.runs for benchmark in run.benchmarks if benchmark.blocking]:
        worst = max(slower, key=lambda benchmark: benchmark.slowdown)
        causes.append(f"Slowest: {worst.name}, {benchmarks.percent(worst.change)}")
    return "".join(f". {cause}" for cause in causes)


def sections(check: ShownCheck) -> list[Section]:
    decision = check.decision
    notes = [*check.notes, *(f"A run does not count: {WHY_EXCLUDED[why]}." for _, why in decision.excluded)]
    notes += [f"Problem: {problem.message}." for problem in decision.problems]
    notes += dict.fromkeys(line for run in decision.runs for line in not_repeated(run))
    tables = nonempty(_matrix(decision), _unmet(decision), _broken(decision.runs))
    return [Section("", notes, tables), *_moved(decision.runs)]


def _matrix(decision: Decision) -> Table:
    rows = in_natural_order(matrix_rows(decision))
    backends = sorted({backend for row in rows for backend in row.cells})
    body = [
        [
            row.card,
            row.driver,
            *(_cell(row.cells.get(name)) for name in backends),
            "yes" if row.is_required else "",
        ]
        for row in rows
    ]
    return Table("Each card", ["Card", "Driver", *backends, "Required"], body)


def _cell(cell: MatrixCell | None) -> str:
    if not cell:
        return ""
    text = f"{cell.word} ({cell.counts})" if cell.counts else cell.word
    like: str = cell.state if cell.state in ("passed", "failed") else "no_answer"
    if not cell.is_affected:
        like = ""
    return Link.to(text, "runs", cell.run.id, like=like) if cell.run else Coloured.like(like, text)


def _unmet(decision: Decision) -> Table:
    """What the check waits for, or has no answer from."""
    rows = [[row.label, *_cells(row.progress)] for row in decision.unmet if row.kind != "any"]
    rows += [
        [f"{place(s)} on {s.backend}", *_cells(status)] for s, status in decision.stacks if status.reason
    ]
    return Table(
        "Waiting or untested", ["What", "Status", "Run", "Why"], [r for r in rows if r[1] != "failed"]
    )


def _cells(status: ObligationStatus) -> list[str]:
    state = "not tested" if status.status in ("given_up", "missing") else status.status.replace("_", " ")
    return [state, run_link(status.run.id) if status.run else "", status.reason]


def _place_of(run: Run, device_id: str) -> str:
    return next((place(device.stack) for device in run.devices if device.id == device_id), "")


def _broken(runs: Sequence[Run]) -> Table:
    rows = []
    for run in runs:
        blamed = blamed_tests(run)
        for index, result in enumerate(run.results):
            if blamed.pop((result.test, result.device), None) is not None:
                why = shortened(result.reason or "")
                rows.append([result_link(run, index), result.outcome, _place_of(run, result.device), why])
        rows += [
            [test, "fail", _place_of(run, device), shortened(why)] for (test, device), why in blamed.items()
        ]
    for run in runs:
        changes = run.comparison.changes if run.comparison else []
        rows += [
            [c.test, _loss(c), _place_of(run, c.device), c.reason] for c in changes if c.kind in ACCEPTABLE
        ]
    return Table("What broke", ["Test", "Outcome", "Where", "Reason"], rows)


def _loss(change: Change) -> str:
    word = change.kind.replace("_", " ")
    return f"{word} (accepted)" if change.accepted else Coloured.like("fail", word)


def _has_moved(benchmark: Benchmark) -> bool:
    return not benchmark.control and (
        benchmark.verdict in ("slower", "faster") or benchmark.is_likely_regression
    )


def _moved(runs: Sequence[Run]) -> Iterator[Section]:
    """A section for each run in which something moved, and one line for each of the others."""
    steady = []
    for run in sorted(runs, key=lambda run: not run.failed):
        timed = [benchmark for benchmark in run.benchmarks if not benchmark.control]
        if not (run.comparison and timed):
            continue
        where, summary = (
            " and ".join(dict.fromkeys(_place_of(run, b.device) for b in timed)),
            comparison.speed_summary(timed),
        )
        moved = sorted(filter(_has_moved, timed), key=lambda benchmark: -benchmark.loss)
        ratios = [ratio for ratio in run.comparison.ratios if ratio.verdict != "inside"]
        if not (moved or ratios):
            steady.append([where, Link.to(summary, "runs", run.id)])
            continue
        sweeps = benchmarks.sweep_sections(run, run.comparison.sweeps)
        grids = [replace(grid, title=f"{s.title}. {grid.title}") for s in sweeps for grid in s.tables]
        listed = nonempty(
            benchmarks.benchmark_table("", moved, most=len(moved)), benchmarks.ratio_table(ratios)
        )
        yield Section(f"What moved on {where}", [Link.to(summary, "runs", run.id)], [*listed, *grids])
    if steady:
        yield Section(
            "", tables=[Table("Where nothing is shown to have moved", ["Card", "Benchmarks"], steady)]
        )
