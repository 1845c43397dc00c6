"""What a pasted terminal session shows around a program's results: which part of a suite it ran."""

import re

from gate.runners.commands.formats.logs import Log

# A whole run of test-backend-ops lists every op, supported or not, and has always had more than this.
MIN_OPS_IN_A_WHOLE_RUN = 20

_OPS_FILTER = re.compile(r"test-backend-ops(?:\.exe)?(?: +[^\s|;&`]+)*? +(?:-o|-p|--test-file) ")
_SUITE_FILTER = re.compile(
    r"\bcargo (?:test|nextest run)(?: +[^\s|;&`]+)*? +(?:--lib|--bins?|--test|--doc|-p|--package|-E)(?![\w-])"
    r"|\bctest(?: +[^\s|;&`]+)*? +(?:-[RELI]|-LE|--(?:tests|exclude|label)-regex|--rerun-failed)(?![\w-])"
    r"|\bpytest(?: +[^\s|;&`]+)*? +(?:-k|--lf|--last-failed|--deselect|\S+::\S+)(?![\w-])"
    r"|\b[1-9]\d* deselected\b|--gtest_filter=|Google Test filter = "
)
JUNIT_REPORTS = re.compile(r"<(?:\w+:)?testsuites?[\s>/](?:.*</(?:\w+:)?testsuites?>|.*)", re.I | re.S)
_RESULT = re.compile(r"test result: |</(?:\w+:)?testsuites?>")


def filters_suite(text: str) -> bool:
    """Whether a run of cargo, or one that wrote JUnit, shows that it left tests out."""
    return any(_SUITE_FILTER.search(line[:1000]) for line in without_reports(text).splitlines())


def filters_ops(text: str) -> bool:
    return any(_OPS_FILTER.search(line[:1000]) for line in text.splitlines())


def few_ops(log: Log) -> list[str]:
    """The ops in a log of test-backend-ops, if they are too few for a whole run."""
    ops = sorted({row.name.partition("(")[0] for row in log.rows if "(" in row.name})
    return ops if len(ops) < MIN_OPS_IN_A_WHOLE_RUN else []


def without_reports(text: str) -> str:
    """What stands inside a JUnit report is its tests' own output."""
    return JUNIT_REPORTS.sub("", text, count=1)


def after_the_results(text: str) -> str:
    """Of cargo or JUnit. What comes earlier may be a test's own output."""
    return _RESULT.split(text)[-1]
