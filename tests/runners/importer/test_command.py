import csv
import io
import json
import textwrap
import zipfile

import numpy as np
import pytest
from sqlalchemy import select

from gate.db import tables
from gate.db.connection import Database, database_url
from gate.db.runs import load
from tests.support.external import junit, shown
from tests.support.importer import DATA, output

pytestmark = pytest.mark.slow

HOSTILE = "[red]<b>x</b>'; DROP TABLE runs; -- $(touch made) | {{7*7}} \x1b[2J\x00"


def stored(project):
    database = Database(database_url(str(project.root / ".gate/gate.db")))
    with database.reading() as connection:
        ids = connection.scalars(select(tables.runs.c.id).order_by(tables.runs.c.number)).all()
    return [load(database, run_id) for run_id in ids]


def test_each_file_is_all_or_nothing_and_a_second_import_changes_nothing(project, snapshot):
    table = (DATA / "field-tests.csv").read_text()
    project.write(
        "bad.csv", table.replace("f47e370", "0ddba11") + "2026-11-11,ea4c8a8,T4,,cuda,add,maybe,,\n"
    )
    project.write("good.csv", table)
    log = project.write("log.txt", output("lookalike-ops-old-layout.txt"))

    first = project.gate("import", "bad.csv", "good.csv", "absent.csv", "log.txt")

    before = stored(project)
    assert first.code == 2, first
    assert first.err == snapshot
    assert first.out == snapshot
    assert (len(before), {run.commit for run in before}) == (20, {"f47e370", "ea4c8a8", None})

    project.commit()  # the folder is a repository now, which the records would name
    (project.root / "windows.csv").write_bytes(table.replace("\n", "\r\n").encode("utf-8-sig"))
    with log.open() as pasted:
        second = project.gate("import", "windows.csv", "-", stdin=pasted)

    assert second.code == 0, second
    assert second.out == snapshot
    assert stored(project) == before


def test_hostile_names_stay_text(project):
    file = io.StringIO()
    csv.writer(file).writerows(
        [["card", "test", "outcome", "commit"], [HOSTILE, HOSTILE, "fail", "--output=made"]]
    )
    project.write("table.csv", file.getvalue())
    project.commit()

    ran = project.gate("import", "table.csv", "--backend", "cuda")

    (run,) = stored(project)
    as_text = HOSTILE.partition(" \x1b")[0]
    assert (run.results[0].test, run.devices[0].stack.card, run.commit) == (as_text, as_text, "--output=made")
    assert as_text in ran.out
    assert not list(project.root.glob("made*"))


def test_a_commit_is_resolved_where_the_repository_has_it(project, read):
    commit, log = project.commit(), output("test-backend-ops.test.mesa22.3.6.txt")
    project.git("tag", "--annotate", "--message=Release", "v1")
    table = "commit,card,backend,test,outcome\n{},T4,cuda,add,pass\n"

    (head,) = read(log, project.root, commit="HEAD")
    (elsewhere,) = read(log, commit=commit[:8].upper())
    (tag,), (branch,), (dirty,) = (
        read(table.format(name), project.root) for name in ("v1", "main", "v1-dirty")
    )

    assert (head.commit, head.tree) == (commit, project.git("rev-parse", "HEAD^{tree}"))
    assert head.committed_at.timestamp() == int(project.git("show", "--format=%ct"))
    assert (elsewhere.commit, elsewhere.tree) == (commit[:8], None)
    assert read(log, project.root, commit=commit[:8])[0].id == elsewhere.id
    assert read(log, commit=commit)[0].id == head.id
    assert [(run.commit, run.dirty) for run in (tag, branch, dirty)] == [
        (commit, False),
        ("main", False),
        (commit, True),
    ]


def test_a_dry_run_shows_what_is_read_and_stores_nothing(project, snapshot):
    with (DATA / "outputs/lookalike-bench-cuda-old.txt").open() as pasted:
        ran = project.gate("import", "--dry-run", "-", stdin=pasted)

    assert ran.code == 0, ran
    assert ran.out == snapshot
    assert not list(project.root.iterdir())


def test_each_comment_of_a_thread_stands_alone(project, snapshot):
    without_device = "  GELU(type=f32,v=0): [GELU] NaN at index 5 (CUDA0=nan CPU=1.0) FAIL"
    bodies = [output("lookalike-bench-cuda-old.txt"), "Thanks!", without_device]
    heading = "author:\tuser{}\nassociation:\tnone\nedited:\tfalse\nstatus:\tnone\n--\n{}\n--\n"
    project.write("thread.txt", "".join(heading.format(*pair) for pair in enumerate(bodies, 1)))

    whole = project.gate("import", "thread.txt")
    for_all = project.gate("import", "thread.txt", "--driver", "580.95.05")
    for_one = project.gate("import", "thread.txt", "--card", "T4", "--backend", "cuda", "--comment", "3")

    assert (whole.code, for_all.code, for_one.code) == (2, 2, 0), (whole, for_all, for_one)
    assert whole.err == snapshot
    assert for_all.err == snapshot
    outcomes = [(run.devices[0].stack.card, [row.outcome for row in run.results]) for run in stored(project)]
    assert outcomes == [("RTX 2080 Ti", []), ("T4", ["fail"])]
    assert project.gate("import", "thread.txt", "--comment", "2").err == snapshot


def test_a_pasted_run_file_is_stored_and_says_why_it_tested_nothing(project):
    run = project.run("--backend", "cuda", "-k", "silu", "--db", "own.db").run
    body = f"From my laptop:\n\n```json\n{json.dumps(run, indent=1)}\n```\nThanks!\n"
    project.write("comment.md", body + output("lookalike-bench-cuda-old.txt"))
    project.write("thread.txt", "author:\tuser\nassociation:\tnone\n--\n" + textwrap.indent(body, "> "))
    project.write("cut.md", body[:400])

    ran = project.gate("import", "comment.md", "thread.txt", "cut.md")

    assert [run.source for run in stored(project)] == ["measured", "reported"], ran
    assert stored(project)[0].id == run["id"]
    assert "thread.txt" in ran.out and "thread.txt" not in ran.err
    assert "-k 'silu'" in ran.out
    assert run["untested"][0]["reason"].split()[0] in ran.out.partition("-k 'silu'")[2]
    assert "cut.md" in ran.err


def test_a_saved_case_is_pointed_to_replay(project, snapshot):
    np.savez_compressed(project.root / "case.npz", x=np.zeros(4), origin=np.zeros(1))
    with zipfile.ZipFile(project.root / "cases.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(project.root / "case.npz", "case.npz")

    assert project.gate("import", "case.npz", "cases.zip").err == snapshot


@pytest.mark.parametrize("log", [shown, junit])
def test_a_test_that_says_that_it_skipped_is_no_pass_on_that_gpu(read, log):
    runs = read(log(adds="", half="no Vulkan float16, skipping"), card="T4", backend="cuda,vulkan")

    outcomes = {(row.backend, row.test[-4:]): row.outcome for run in runs for row in run.results}
    assert outcomes.pop(("vulkan", "half")) == "skipped"
    assert list(outcomes.values()) == ["pass"] * 3
