"""Time the server's pages and `gate site` on a large made-up record.

python -m benchmarks.pages_scale FOLDER [--commits 400] [--databases sqlite postgresql]

It shares FOLDER's databases with record_scale.py, and serves them as the repository team/project.
"""

import argparse
import gc
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks.record_scale import DATABASES, measure, prepare
from tests.support import postgres


def time_pages(project: Path, url: str, repeats: int) -> None:
    """The first request to each page finds nothing cached, as after a restart."""
    from fastapi.testclient import TestClient

    from benchmarks.record_data import REPOSITORY
    from gate.cli import GC_THRESHOLD
    from gate.db import queries
    from gate.db.connection import Database, database_url
    from gate.db.server import commits, repositories
    from gate.runners.system.git import ancestry
    from gate.server.app import create_app
    from gate.server.context import ServerSettings, Service

    gc.set_threshold(GC_THRESHOLD)  # as `gate serve` does
    database, clone = Database(database_url(url), pooled=True), ancestry(project, ())
    service, tip = Service.open(ServerSettings(repositories=(REPOSITORY,)), database), clone.tips[0]
    with database.writing() as connection:  # what it would have read from GitHub
        repositories.record_poll(connection, REPOSITORY, private=False, default_branch="main")
        commits.add(connection, REPOSITORY, clone.commits)
        commits.move_tip(connection, REPOSITORY, tip)
    client = TestClient(create_app(service))
    client.get("/")
    pages = [
        "",
        "/cards",
        "/cards/RTX 2080 Ti",
        "/benchmarks",
        "/benchmarks/matmul[rows=64]",
        "/runs",
        "/drift",
    ]
    for page in [*pages, f"/commits/{tip}", f"/runs/{tip}-7", "/matrix.json", "/badges/status.svg"]:
        queries._parsed.cache_clear()
        queries._judged_tests.cache_clear()
        times = []
        for _ in range(1 + repeats):
            began = time.perf_counter()
            client.get(f"/r/{REPOSITORY}{page}").raise_for_status()
            times.append(time.perf_counter() - began)
        first, *later = times
        print(f"{page[:30] or '/':32}first {first:.2f} s, median {median(later):.2f}, worst {max(later):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--commits", type=int, default=400)
    parser.add_argument("--databases", nargs="+", choices=DATABASES, default=DATABASES)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    folder = options.folder.resolve()
    (folder / "postgresql").mkdir(parents=True, exist_ok=True)
    project, site = folder / str(options.commits) / "project", folder / "site"
    with postgres.server(folder / "postgresql") as server:
        for kind in options.databases:
            url = (
                str(project.parent / "gate.db") if kind == "sqlite" else server.format(f"c{options.commits}")
            )
            print(f"{options.commits * 12_500:,} results in {kind}", flush=True)
            with ProcessPoolExecutor(1, max_tasks_per_child=1) as apart:
                apart.submit(prepare, project, options.commits, url, server.format("postgres")).result()
                apart.submit(time_pages, project, url, options.repeats).result()
            shutil.rmtree(site, ignore_errors=True)
            seconds, _, memory = measure(["site", str(site), "--db", url], project)
            sizes = [path.stat().st_size for path in site.rglob("*") if path.is_file()]
            written = f"{len(sizes):,} files of {sum(sizes) / 1e6:.0f} MB"
            print(f"gate site: {seconds:.0f} s and {memory:.0f} MB, for {written}")


if __name__ == "__main__":
    main()
