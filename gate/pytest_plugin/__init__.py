"""The pytest plugin: a suite's tests as pytest items. docs/guides/pytest.md describes it.

This loads in every pytest run on the machine, so the engine is imported only once a suite is met.
"""

from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from gate.pytest_plugin import collect
from gate.pytest_plugin.summary import SessionSummary


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gate", "gate: testing GPU kernels against their references")
    group.addoption(
        "--gate-profile",
        default="smoke",
        type=str.lower,
        choices=("smoke", "full"),
        help="How much to test. Default: smoke.",
    )
    group.addoption(
        "--gate-seed", default=0, type=int, metavar="N", help="The same seed gives the same cases everywhere."
    )
    group.addoption(
        "--gate-backend",
        default=[],
        action="extend",
        type=lambda names: [name.strip().lower() for name in names.split(",")],
        metavar="B",
        help="Use this backend (cuda) or device (cuda:1), and require it. Repeatable.",
    )
    group.addoption("--gate-no-build", action="store_true", help="Skip the build steps in gate.toml.")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gate_kernel: one of gate's tests of a kernel on a device")
    config.pluginmanager.register(SessionSummary(config), "gate-summary")
    source = getattr(config, "args_source", None)  # new in pytest 7.2
    if source and source.name == "TESTPATHS":
        config.args = [*config.args, *map(str, collect.beside_testpaths(config))]


@pytest.hookimpl(hookwrapper=True)  # the old style, which pytest 7 has too
def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> Generator[None, Any, None]:
    outcome = yield
    if outcome.excinfo or not (suite := collect.suite_at(file_path, parent.session)):
        return
    from gate.pytest_plugin.items import SuiteFile

    others = outcome.get_result()
    if not collect.has_pytest_tests(suite.path):  # a Module imports the suite into this process
        others = [node for node in others if not isinstance(node, pytest.Module)]
    outcome.force_result([SuiteFile.from_parent(parent, path=suite.path, folder=suite.folder), *others])
