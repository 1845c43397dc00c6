"""No URL's password is stored or shown, also from records that hold one."""

import pytest

from gate.db import queries
from gate.db.connection import Database, database_url
from gate.db.runs import store
from gate.engine.errors import UsageError
from tests.support.records import on, run_of, unmask

URL = "https://me:hunter2@127.0.0.1:9"
SETTINGS = f"""
env = ["HTTPS_PROXY", "MIRROR"]
build = ["echo {URL}"]

[[test]]
name = "unit"
command = "sh unit.sh {URL}"
format = "junit"
"""
SCRIPT = """
echo "<testsuite><testcase name='a'><failure message='no $1, $MIRROR or $HTTPS_PROXY'/></testcase>"
echo "<testcase name='b[?token=hunter2]'><failure/></testcase><testcase name='b[?token=other]'/></testsuite>"
"""


@pytest.mark.slow
def test_a_run_prints_and_stores_no_password(project):
    project.write("gate.toml", SETTINGS)
    project.write("unit.sh", SCRIPT)
    env = {"HTTPS_PROXY": "me:hunter2@127.0.0.1:9", "MIRROR": f"{URL}/simple"}

    ran = project.run("--junit", "../junit.xml", env=env)

    files = ["../run.json", "../junit.xml", ".gate/gate.db"]
    assert not [name for name in files if b"hunter2" in (project.root / name).read_bytes()]
    assert "https://***@127.0.0.1:9" in ran.out and "hunter2" not in ran.out + ran.err
    assert list(ran.outcomes.values()) == ["fail", "fail", "pass"]  # masking merges no two tests


@pytest.mark.slow
def test_old_records_are_shown_masked_and_share_a_row_with_new_ones(project):
    def run(commit):
        devices = on(env={"MIRROR": URL}, build_flags=f"-DFROM={URL}")
        return run_of({f"fetch[{URL}]": "fail", f"skip[{URL}]": "skipped"}, commit=commit, devices=devices)

    database = Database(database_url(str(file := project.root / "old.db")))
    store(database, old := run(1))
    unmask(file)
    project.write("old.json", old.model_dump_json().replace("***", "me:hunter2"))

    for command in (
        ["import", "old.json"],
        ["report", "--card", "2080 Ti", "--format", "json"],
        ["supported", "--output", "-"],
        ["bisect", "drivers"],
    ):
        ran = project.gate(*command, "--db", file)
        assert ran.code != 2 and "hunter2" not in ran.out + ran.err, ran
        assert command[0] == "import" or "***@" in ran.out, ran
    store(database, run(2))
    with queries.history(database) as history:
        assert [len(entries) for entries in history.configs.values()] == [2]


@pytest.mark.parametrize("password", ["hunter2", "a@hunter2", "a@b/hunter2", "a/hunter2"])
def test_a_databases_password_is_in_no_error(password, tmp_path):
    with pytest.raises(UsageError) as refusal:
        Database(database_url(f"postgresql://me:{password}@/gate?host={tmp_path}&password=hunter2"))

    assert "hunter2" not in str(refusal.value)
