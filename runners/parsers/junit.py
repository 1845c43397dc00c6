"""JUnit XML, as pytest, GoogleTest, CTest and nextest write it.

It is read as a stream, so that the failures in a report that breaks off are kept.
"""

import re
from dataclasses import dataclass, field
from xml.parsers import expat

from gate.engine.records import FAILING, Outcome
from gate.runners.parsers.logs import Log, Row, plain

# From the start of the first report to the end of the last.
REPORTS = re.compile(r"<(?:\w+:)?testsuites?[\s>/](?:.*</(?:\w+:)?testsuites?>|.*)", re.I | re.S)
MAX_NESTING = 100

_ROOT = re.compile(rb"<(?:\w+:)?testsuites?[\s>/]", re.I)
_ROOT_OR_CASE = re.compile(rb"<(?:\w+:)?test(?:suites?|case)[\s>/]", re.I)
_CONTROL_REFERENCE = re.compile(
    r"&#(?:0*27|x0*1b);\[[0-9;]*[a-z]|&#(?:0*[12]?\d|0*3[01]|x0*1?[\da-f]);", re.I
)
_VERDICTS: dict[str, Outcome] = {
    "failure": "fail",
    "error": "fail",  # the test's own error, such as a failed import; gate's `error` is the machine's
    "rerunfailure": "fail",
    "rerunerror": "fail",
    "flakyfailure": "flaky",
    "flakyerror": "flaky",
    "skipped": "skipped",
}
_STATUSES: dict[str, Outcome] = {
    **dict.fromkeys(("fail", "failed", "failure", "error"), "fail"),
    **dict.fromkeys(("notrun", "disabled", "skipped", "skip", "suppressed", "ignored"), "skipped"),
}
_WORST_FIRST: tuple[Outcome, ...] = ("fail", "flaky", "error", "skipped")
# CTest writes each test that it could not start as <skipped>, though it counts only these as skipped.
_CTEST_SKIP = re.compile(r"SKIP_|Disabled$|Skipped$")
_NEVER_STARTED = ("1970-01-01T", "1969-12-31T")  # GoogleTest's timestamp, in any time zone


class _BadXml(Exception):
    pass


class _Ended(Exception):
    """The root has closed, at this byte."""


@dataclass
class _Element:
    tag: str
    attributes: dict[str, str]
    failures_before: int
    text: list[str] = field(default_factory=list)
    verdicts: list[tuple[Outcome, str]] = field(default_factory=list)
    output: str = ""
    expected_to_fail: bool = False


class _XmlReport:
    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.printed: list[str] = []
        self.open: list[_Element] = []
        self.stopped_early = ""
        self._failures = 0

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        if len(self.open) > MAX_NESTING:
            raise _BadXml("the XML nests too deeply")
        lowered = {key.lower(): value.strip() for key, value in attributes.items()}
        self.open.append(_Element(tag.rpartition(":")[2].lower(), lowered, self._failures))

    def text(self, text: str) -> None:
        self.open[-1].text.append(text)

    def close(self, *, complete: bool) -> None:
        element = self.open.pop()
        text, attributes = "".join(element.text).strip(), element.attributes
        if element.tag in _VERDICTS:
            self._take_verdict(element, text)
        elif element.tag in ("system-out", "system-err"):
            self.printed.append(text)
            self.open[-1].output += f"{text}\n"
        elif element.tag == "property":
            self.printed.append(f"{attributes.get('name', '')}: {attributes.get('value', text)}")
        elif element.tag == "testcase" and attributes.keys() == {"time"} and not element.verdicts:
            self.stopped_early = "pytest was interrupted during a test"  # which it then leaves nameless
        elif element.tag == "testcase":
            row = self._case(element)
            if self._failures and _skipped_by_fail_fast(element):
                self.stopped_early = "GoogleTest stopped at a failure; remove --gtest_fail_fast"
            if complete or row.outcome in FAILING:
                self._add(row)
        elif element.tag in ("testsuite", "testsuites"):
            self._close_suite(element)
        elif self.open:
            self.open[-1].verdicts += element.verdicts

    def _take_verdict(self, verdict: _Element, text: str) -> None:
        case, message = self.open[-1], verdict.attributes.get("message", "")
        outcome, reason = _VERDICTS[verdict.tag], text if message in text else f"{message}\n{text}".strip()
        if outcome == "skipped" and _could_not_start(case, message):
            outcome, reason = "error", f"CTest could not run it: {reason}"
        elif verdict.tag == "error" and message == "collection failure":
            self.stopped_early = "pytest could not collect a test file; fix it, or leave it out with --ignore"
        elif verdict.tag == "error" and message == "internal error":
            self.stopped_early = "pytest ended in an internal error"
        case.expected_to_fail |= verdict.attributes.get("type") == "pytest.xfail"
        case.verdicts.append((outcome, reason))

    def take_unparsed(self, data: bytes) -> None:
        if re.search(rb"<(?:failure|error)(?: \w+=|/?>)", data) and re.search(rb"</testcase>", data):
            self._add(Row("unreadable", "fail", "a failure stands in a part of the XML that cannot be read"))
        self.printed.append(data.decode(errors="replace"))

    def _add(self, row: Row) -> None:
        self.rows.append(row)
        if row.outcome in FAILING:
            self._failures += 1

    def _case(self, case: _Element) -> Row:
        suites = [element.attributes.get("name", "") for element in self.open if element.tag == "testsuite"]
        owners = [case.attributes["classname"]] if case.attributes.get("classname") else suites
        name = "::".join(dict.fromkeys(filter(None, [*owners, case.attributes.get("name") or "unnamed"])))
        statuses = [case.attributes.get(key, "").lower() for key in ("status", "result")]
        verdicts = case.verdicts + [(_STATUSES[status], "") for status in statuses if status in _STATUSES]
        for outcome in _WORST_FIRST:
            if reasons := [reason for verdict, reason in verdicts if verdict == outcome]:
                reason = "\n".join(filter(None, reasons))
                # CTest says only "Failed", and the rest is output.
                whole_output = outcome in ("fail", "error") and "\n" not in reason
                if whole_output:
                    reason = f"{reason}\n{case.output}".strip()
                reason = reason or f"the report marks it as {outcome}"
                return Row(
                    name, outcome, reason, expected_to_fail=case.expected_to_fail, whole_output=whole_output
                )
        return Row(name, "pass", printed=case.output)

    def _close_suite(self, suite: _Element) -> None:
        """A suite can fail outside any test, as when its set-up does."""
        name = suite.attributes.get("name") or suite.tag
        reasons = [reason for outcome, reason in suite.verdicts if outcome in FAILING]
        counts_failures = any(suite.attributes.get(key, "").strip("0.") for key in ("failures", "errors"))
        if reasons or (counts_failures and self._failures == suite.failures_before):
            reason = "\n".join(reasons) or "the suite counts failures that it does not list"
            self._add(Row(name, "fail", reason))


def _could_not_start(case: _Element, message: str) -> bool:
    by_ctest = case.attributes.get("status") == "notrun" and "result" not in case.attributes
    return by_ctest and bool(message) and not _CTEST_SKIP.match(message)


def _skipped_by_fail_fast(case: _Element) -> bool:
    """After a failure, GoogleTest's fail-fast marks the remaining tests as skipped."""
    never_started = case.attributes.get("timestamp", "").startswith(_NEVER_STARTED)
    return case.attributes.get("result") == "skipped" and never_started


def read(text: str) -> Log:
    """Other output may stand before, between and after reports. Past a flaw, reading goes on case by case."""
    data = _CONTROL_REFERENCE.sub(_whitespace_only, plain(text)).encode(errors="replace")
    if not (first := _ROOT.search(data)):
        return Log(gap="it holds no <testsuite> element", printed=text)
    # Parsing starts at the root, so no declaration is ever read, and no entity can expand.
    if b"<!ENTITY" in data[: first.start()]:
        return Log(gap="the XML declares entities, which gate refuses to expand")
    report, gap, position = _XmlReport(), "", 0
    while root := (_ROOT_OR_CASE if gap else _ROOT).search(data, position):
        report.take_unparsed(data[position : root.start()])
        length, problem = _parse(memoryview(data)[root.start() :], report)
        position = root.start() + max(length, 1)
        if problem and not gap:
            line = data.count(b"\n", 0, position) + 1
            gap = f"{problem} at line {line}"
    report.take_unparsed(data[position:])
    return Log(report.rows, gap, printed="\n".join(report.printed), stopped_early=report.stopped_early)


def _whitespace_only(reference: re.Match[str]) -> str:
    """XML forbids the other control characters, but test runners write them."""
    return reference[0] if re.fullmatch(r"&#(?:0*(?:9|10|13)|x0*[9ad]);", reference[0], re.I) else ""


def _parse(data: memoryview, report: _XmlReport) -> tuple[int, str]:
    """Read one report. Returns how many bytes that took, and what was wrong with it."""
    parser = expat.ParserCreate("utf-8")

    def end(_: str) -> None:
        report.close(complete=True)
        if not report.open:
            raise _Ended(parser.CurrentByteIndex)

    parser.StartElementHandler, parser.EndElementHandler = report.start, end
    parser.CharacterDataHandler = report.text
    try:
        for offset in range(0, len(data), 1 << 16):
            parser.Parse(data[offset : offset + (1 << 16)], False)
        parser.Parse(b"", True)
    except _Ended as ended:
        return ended.args[0], ""
    except _BadXml as error:
        problem = str(error)
    except expat.ExpatError as error:
        problem = f"the XML breaks off ({expat.ErrorString(error.code)})"
    while report.open:
        report.close(complete=False)
    return parser.CurrentByteIndex, problem
