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

HOSTILE = "[red]<b>x</b>'; DROP TABLE runs; -- $(touch made) | {{7*7}} \x1b[2J\x00"


def stored(project):
    database = Database(database_url(str(project.root / ".gate/gate.db")))
    with database.reading() as connection:
        ids = connection.scalars(select(tables.runs.c.id).order_by(tables.runs.c.number)).all()
    return [load(database, one) for one in ids]


def test_each_file_is_all_or_nothing_and_a_second_import_changes_nothing(project):
    table = (DATA / "field-tests.csv").read_text()
    project.write(
        "bad.csv", table.replace("f47e370", "0ddba11") + "2026-11-11,ea4c8a8,T4,,cuda,add,maybe,,\n"
    )
    log = project.write("log.txt", output("lookalike-ops-old-layout.txt"))

    first = project.gate("import", "bad.csv", DATA / "field-tests.csv", "absent.csv", log)

    before = stored(project)
    assert first.code == 2, first
    assert "bad.csv: line 75: unknown outcome 'maybe'" in first.err
    assert "absent.csv: cannot read it" in first.err
    assert "stored 19 runs" in first.out
    assert "2 fail, 1 unsupported, 1 pass, incomplete" in first.out
    assert (len(before), {run.commit for run in before}) == (20, {"f47e370", "ea4c8a8", None})

    project.commit()  # the folder is a repository now, which the records would name
    (project.root / "windows.csv").write_bytes(table.replace("\n", "\r\n").encode("utf-8-sig"))
    with log.open() as pasted:
        second = project.gate("import", "windows.csv", "-", stdin=pasted)

    assert (second.code, second.out.count("nothing changed")) == (0, 2), second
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
        read(table.format(one), project.root) for one in ("v1", "main", "v1-dirty")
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


def test_a_dry_run_shows_what_is_read_and_stores_nothing(project):
    ran = project.gate("import", "--dry-run", DATA / "outputs/lookalike-bench-cuda-old.txt")

    assert (ran.code, "would store 1 run" in ran.out, "RTX 2080 Ti" in ran.out) == (0, True, True), ran
    assert not list(project.root.iterdir())


def test_each_comment_of_a_thread_stands_alone(project):
    without_device = "  GELU(type=f32,v=0): [GELU] NaN at index 5 (CUDA0=nan CPU=1.0) FAIL"
    bodies = [output("lookalike-bench-cuda-old.txt"), "Thanks!", without_device]
    heading = "author:\tuser{}\nassociation:\tnone\nedited:\tfalse\nstatus:\tnone\n--\n{}\n--\n"
    project.write("thread.txt", "".join(heading.format(*pair) for pair in enumerate(bodies, 1)))

    whole = project.gate("import", "thread.txt")
    for_all = project.gate("import", "thread.txt", "--driver", "580.95.05")
    for_one = project.gate("import", "thread.txt", "--card", "T4", "--backend", "cuda", "--comment", "3")

    assert (whole.code, for_all.code, for_one.code) == (2, 2, 0), (whole, for_all, for_one)
    assert "comment 3 by user3: it names no card" in whole.err
    assert "with --comment 3" in whole.err
    assert "choose a comment with --comment, from 1, 3" in for_all.err
    found = [(run.devices[0].stack.card, [one.outcome for one in run.results]) for run in stored(project)]
    assert found == [("RTX 2080 Ti", []), ("T4", ["fail"])]
    assert "comment 2 holds no results" in project.gate("import", "thread.txt", "--comment", "2").err


def test_a_pasted_run_file_is_stored_and_says_why_it_tested_nothing(project):
    run = project.run("--backend", "cuda", "-k", "silu", "--db", "own.db").run
    body = f"From my laptop:\n\n```json\n{json.dumps(run, indent=1)}\n```\nThanks!\n"
    project.write("comment.md", body + output("lookalike-bench-cuda-old.txt"))
    project.write("thread.txt", "author:\tuser\nassociation:\tnone\n--\n" + textwrap.indent(body, "> "))
    project.write("cut.md", body[:400])

    ran = project.gate("import", "comment.md", "thread.txt", "cut.md")

    assert [one.source for one in stored(project)] == ["measured", "reported"], ran
    assert stored(project)[0].id == run["id"] and "comment 1 by user (run file): already stored" in ran.out
    assert "It tested nothing" in ran.out and "cuda was not run: " in ran.out
    assert "cut.md: the JSON" in ran.err


def test_a_saved_case_is_pointed_to_replay(project):
    np.savez_compressed(project.root / "case.npz", x=np.zeros(4), origin=np.zeros(1))
    with zipfile.ZipFile(project.root / "cases.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(project.root / "case.npz", "case.npz")

    said = project.gate("import", "case.npz", "cases.zip").err

    assert said.count("gate replay") == 2 and said.count("unpack it") == 1


@pytest.mark.parametrize("log", [shown, junit])
def test_a_test_that_says_that_it_skipped_is_no_pass_on_that_gpu(read, log):
    runs = read(log(adds="", half="no Vulkan float16, skipping"), card="T4", backend="cuda,vulkan")

    found = {(one.backend, one.test[-4:]): one.outcome for run in runs for one in run.results}
    assert found.pop(("vulkan", "half")) == "skipped" and list(found.values()) == ["pass"] * 3
