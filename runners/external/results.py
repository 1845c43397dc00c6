"""Tests that skip themselves. A Rust test can only print why and return, which cargo counts as ok.

From a command's log and the way that it ended, to results.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from gate.engine.hardware.devices import api_of
from gate.engine.judging.error_messages import MAX_COMPARED_CHARS
from gate.engine.records import FAILING, Outcome, Result, Untested
from gate.engine.selection import matcher
from gate.engine.text import masked
from gate.runners.config.schema import MAX_SKIPPED, TestCommand
from gate.runners.external.device_evidence import DeviceAttribution, DeviceEvidence, doubted
from gate.runners.external.shell import Finished
from gate.runners.job import Job, Part
from gate.runners.parsers.logs import NOT_RUN, Log, Row, distinct
from gate.runners.system import environment, stacks
from gate.runners.system.environment import MAX_MESSAGE_CHARS, WorkerContext
from gate.runners.system.hardware import runs_on_cpu

# "skipping: no adapter", "[WARN gpu] SKIP f16", "no shaderFloat16, skipping this test"; not "3 skipped"
_USUAL = r"(?i)(?:^|[,;:.(\[\]-])\s{0,4}skip(?:ped|ping)?(?![\w-]|\s{0,4}[:=]\s{0,4}\d|\s(?:\d|conn))"
_GPU_APIS = {"cuda", "vulkan", "rocm", "metal", "sycl", "opencl", "webgpu", "mps", "xpu"}
_FOR_THE_CPU = re.compile(
    r"(?:^|[:./\[-])(?:test_?)?cpu(?![a-z])", re.I
)  # test_add[cpu], but not matches_cpu


MAX_NAME_CHARS = 500


def as_run_on(backend: str, row: Row, test: TestCommand) -> Row:
    return row if _interleaved(test) else as_admitted(backend, row, test.owed, test.skip_pattern(backend))


def as_admitted(backend: str, row: Row, backends: list[str], pattern: str | None = None) -> Row:
    """The row, as `skipped` if it passed and its own output says that it skipped this one of `backends`."""
    if row.outcome == "pass" and (line := _admission(backend, row.printed, backends, pattern)):
        return replace(row, outcome="skipped", reason=f"it is reported as passing, but printed: {line}")
    return row


def _interleaved(test: TestCommand) -> bool:
    """Uncaptured tests in several threads print into each other's rows, differently each time."""
    uncaptured = test.format == "cargo" and re.search("--no-?capture", test.command)
    return bool(uncaptured) and not re.search(r"(?i)test[-_]threads[= ]1\b", test.command)


def _admission(backend: str, printed: str, backends: list[str], pattern: str | None) -> str | None:
    lines = printed.splitlines()
    if pattern is None and not runs_on_cpu(backend):
        others = {api_of(other) for other in backends if not runs_on_cpu(other)} - {api_of(backend)}
        pattern = _USUAL
        lines = [line for line in lines if _names(line, {api_of(backend)}) or not _names(line, others)]
    return next((line for line in lines if re.search(pattern, line)), None) if pattern else None


def _names(line: str, apis: set[str]) -> bool:
    return any(api in line.lower() for api in apis)


def mostly_skipped(
    backend: str, rows: list[Row], declared: Collection[str], limit: float = MAX_SKIPPED
) -> str:
    """Says how many of a backend's tests skipped, if that is too many. `declared` are the project's backends.

    Tests of another backend are left out, and so is what the backend does not support.
    """
    own, others = api_of(backend), set(map(api_of, declared))
    if not runs_on_cpu(backend):
        others |= {"cpu", *_GPU_APIS}
    ran, skipped = 0, []
    for row in rows:
        did_skip = row.outcome == "skipped" and not row.expected_to_fail
        named = _words(row.name)
        if _FOR_THE_CPU.search(row.name):
            named.add("cpu")
        if did_skip and not named & {own, *others}:
            named = _words(_first_line(row.reason))
        if row.outcome == "unsupported" or (named & others and own not in named):
            continue
        if did_skip:
            skipped.append(row)
        else:
            ran += row.count
    count = sum(row.count for row in skipped)
    if count <= limit * (ran + count):
        return ""
    example = f"{skipped[0].name[:200]} ({_first_line(skipped[0].reason)})"
    return f"{count:,} of {ran + count:,} tests skipped on {backend}, such as {example}"


def _first_line(reason: str) -> str:
    return reason.partition("\n")[0][:200]


def _words(text: str) -> set[str]:
    return set(map(api_of, re.findall(r"[A-Za-z]+", text))) - {"cpu"}


def only_skippers_saw(backend: str, rows: list[Row], test: TestCommand) -> bool:
    """Whether each test that names the device then skipped itself, so that what passed never used it.

    One such test proves nothing: a suite that opens its device once names it in whichever test comes first.
    """
    pattern = test.pattern(backend)
    witnesses = [row for row in rows if pattern and re.search(pattern, row.printed, re.M)]
    return len(witnesses) > 1 and all(row.outcome == "skipped" for row in witnesses)


@dataclass(frozen=True)
class _Share:
    """The rows that belong to one device."""

    place: DeviceAttribution
    rows: list[Row]


def judge(job: Job, context: WorkerContext, finished: Finished, log: Log, evidence: DeviceEvidence) -> Part:
    test, selected = evidence.test, matcher(job.selection)
    trouble = _trouble(context, finished, log)
    never_ran = _never_ran(finished, log, trouble)
    shares = [share for share in _shares(job, log, evidence) if _wanted(job, share.place)]
    witnessed = any(not share.place.doubt for share in shares)
    devices, results, untested = [], [], []
    for share in shares:
        device, doubt = share.place.device, share.place.doubt
        prefix = f"{device.backend}/{test.name}"
        rows = [row for row in _distinct(share.rows, context) if selected(f"{prefix}/{row.name}")]
        is_chosen = bool(rows or selected(prefix) or not share.rows)
        named = [(f"{prefix}/{row.name}", _credited(row, doubt)) for row in rows]
        # Only a format that names its devices shows that tests ran on one which gate cannot find.
        absence = "" if any(row.device for row in share.rows) else evidence.absence(share.place)
        excused = witnessed and doubt and (absence or any(row.outcome == "error" for _, row in named))
        if trouble and not excused:
            named.append((prefix, trouble))
        elif is_chosen and _idle(test, share, log):
            named.append((prefix, _nothing_ran(share, finished, context)))
        elif not (doubt or never_ran) and (too_few := _mostly_skipped(job, test, device.backend, rows)):
            named.append((prefix, too_few))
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
        results += [_result(name, share.place, row, context) for name, row in named]
    return Part(devices, results, untested)


def _wanted(job: Job, place: DeviceAttribution) -> bool:
    return not job.backends or bool({place.device.backend, place.device.id} & set(job.backends))


def _shares(job: Job, log: Log, evidence: DeviceEvidence) -> list[_Share]:
    test = evidence.test
    by_device: dict[str, list[Row]] = {}
    for row in log.rows:
        by_device.setdefault(row.device, []).append(row)
    unplaced = by_device.pop("", [])
    shares: dict[str, _Share] = {}
    for label, rows in by_device.items():
        family, index = re.findall(r"^(.*?)(\d{0,4})$", label, re.S)[0]
        api = api_of(re.sub(r"[^\w-]", "", family)[:40]) or "unknown"
        backend = next((one for one in test.owed if api_of(one) == api), api)
        place = evidence.place(backend, index=int(index or 0), name=log.devices.get(label, ""))
        shares.setdefault(place.device.id, _Share(place, [])).rows.extend(rows)
    found = {share.place.device.backend for share in shares.values()}
    # A command that owes no backend still needs a device on which to report that it broke.
    expected = test.owed or sorted(job.backend_names) or ["cpu"] * (not found)
    missing = [backend for backend in expected if backend not in found]
    everywhere = [*shares.values(), *(_Share(evidence.place(backend), []) for backend in missing)]
    for row in unplaced:
        owners = _owners(row, everywhere)
        # A failure is blamed on the devices that are known to have run, and is kept even if none is.
        blamed = row.outcome in FAILING and any(not share.place.doubt for share in owners)
        for share in owners:
            doubt = share.place.doubt
            share.rows.append(replace(row, outcome="error", reason=doubt) if blamed and doubt else row)
    return [_without_skips(share, test) for share in everywhere]


def _without_skips(share: _Share, test: TestCommand) -> _Share:
    place, backend = share.place, share.place.device.backend
    rows = [as_run_on(backend, row, test) for row in share.rows]
    if not place.doubt and only_skippers_saw(backend, rows, test):
        place = doubted(place.device, f"every test that printed evidence.{backend} then skipped itself.")
    return _Share(place, rows)


def _owners(row: Row, shares: list[_Share]) -> list[_Share]:
    own = row.named_for([api_of(share.place.device.backend) for share in shares])
    return shares if own is None else [shares[own]]


def _distinct(rows: list[Row], context: WorkerContext) -> Iterator[Row]:
    def scrubbed(name: str) -> str:
        if "/" in (name := masked(name)[:MAX_NAME_CHARS]) or not name.isprintable():
            return " ".join(environment.scrub(name, context.root).split())
        return name

    return distinct(rows, scrubbed)


def _credited(row: Row, doubt: str) -> Row:
    return replace(row, outcome="error", reason=doubt) if doubt and row.outcome == "pass" else row


def _result(test: str, place: DeviceAttribution, row: Row, context: WorkerContext) -> Result:
    return Result(
        test=test,
        backend=place.device.backend,
        device=place.device.id,
        outcome=row.outcome,
        cases=row.count if row.outcome == "pass" or row.outcome in FAILING else 0,
        reason=None if row.outcome == "pass" else _shortened(row.reason, context) or "no reason was given",
        uncut_reason=_uncut(row.reason, context),
        mode=row.mode,
        whole_output=row.whole_output,
    )


def _uncut(reason: str, context: WorkerContext) -> str:
    if len(reason) <= MAX_MESSAGE_CHARS:
        return ""
    return environment.scrub(reason[: 2 * MAX_COMPARED_CHARS], context.root)


def _shortened(reason: str, context: WorkerContext) -> str:
    """Both ends are kept, since a traceback has its cause last."""
    if len(reason) > MAX_MESSAGE_CHARS:
        start, end = (environment.scrub(part, context.root) for part in (reason[:20_000], reason[-20_000:]))
        reason = start if len(start) <= MAX_MESSAGE_CHARS else f"{start[:500]}\n[cut]\n{end[-1400:]}"
    return context.clean(reason)


def _trouble(context: WorkerContext, finished: Finished, log: Log) -> Row | None:
    """What is wrong with the run as a whole, beyond any row. No -k hides it."""
    during = f", during {log.in_flight[:MAX_NAME_CHARS]}" if log.in_flight else ""
    ending = f"The command {finished.ending}{during}"
    outcome: Outcome
    if finished.timed_out:
        outcome, words = "timeout", f"{ending}. If it needs longer, raise its timeout_s."
    elif finished.machine_at_fault:
        outcome, words = "error", f"{ending}.{finished.advice}"
    elif finished.signal:
        outcome, words = "crash", f"{ending}."
    elif finished.status and not log.failed and (log.rows or log.gap):
        outcome, words = "fail", f"{ending}, though no test is reported as failing."
        words += f" Its results are not complete: {log.gap}." if log.gap else finished.advice
    elif log.gap:
        outcome, words = "error", f"{ending}, and its results are not complete: {log.gap}."
    elif log.failed and finished.failed_steps > log.failures:
        outcome, words = "error", f"More of the command's steps failed than tests did.{finished.advice}"
    else:
        return None
    return Row("", outcome, f"{words}\n{finished.last_lines(context)}", count=0)


def _never_ran(finished: Finished, log: Log, trouble: Row | None) -> Row | None:
    """A failure can be excused as old or known. The tests that it kept from running cannot."""
    if log.stopped_early:
        cause = log.stopped_early
    elif trouble and trouble.outcome == "error":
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


def _mostly_skipped(job: Job, test: TestCommand, backend: str, rows: list[Row]) -> Row | None:
    declared = [owed for command in job.project.config.test for owed in command.owed]
    if not (skipped := mostly_skipped(backend, rows, declared, test.max_skipped)):
        return None
    advice = (
        "Run it where they can run, or leave them out of the command. "
        "If so many are meant to skip, raise this [[test]]'s max_skipped."
    )
    return Row("", "error", f"{skipped}.\n{advice}", count=0)


def _idle(test: TestCommand, share: _Share, log: Log) -> bool:
    """Whether a backend that had to be tested was not."""
    owed = share.place.device.backend in test.owed or not _ran(log.rows)
    return owed and not _ran(share.rows)


def _ran(rows: list[Row]) -> bool:
    return any(row.outcome not in ("skipped", "unsupported") for row in rows)


def _nothing_ran(share: _Share, finished: Finished, context: WorkerContext) -> Row:
    if share.rows:
        words = f"Every test was skipped or unsupported on {share.place.device.backend}."
        return Row("", "error", f"{words}\n{share.rows[0].name[:MAX_NAME_CHARS]}: {share.rows[0].reason}")
    words = f"The command {finished.ending}, and ran no test on {share.place.device.backend}."
    return Row("", "error", f"{words}\n{finished.last_lines(context)}")
