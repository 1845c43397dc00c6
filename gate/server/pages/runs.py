"""The page of a run, and that of one of its failures."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePosixPath

from gate.engine.gating.jobs import FULL_HASH
from gate.engine.history.summary import WRONG, shortened
from gate.engine.records import FAILING, OUTCOMES, ExitCode, Result, Run
from gate.engine.records.comparison import Change, Comparison
from gate.engine.text import SOFTWARE_NOTE
from gate.reports import benchmarks, comparison, text
from gate.reports.document import Link, Section, Table
from gate.reports.run import evidence, failure_headline, replay_command, run_notes, run_verdict
from gate.server.pages.page import Page, PageNotFound, Tone, commit_link, duration, filled, minute

_TONES: dict[ExitCode, Tone] = {ExitCode.GOOD: "green", ExitCode.FAILED: "red", ExitCode.NO_ANSWER: "yellow"}
_SOURCES = {"measured": "measured by gate", "reported": "reported, not measured by gate"}
_PASSES_LAST = [*OUTCOMES[1:], OUTCOMES[0]]


def run_link(run_id: str) -> Link:
    return Link.to(run_id.rpartition("-")[2][-8:] or run_id, "runs", run_id)


def run_page(repository: str, run: Run) -> Page:
    compared = run.comparison
    notes = [*comparison.places(run), *comparison.notes(run, compared, ())] if compared else run_notes(run)
    sections = [
        Section("", list(notes), filled(_failures(run), _changes(run), _devices(run))),
        *_speed(run),
        Section("", tables=filled(_results(run), _compilations(run))),
    ]
    headline = comparison.headline(run) if compared else run_verdict(run).plain
    return Page(
        f"{'Comparison' if compared else 'Run'} {run_link(run.id)}",
        sections,
        repository,
        verdicts=[(_TONES[run.exit_code], headline)],
        facts=_facts(repository, run),
        download=Link.to("Download the run file", "runs", run.id, "run.json"),
    )


def _facts(repository: str, run: Run) -> dict[str, str]:
    compared = run.comparison
    return {
        "Commit": commit_link(repository, run.commit) or "none",
        "Uncommitted changes": "yes" * run.dirty,
        "Pull request": f"#{run.pr}" if run.pr else "",
        "Base": commit_link(repository, run.base.commit) if run.base else "",
        "Run of the base": run_link(run.base.id) if run.base else "",
        "Accepted": "; ".join(one or "everything" for one in compared.accepted) if compared else "",
        "Started": minute(run.started_at),
        "Took": duration(run.duration_s) if run.duration_s else "",
        "Suite": run.suite,
        "Profile": run.profile,
        "Only": f"-k {run.selection}" if run.selection else "",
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
    """In a comparison, those for which the change is to blame come first."""
    kinds = {(c.test, c.device): c.kind for c in _changes_in(run)}
    rows = [
        [
            *(
                result_link(run, index),
                result.outcome,
                kinds.get((result.test, result.device), "").replace("_", " "),
            ),
            *(run.stack_of(result).label, result.backend, shortened(result.reason or "")),
        ]
        for index, result in enumerate(run.results)
        if result.outcome in WRONG
    ]
    rows.sort(key=lambda row: row[2] != "new failure")
    return Table("Failures", ["Test", "Outcome", "Against the base", "Card", "Backend", "Reason"], rows)


def _changes(run: Run) -> Table:
    """All that the table of failures does not say."""
    failed = {(result.test, result.device) for result in run.results if result.outcome in WRONG}
    changes = [
        one
        for one in _changes_in(run)
        if (one.test, one.device) not in failed or one.kind not in ("new_failure", "already_failing")
    ]
    rows = [
        [
            one.test,
            one.kind.replace("_", " "),
            "blocks" * one.blocking or "accepted" * one.accepted,
            one.device,
            one.reason,
        ]
        for one in sorted(changes, key=lambda one: not one.blocking)
    ]
    return Table("Changes from the base", ["Test", "Change", "Effect", "Device", "Why"], rows)


def _devices(run: Run) -> Table:
    rows = []
    for device in run.devices:
        stack, own = device.stack, Counter(r.outcome for r in run.results if r.device == device.id)
        where = [stack.os, stack.os_kernel, stack.container_image, stack.power_profile]
        setting = [stack.build_flags, *(f"{name}={value}" for name, value in stack.env.items())]
        rows.append(
            [
                *(device.id, stack.label, stack.driver, text.describe_counts(own), stack.compiler),
                *(
                    ", ".join(part for part in where if part not in ("", "unknown")),
                    " ".join(filter(None, setting)),
                ),
            ]
        )
    return Table("Devices", ["Device", "Card", "Driver", "Tests", "Compiler", "System", "Setting"], rows)


def _speed(run: Run) -> Iterator[Section]:
    compared = run.comparison or Comparison(base_commit="")
    yield from benchmarks.sweep_sections(run, compared.sweeps)
    tables = []
    for device in run.devices:
        cells = sorted(
            (c for c in run.benchmarks if c.device == device.id), key=lambda c: (c.control, -c.loss)
        )
        table = benchmarks.cell_table(f"{device.stack.label}, {device.id}", cells, most=len(cells))
        alone = ["Value" if column == "Head" else column for column in table.columns]
        tables.append(table if run.comparison else replace(table, columns=alone))
    if shown := filled(
        *tables, benchmarks.ratio_table(compared.ratios), benchmarks.resource_table(compared.resources)
    ):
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
        [one.test, one.architecture, one.status.replace("_", " "), str(one.registers or ""), one.reason]
        for one in sorted(run.compilations, key=lambda one: one.status == "compiles")
    ]
    columns = ["Kernel", "Architecture", "Status", "Registers", "Reason"]
    return Table("Compiled, which tests nothing", columns, rows)


def failure_at(run: Run, index: str) -> Result:
    if not re.fullmatch("[0-9]{1,9}", index) or int(index) >= len(run.results):
        raise PageNotFound("This run has no such result.")
    if (result := run.results[int(index)]).outcome == "pass":
        raise PageNotFound("That test passed in this run, so it has no failure to show.")
    return result


def case_name(result: Result) -> str:
    return PurePosixPath(result.failure.file).name if result.failure and result.failure.file else ""


def failure_page(repository: str, run: Run, result: Result, case_url: str, *, private: bool) -> Page:
    """`case_url` is empty unless the server has the saved case."""
    stack, name = run.stack_of(result), case_name(result)
    changes = [c for c in _changes_in(run) if c.device == result.device]
    verdict = f"{result.outcome.upper().replace('_', ' ')}: {failure_headline(result, run)}"
    notes = [SOFTWARE_NOTE] * (stack.kind == "software")
    if name:
        notes.append(
            "Replaying runs this commit's code on your machine."
            if case_url
            else f"The server does not have the case {name}. It lies on the machine that made the run."
        )
    return Page(
        result.test,
        [Section("", notes)],
        repository,
        verdicts=[("red" if result.outcome in FAILING else "yellow", verdict)],
        facts={
            "Card": stack.label,
            "Driver": stack.driver,
            "Backend": result.backend,
            "Commit": commit_link(repository, run.commit),
            "Run": run_link(run.id),
            "Source": _SOURCES[run.source],
            "Against the base": "; ".join(
                f"{c.kind.replace('_', ' ')}: {c.reason}" for c in changes if c.test == result.test
            ),
        },
        download=Link.to("Download the case", "cases", name) if case_url else None,
        listings={
            "What happened": result.reason or "",
            "Case and diagnosis": "\n".join(evidence(result.failure)) if result.failure else "",
            "Replay": "\n".join(_replay(run, result, case_url, private=private)) if name else "",
        },
    )


def _replay(run: Run, result: Result, case_url: str, *, private: bool) -> Iterator[str]:
    if re.fullmatch(FULL_HASH, run.commit or "") and not run.bundled:
        yield f"git fetch origin {run.commit}"
        yield f"git checkout {run.commit}"
    if case_url:
        token = ' -H "Authorization: Bearer $GATE_TOKEN"' * private
        yield f"curl -f{token} -o {shlex.quote(case_name(result))} {shlex.quote(case_url)}"
    yield replay_command(case_name(result))
