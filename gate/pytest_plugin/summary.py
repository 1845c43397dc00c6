"""gate's section of the summary, and its exit code. It reads only test reports, so it works under xdist."""

import os
from collections.abc import Generator, Iterator
from typing import Any, TypedDict

import pytest

# Most CI systems set the first. The others are for those that do not, and for a job that clears it.
CI_VARIABLES = (
    *("CI", "GITHUB_ACTIONS", "GITLAB_CI", "BUILDKITE", "CIRCLECI", "TRAVIS", "TF_BUILD", "JENKINS_URL"),
    *("BUILD_NUMBER", "TEAMCITY_VERSION", "CODEBUILD_BUILD_ID", "BITBUCKET_BUILD_NUMBER", "bamboo_buildKey"),
)


class ItemReport(TypedDict):
    """What an item tells the summary, in types that xdist can send."""

    backend: str
    device: str  # empty if there is none
    card: str
    kind: str
    judged: bool
    placeholder: bool  # the kernel that `gate init` writes
    optional: bool  # gate.toml lets its backend go untested
    untested: str  # why some of its backend's tests have no device, or only a software one
    cases: int
    notes: list[str]


ITEM_REPORT = pytest.StashKey[ItemReport]()


class SessionSummary:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._items: dict[str, ItemReport] = {}  # by node id
        # Read now, since the project's tests may set these variables.
        self._in_ci = any(os.environ.get(n, "").lower() not in ("", "0", "false") for n in CI_VARIABLES)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, None]:
        outcome = yield
        if ITEM_REPORT in item.stash:
            outcome.get_result().gate_item = item.stash[ITEM_REPORT]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if item := getattr(report, "gate_item", None):
            self._items[report.nodeid] = item

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        # Not 5, "no tests collected", which many scripts let through.
        if session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED) and self._gaps():
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        gaps = self._gaps()
        if not (gaps or (self._items and self._runs_tests)):
            return
        terminalreporter.section("gate")
        for line in self._lines():
            terminalreporter.line(line)
        if gaps:
            terminalreporter.line(f"NO ANSWER: {'; '.join(gaps)}", red=True, bold=True)

    @property
    def _runs_tests(self) -> bool:
        only_lists = ("collectonly", "setuponly", "showfixtures", "show_fixtures_per_test", "cacheshow")
        return not any(self._config.getoption(name, False) for name in only_lists)

    @property
    def _judged(self) -> list[ItemReport]:
        return [item for item in self._items.values() if item["judged"]]

    def _gaps(self) -> list[str]:
        if not self._runs_tests or hasattr(self._config, "workerinput"):  # an xdist worker sees only a part
            return []
        tested = {name for item in self._judged for name in (item["backend"], item["device"])}
        idle = [name for name in dict.fromkeys(self._config.getoption("gate_backend")) if name not in tested]
        gaps = [f"no kernel was judged on {name}, which --gate-backend requires" for name in idle]
        if self._items and not (gaps or tested):
            return ["no kernel was judged"]
        if tested and all(item["placeholder"] for item in self._judged):
            gaps.append("only the placeholder from `gate init` was tested: declare your kernels in the suite")
        return [*gaps, *self._untested_backends(idle)]

    def _untested_backends(self, reported: list[str]) -> Iterator[str]:
        chosen = self._config.getoption("gate_backend")
        for backend in sorted({item["backend"] for item in self._items.values()} - set(reported)):
            items = [item for item in self._items.values() if item["backend"] == backend]
            cause = next((item["untested"] for item in items if item["untested"]), "")
            if not (cause or any(item["judged"] for item in items)):
                cause = "each of its tests was skipped"
            if cause and backend in chosen:
                yield f"{backend} was not tested, because {cause}"
            elif cause and self._in_ci and not chosen and not all(item["optional"] for item in items):
                yield (
                    f"{backend} was not tested, because {cause}. In CI every backend of the suite is needed: "
                    "choose others with --gate-backend, or add it to optional_backends under [cards]"
                )

    def _lines(self) -> list[str]:
        from gate.engine.text import SOFTWARE_NOTE, counted

        judged, option = self._judged, self._config.option
        lines = []
        for device, card in sorted({(item["device"], item["card"]) for item in judged}):
            cases = [item["cases"] for item in judged if (item["device"], item["card"]) == (device, card)]
            effort = f"{counted(sum(cases), 'case')}, {option.gate_profile} profile, seed {option.gate_seed}"
            lines.append(f"{device}: {counted(len(cases), 'test')} judged on {card} ({effort})")
        lines += dict.fromkeys(note for item in self._items.values() for note in item["notes"])
        kinds = {item["kind"] for item in judged}
        if "gpu" not in kinds:
            note = f" {SOFTWARE_NOTE}" if "software" in kinds else ""
            lines.append(f"No GPU was tested.{note}")
        return lines
