"""Unpacking what release 0.1.0 stored, and reading it without any of gate's code."""

import gzip
import json
import re
import subprocess
from pathlib import Path

from sqlalchemy import MetaData, NullPool, create_engine

from gate.db.connection import database_url
from tests.support import postgres, toolchains

FOLDER = Path(__file__).parent / "0.1.0"
NAME = "example/kernels"
RUN_FILES = sorted((FOLDER / "runs").glob("*.json"))
CASE = FOLDER / "my_silu-F32-ac48923c.npz"
KINDS = ["sqlite", "postgresql"]
ACCEPTED = "accepted for this commit"


def run_file(name):
    return FOLDER / "runs" / f"{name}.json"


def new_database(kind, folder, request):
    """A copy of the release's database, as --db names it. gate has not opened it yet."""
    if kind == "sqlite":
        (path := folder / "gate.db").write_bytes(gzip.decompress((FOLDER / "sqlite.db.gz").read_bytes()))
        return str(path)
    url = toolchains.new_database(request.getfixturevalue("postgres_server"))
    dump = gzip.decompress((FOLDER / "postgresql.sql.gz").read_bytes())
    dump = re.sub(rb"(?m)^\\(un)?restrict .*", b"", dump)  # older versions of psql lack these commands
    psql = [postgres.programs() / "psql", "--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1", url]
    subprocess.run(psql, input=dump, stdout=subprocess.DEVNULL, check=True)
    return url


def connect(location):
    return create_engine(database_url(location), poolclass=NullPool).begin()


def tables_of(connection):
    (schema := MetaData()).reflect(connection)
    return schema.tables


def rows(location):
    """Every row of every table, in the order of its key."""
    with connect(location) as connection:
        return {
            name: [row._asdict() for row in connection.execute(table.select().order_by(*table.primary_key))]
            for name, table in tables_of(connection).items()
        }


def runs_in(tables):
    """The run files that a database's rows hold, by id."""
    by_id = {}
    for run in tables["runs"]:
        devices = {device["number"] for device in tables["run_devices"] if device["run"] == run["number"]}
        results, benchmarks = (
            sorted((row for row in tables[name] if row["run_device"] in devices), key=lambda r: r["position"])
            for name in ("results", "benchmarks")
        )
        by_id[run["id"]] = record = run["record"] | {
            "results": [row["record"] for row in results],
            "benchmarks": [row["record"] | {"pairs": row["pairs"]} for row in benchmarks],
        }
        if base := record.pop("base_id", None):
            record["base"] = by_id[base]
    return by_id


def in_todays_format(run):
    """A run of format 1, with each fact in the field that now holds it."""
    run = run | {"format": 2, "benchmarks": list(map(todays_benchmark, run["benchmarks"]))}
    if compared := run.get("comparison"):
        typed = {key: [{"message": sentence} for sentence in compared[key]] for key in ("gaps", "notes")}
        run["comparison"] = compared | typed
    if run.get("base"):
        run["base"] = in_todays_format(run["base"])
    return run


def todays_benchmark(benchmark):
    return benchmark | {"accepted": True, "note": ""} if benchmark.get("note") == ACCEPTED else benchmark


def losses(old, new, path=""):
    """The path of each value in `old` that `new` lacks or changes. `new` may have more fields."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [lost for key in old for lost in losses(old[key], new.get(key, ...), f"{path}/{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [lost for n, item in enumerate(old) for lost in losses(item, new[n], f"{path}/{n}")]
    return [] if old == new else [path]


def github_state(kind):
    return json.loads((FOLDER / f"{kind}.json").read_text())


def unbundle(folder):
    """The toy project as its host had it, with refs/gate/."""
    bundle = FOLDER / "repository.bundle"
    subprocess.run(["git", "clone", "--quiet", "--mirror", bundle, folder], check=True)
    subprocess.run(["git", "symbolic-ref", "HEAD", "refs/heads/main"], cwd=folder, check=True)
    return folder
