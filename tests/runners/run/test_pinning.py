import tomllib

import pytest

from tests.support.suites import SUITE, silu

pytestmark = pytest.mark.slow

TWO_FAULTS = """
def faults(case):
    if case.rows > 2 and case.cols % 4 == 0:
        raise ValueError("too many rows")
    return case.cols % 4 != 0

declare("twice", faults)
declare("always", lambda case: 1e9)
"""
CONFIG = """# kept
[[test]]
name = "unit"
command = "cat unit.xml"
format = "junit"
"""
RESULTS = """<testsuite><testcase name="good"/>
<testcase name="sums (odd)"><failure message="expected [1], got &quot;2&quot;"/></testcase></testsuite>"""


def test_a_project_with_old_faults_starts_green_and_still_sees_a_new_one(project):
    project.write("gate_suite.py", SUITE.format(TWO_FAULTS))
    project.write("unit.xml", RESULTS)
    (config := project.root / "gate.toml").write_bytes(CONFIG.replace("\n", "\r\n").encode())

    pinning = project.run("--pin-failures")
    after = project.run()
    project.write("gate_suite.py", SUITE.format(TWO_FAULTS.replace("!= 0", "!= 0 or case.cols == 8")))
    worse = project.run("-k", "twice")

    entries = tomllib.loads(config.read_text())["known_failure"]
    assert (pinning.code, after.code, worse.code) == (1, 0, 1), (pinning, after, worse)
    assert config.read_bytes().startswith(b"# kept\r\n")
    assert len(pinning.results[silu("twice")]["further"]) == 1
    assert len(entries) == 4
    assert all((project.root / entry["case"]).is_file() for entry in entries if "case" in entry)
