"""The page of a run, that of one of its failures, and lists of runs."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from gate.checks.commit_status import accepted
from gate.db.rows import load_in
from gate.db.server import jobs, repositories, targets
from gate.engine.gating.jobs import FULL_HASH
from gate.engine.gating.policy import accepting
from gate.engine.history.summary import WRONG, shortened
from gate.engine.records import FAILING, OUTCOMES, Result, Run
from gate.engine.records.comparison import Change, Comparison
from gate.engine.text import SOFTWARE_NOTE
from gate.pages import lookups
from gate.pages.dashboard import Dashboard
from gate.pages.page import (
    TONES,
    Download,
    Page,
    PageNotFound,
    commit_link,
    duration,
    nonempty,
    pull_link,
    run_link,
    timestamp,
)
from gate.reports import benchmarks, comparison, drift, text
from gate.reports.document import Link, Section, Table
from gate.reports.run import details, evidence, failure_headline, replay_command, run_notes, run_verdict

_SOURCES = {"measured": "measured by gate", "reported": "reported, not measured by gate"}
_PASSES_LAST = [*OUTCOMES[1:], OUTCOMES[0]]


def table(title: str, listings: Sequence[lookups.RunListing], *, commits: bool = True) -> Table:
    rows = [
        [
            *(run_link(row.run), row.kind, commit_link(row.commit) if commits else ""),
            *(row.stack.label, row.stack.driver, row.stack.backend, text.describe_counts(row.outcomes)),
            *(timestamp(row.started_at), row.source),
        ]
        for row in listings
    ]
    columns = ["Run", "Kind", "Commit", "Card", "Driver", "Backend", "Tests", "Started", "Source"]
    if len({row.run for row in listings}) == lookups.MAX_RUNS:
        title = f"The newest {lookups.MAX_RUNS} runs"
    return Table(title, columns, rows, "None yet.").trimmed()


def list_page(dashboard: Dashboard) -> Page:
    return Page("Runs", [Section("", tables=[table("", lookups.newest_runs(dashboard))])])


def _stored(dashboard: Dashboard, spelling: str, *, samples: bool = False) -> Run:
    run_id = lookups.run_id_of(dashboard, spelling)
    if not (run := run_id and load_in(dashboard.connection, run_id, samples=samples)):
        raise PageNotFound("This repository has no such run.")
    return run


def _as_accepted(dashboard: Dashboard, run: Run) -> Run:
    """The run with today's acceptances, since a maintainer may have added one after it was stored."""
    job = jobs.of_run(dashboard.connection, run.id)
    target = job and targets.find(dashboard.connection, job.target)
    return accepting(run, accepted(dashboard.connection, target)) if target else run


def run_file(dashboard: Dashboard, spelling: str) -> Download:
    run = _stored(dashboard, spelling, samples=True)
    return Download(run.model_dump_json().encode(), f"{run.id}.json", "application/json")


def case_file(dashboard: Dashboard, name: str, run: str = "") -> Download:
    run_id = run and lookups.run_id_of(dashboard, run)
    content = (
        None
        if run_id is None
        else repositories.case(dashboard.connection, dashboard.repository, name, run_id)
    )
    if content is None:
        raise PageNotFound("This repository has no such saved case.")
    return Download(content, name, "application/octet-stream")


def run_page(dashboard: Dashboard, spelling: str) -> Page:
    run = _as_accepted(dashboard, _stored(dashboard, spelling))
    kind, headline, notes, tables = "Run", run_verdict(run).plain, list(run_notes(run)), []
    if run.comparison:
        kind, headline = "Comparison", comparison.headline(run)
        notes = [*comparison.places(run), *comparison.notes(run, run.comparison, ())]
    elif run.drift:
        kind, headline, notes, tables = (
            "Drift check",
            drift.headline(run),
            list(drift.notes(run)),
            list(drift.tables(run)),
        )
    sections = [
        Section("", notes, nonempty(*tables, _failures(run), _changes(run))),
        *_benchmarks(run),
        Section("", tables=nonempty(_devices(run), _results(run), _compilations(run))),
    ]
    return Page(
        f"{kind} {run_link(run.id)}",
        sections,
        verdicts=[(TONES[run.exit_code], headline)],
        summary=_summary(dashboard.repository, run),
        buttons=[Link.to("Download the run file", "runs", run.id, "run.json")],
    )


def _summary(repository: str, run: Run) -> dict[str, str]:
    expressions = run.comparison.accepted if run.comparison else []
    is_foreign = run.repository.lower() != repository.lower()
    return {
        "Commit": commit_link(run.commit) or "none",
        "Uncommitted changes": "yes" if run.dirty else "",
        "Made in": run.repository if is_foreign else "",
        "Pull request": "" if is_foreign else pull_link(run.pr),
        "Base": commit_link(run.base.commit) if run.base else "",
        "Run of the base": run_link(run.base.id) if run.base else "",
        "Accepted": "; ".join(expression or "everything" for expression in expressions),
        "Started": timestamp(run.started_at),
        "Took": duration(run.duration_s) if run.duration_s else "",
        "Suite": run.suite,
        "Profile": run.profile,
        "Selection": f"-k {run.selection}" if run.selection else "",
        "Sanitizer": run.sanitizer,
        "Source": _SOURCES[run.source],
        "Version of gate": run.gate_version,
    }


def result_link(run: Run, index: int) -> str:
    result = run.results[index]
    if result.outcome == "pass":
        return result.test
    return Link.to(result.test, "runs", run.id, "failures", str(index))


def _changes_in(run: Run) -> list[Change]:
    return run.comparison.changes if run.comparison else []


def _failures(run: Run) -> Table:
    """The failing tests. In a comparison, new failures come first."""
    kinds = {(change.test, change.device): change.kind for change in _changes_in(run)}
    new: list[list[str]] = []
    others: list[list[str]] = []
    for index, result in enumerate(run.results):
        if result.outcome in WRONG:
            kind = kinds.get((result.test, result.device), "")
            row = [result_link(run, index), result.outcome, kind.replace("_", " ")]
            row += [run.stack_of(result).label, result.backend, shortened(result.reason or "")]
            (new if kind == "new_failure" else others).append(row)
    columns = ["Test", "Outcome", "Against the base", "Card", "Backend", "Reason"]
    return Table("Failures", columns, new + others)


def _changes(run: Run) -> Table:
    """The changes that the table of failures does not show. Those that block come first."""
    failed = {(result.test, result.device) for result in run.results if result.outcome in WRONG}
    rows = []
    for change in sorted(_changes_in(run), key=lambda change: not change.blocking):
        if (change.test, change.device) in failed and change.kind in ("new_failure", "already_failing"):
            continue
        effect = "blocks" if change.blocking else "accepted" if change.accepted else ""
        rows.append([change.test, change.kind.replace("_", " "), effect, change.device, change.reason])
    return Table("Changes from the base", ["Test", "Change", "Effect", "Device", "Why"], rows)


def _devices(run: Run) -> Table:
    rows = []
    for device in run.devices:
        stack = device.stack
        tests = text.describe_counts(Counter(r.outcome for r in run.results if r.device == device.id))
        parts = [stack.os, stack.os_kernel, stack.container_image, stack.power_profile]
        system = ", ".join(part for part in parts if part not in ("", "unknown"))
        flags = " ".join([stack.build_flags, *(f"{name}={value}" for name, value in stack.env.items())])
        rows.append([device.id, stack.label, stack.driver, tests, stack.compiler, system, flags.strip()])
    return Table("Devices", ["Device", "Card", "Driver", "Tests", "Compiler", "System", "Settings"], rows)


def _benchmarks(run: Run) -> Iterator[Section]:
    compared = run.comparison or Comparison(base_commit="")
    yield from benchmarks.sweep_sections(run, compared.sweeps, every=True)
    tables = []
    for device in run.devices:
        measured = [benchmark for benchmark in run.benchmarks if benchmark.device == device.id]
        measured.sort(key=lambda benchmark: (benchmark.control, -benchmark.loss))
        listed = benchmarks.benchmark_table(
            f"{device.stack.label}, {device.id}", measured, most=len(measured)
        )
        alone = ["Value" if column == "Head" else column for column in listed.columns]
        tables.append(listed if run.comparison or run.drift else replace(listed, columns=alone))
    tables += [benchmarks.ratio_table(compared.ratios), benchmarks.resource_table(compared.resources)]
    if shown := nonempty(*tables):
        yield Section("Benchmarks", tables=shown)


def _results(run: Run) -> Table:
    ordered = sorted(enumerate(run.results), key=lambda pair: _PASSES_LAST.index(pair[1].outcome))
    rows = [
        [
            *(result_link(run, index), result.outcome, result.device, f"{result.cases:,}"),
            *(", ".join(result.variants), shortened("; ".join(filter(None, [result.reason, result.note])))),
        ]
        for index, result in ordered
    ]
    return Table("All tests", ["Test", "Outcome", "Device", "Cases", "Variants", "Note"], rows)


def _compilations(run: Run) -> Table:
    rows = [
        [row.test, row.architecture, row.status.replace("_", " "), str(row.registers or ""), row.reason]
        for row in sorted(run.compilations, key=lambda row: row.status == "compiles")
    ]
    columns = ["Kernel", "Architecture", "Status", "Registers", "Reason"]
    return Table("Compiled only, not tested", columns, rows)


def failure_at(run: Run, index: str) -> Result:
    if not re.fullmatch("[0-9]{1,9}", index) or int(index) >= len(run.results):
        raise PageNotFound("This run has no such result.")
    if (result := run.results[int(index)]).outcome == "pass":
        raise PageNotFound("That test passed in this run, so it has no failure to show.")
    return result


def case_name(result: Result) -> str:
    return PurePosixPath(result.failure.file).name if result.failure and result.failure.file else ""


def failure_page(dashboard: Dashboard, spelling: str, index: str) -> Page:
    run = _stored(dashboard, spelling)
    result = failure_at(run, index)
    stack, name = run.stack_of(result), case_name(result)
    has_case = repositories.has_case(dashboard.connection, dashboard.repository, name, run.id)
    download = Link.to("Download the case", "runs", run.id, "cases", name)
    case_url = dashboard.url_of(download.target) if has_case else ""
    private = bool(dashboard.served and dashboard.served.private)
    changes = [c for c in _changes_in(run) if (c.test, c.device) == (result.test, result.device)]
    verdict = f"{result.outcome.upper().replace('_', ' ')}: {failure_headline(result, run)}"
    notes = [SOFTWARE_NOTE] if stack.kind == "software" else []
    if name and has_case:
        notes.append("Replaying runs this commit's code on your machine.")
    elif name:
        notes.append(f"The case {name} is not stored here. Its runner or its workflow has it.")
    return Page(
        result.test,
        [Section("", notes)],
        verdicts=[("red" if result.outcome in FAILING else "yellow", verdict)],
        summary={
            "Card": stack.label,
            "Driver": stack.driver,
            "Backend": result.backend,
            "Commit": commit_link(run.commit),
            "Run": run_link(run.id),
            "Source": _SOURCES[run.source],
            "Against the base": "; ".join(f"{c.kind.replace('_', ' ')}: {c.reason}" for c in changes),
        },
        buttons=[download] if has_case else [],
        listings={
            "What happened": result.reason or "",
            "Case and diagnosis": "\n".join(evidence(result.failure)) if result.failure else "",
            "Other failures of this test": "\n\n".join("\n".join(details([r])) for r in result.further),
            "Replay": "\n".join(_replay(run, result, case_url, private=private)) if name else "",
        },
    )


def _replay(run: Run, result: Result, case_url: str, *, private: bool) -> Iterator[str]:
    if re.fullmatch(FULL_HASH, run.commit or "") and not run.bundled:
        yield f"git fetch origin {run.commit}"
        yield f"git checkout {run.commit}"
    if case_url:
        token = ' -H "Authorization: Bearer $GATE_TOKEN"' if private else ""
        yield f"curl -f{token} -o {shlex.quote(case_name(result))} {shlex.quote(case_url)}"
    yield replay_command(case_name(result))
