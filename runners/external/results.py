"""Judging a `[[test]]` command: its log, the way it ended and the evidence of its devices become results."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from gate.engine.hardware.devices import api_of
from gate.engine.judging.error_messages import MAX_COMPARED_CHARS
from gate.engine.records import FAILING, Outcome, Result, Untested
from gate.engine.selection import matcher
from gate.engine.text import masked
from gate.runners.config.schema import TestCommand
from gate.runners.external.device_evidence import DeviceAttribution, DeviceEvidence, without_evidence
from gate.runners.external.shell import Finished
from gate.runners.job import Job, Part
from gate.runners.parsers.logs import NOT_RUN, Log, Row
from gate.runners.parsers.results import (
    MAX_NAME_CHARS,
    mark_self_skip,
    mostly_skipped,
    owners,
    parse_label,
    split_by_device,
    to_result,
    with_unique_names,
)
from gate.runners.system import environment, stacks
from gate.runners.system.environment import MAX_MESSAGE_CHARS, WorkerContext


@dataclass(frozen=True)
class _DeviceRows:
    """The rows that belong to one device."""

    attribution: DeviceAttribution
    rows: list[Row]

    @property
    def backend(self) -> str:
        return self.attribution.device.backend


def judge(job: Job, context: WorkerContext, finished: Finished, log: Log, evidence: DeviceEvidence) -> Part:
    test, selected = evidence.test, matcher(job.selection)
    scrub = partial(environment.scrub, root=context.root)
    bad_ending = _bad_ending(context, finished, log)
    never_ran = _never_ran(finished, log, bad_ending)
    groups = [group for group in _by_device(job, log, evidence) if _is_selected(job, group)]
    some_device_ran = any(not group.attribution.missing_evidence for group in groups)
    devices, results, untested = [], [], []
    for group in groups:
        device, missing_evidence = group.attribution.device, group.attribution.missing_evidence
        prefix = f"{device.backend}/{test.name}"
        rows = list(with_unique_names(group.rows, partial(_clean_name, scrub=scrub)))
        rows = [row for row in rows if selected(f"{prefix}/{row.name}")]
        is_chosen = bool(rows or selected(prefix) or not group.rows)
        named = [(f"{prefix}/{row.name}", _credited(row, missing_evidence)) for row in rows]
        # Only a format that names its devices shows that tests ran on one which gate cannot find.
        absence = "" if any(row.device for row in group.rows) else evidence.absence(group.attribution)
        # The command's ending is reported on the devices that ran, if this one is already no pass.
        excused = (
            some_device_ran
            and missing_evidence
            and (absence or any(row.outcome == "error" for _, row in named))
        )
        if bad_ending and not excused:
            named.append((prefix, bad_ending))
        elif is_chosen and _is_untested(test, group, log):
            named.append((prefix, _nothing_ran(group, finished, context)))
        elif not (missing_evidence or never_ran) and (
            skips := _too_many_skips(job, test, device.backend, rows)
        ):
            named.append((prefix, skips))
        if never_ran and not excused:
            named.append((f"{prefix}/{NOT_RUN}", never_ran))
        if absence:
            named = [(name, row) for name, row in named if row.outcome in FAILING]
        if absence and is_chosen:
            reason, required = context.clean(absence), device.backend in job.backend_names
            untested.append(
                Untested(backend=device.backend, reason=reason, tests=len(rows), required=required)
            )
        if named:
            devices.append(stacks.identify(device, extra_env=context.extra_env, card_name=job.card))
        results += [_result(name, row, group, scrub) for name, row in named]
    return Part(devices, results, untested)


def _is_selected(job: Job, group: _DeviceRows) -> bool:
    return not job.backends or bool({group.backend, group.attribution.device.id} & set(job.backends))


def _by_device(job: Job, log: Log, evidence: DeviceEvidence) -> list[_DeviceRows]:
    """One group for each device that the log names, and for each other backend that the command must test."""
    test = evidence.test
    by_label, unlabelled = split_by_device(log.rows)
    by_id: dict[str, _DeviceRows] = {}
    for label, rows in by_label.items():
        api, index = parse_label(label)
        backend = next((name for name in test.required_backends if api_of(name) == api), api or "unknown")
        attribution = evidence.attribute(backend, index=index, name=log.devices.get(label, ""))
        by_id.setdefault(attribution.device.id, _DeviceRows(attribution, [])).rows.extend(rows)
    groups = list(by_id.values())
    expected = test.required_backends or sorted(job.backend_names)
    if not (expected or groups):
        expected = ["cpu"]  # the command still needs a device on which to report that it broke
    named = {group.backend for group in groups}
    groups += [_DeviceRows(evidence.attribute(backend), []) for backend in expected if backend not in named]
    apis = [api_of(group.backend) for group in groups]
    for row in unlabelled:
        candidates = [groups[index] for index in owners(row, apis)]
        # A failure is blamed on the devices that are known to have run, and is kept even if none is.
        blamed = row.outcome in FAILING and any(
            not group.attribution.missing_evidence for group in candidates
        )
        for group in candidates:
            missing_evidence = group.attribution.missing_evidence
            group.rows.append(
                replace(row, outcome="error", reason=missing_evidence) if blamed and missing_evidence else row
            )
    return [_with_self_skips(group, evidence) for group in groups]


def _with_self_skips(group: _DeviceRows, evidence: DeviceEvidence) -> _DeviceRows:
    test, attribution, backend, rows = evidence.test, group.attribution, group.backend, group.rows
    if not test.log_format.interleaves_output(test.command):
        rows = [
            mark_self_skip(row, backend, test.required_backends, test.skip_pattern(backend)) for row in rows
        ]
    if not attribution.missing_evidence and evidence.is_only_from_skipped(backend, rows):
        why = f"every test that printed evidence.{backend} then skipped itself."
        attribution = without_evidence(attribution.device, why)
    return _DeviceRows(attribution, rows)


def _clean_name(name: str, scrub: Callable[[str], str]) -> str:
    name = masked(name)[:MAX_NAME_CHARS]
    return " ".join(scrub(name).split()) if "/" in name or not name.isprintable() else name


def _credited(row: Row, missing_evidence: str) -> Row:
    """A pass counts only with evidence of the device."""
    return (
        replace(row, outcome="error", reason=missing_evidence)
        if missing_evidence and row.outcome == "pass"
        else row
    )


def _result(test: str, row: Row, group: _DeviceRows, scrub: Callable[[str], str]) -> Result:
    is_long = len(row.reason) > MAX_MESSAGE_CHARS
    return to_result(
        row,
        scrub,
        test=test,
        backend=group.backend,
        device=group.attribution.device.id,
        uncut_reason=scrub(row.reason[: 2 * MAX_COMPARED_CHARS]) if is_long else "",
        mode=row.mode,
        whole_output=row.whole_output,
    )


def _bad_ending(context: WorkerContext, finished: Finished, log: Log) -> Row | None:
    """A row for what went wrong with the command itself, if anything did. No -k hides it."""
    during = f", during {log.in_flight[:MAX_NAME_CHARS]}" if log.in_flight else ""
    ending = f"The command {finished.ending}{during}"
    outcome: Outcome
    if finished.timed_out:
        outcome, message = "timeout", f"{ending}. If it needs longer, raise its timeout_s."
    elif finished.machine_at_fault:
        outcome, message = "error", f"{ending}.{finished.advice}"
    elif finished.signal:
        outcome, message = "crash", f"{ending}."
    elif finished.status and not log.failed and (log.rows or log.gap):
        outcome, message = "fail", f"{ending}, though no test is reported as failing."
        message += f" Its results are not complete: {log.gap}." if log.gap else finished.advice
    elif log.gap:
        outcome, message = "error", f"{ending}, and its results are not complete: {log.gap}."
    elif log.failed and finished.failed_steps > log.failures:
        outcome, message = "error", f"More of the command's steps failed than tests did.{finished.advice}"
    else:
        return None
    return Row("", outcome, f"{message}\n{finished.last_lines(context)}", count=0)


def _never_ran(finished: Finished, log: Log, bad_ending: Row | None) -> Row | None:
    """An error for the tests that a failure kept from running. Unlike the failure, it is never excused."""
    if log.stopped_early:
        cause = log.stopped_early
    elif bad_ending and bad_ending.outcome == "error":
        return None
    elif finished.timed_out or finished.signal:
        cause = f"the command {finished.ending}. Fix that, or leave the test at fault out of the command"
    elif finished.left_out:
        step = finished.left_out[:200]
        cause = f"an earlier step failed, so `{step}` was left out. Give each test program a line of its own"
        cause += " (without `set -e`), or a [[test]] of its own"
    elif log.gap and finished.status:
        cause = f"the command {finished.ending} before its results were complete"
    else:
        return None
    return Row("", "error", f"Some tests did not run: {cause}.", count=0)


def _too_many_skips(job: Job, test: TestCommand, backend: str, rows: list[Row]) -> Row | None:
    declared = [name for command in job.project.config.test for name in command.required_backends]
    if not (skipped := mostly_skipped(rows, backend, declared, test.max_skipped)):
        return None
    advice = (
        "Run it where they can run, or leave them out of the command. "
        "If so many are meant to skip, raise this [[test]]'s max_skipped."
    )
    return Row("", "error", f"{skipped}.\n{advice}", count=0)


def _is_untested(test: TestCommand, group: _DeviceRows, log: Log) -> bool:
    """Whether a backend that had to be tested was not."""
    required = group.backend in test.required_backends or not _ran(log.rows)
    return required and not _ran(group.rows)


def _ran(rows: list[Row]) -> bool:
    return any(row.outcome not in ("skipped", "unsupported") for row in rows)


def _nothing_ran(group: _DeviceRows, finished: Finished, context: WorkerContext) -> Row:
    if group.rows:
        message = f"Every test was skipped or unsupported on {group.backend}."
        return Row("", "error", f"{message}\n{group.rows[0].name[:MAX_NAME_CHARS]}: {group.rows[0].reason}")
    message = f"The command {finished.ending}, and ran no test on {group.backend}."
    return Row("", "error", f"{message}\n{finished.last_lines(context)}")
