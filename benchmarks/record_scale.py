"""Time `gate report` and `gate supported` as whole commands, on a large made-up record.

python -m benchmarks.record_scale FOLDER [--commits 40 400] [--databases sqlite postgresql]

Each commit adds 12,500 results. The databases stay in FOLDER, and a second call only times them.
"""

import argparse
import os
import shlex
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from statistics import median

from tests.support import postgres

DATABASES = ["sqlite", "postgresql"]
COMMANDS = [
    ["report", "--card", "RTX 2080 Ti"],
    ["report", "--card", "RTX 2080 Ti", "--format", "html"],
    ["report", "--card", "RTX 2080 Ti", "--format", "json"],
    ["report"],
    ["supported"],
]


def prepare(project: Path, commits: int, url: str, maintenance_url: str) -> None:
    import psycopg

    from benchmarks import record_data
    from gate.db.connection import Database, database_url
    from gate.db.queries import recorded_cards

    if not project.exists():
        record_data.make_repository(project, commits)
    if url.startswith("postgresql"):
        with psycopg.connect(maintenance_url, autocommit=True) as connection:
            if not connection.execute("SELECT FROM pg_database WHERE datname = %s", [f"c{commits}"]).rowcount:
                connection.execute(f"CREATE DATABASE c{commits}")
    if not recorded_cards(database := Database(database_url(url))):
        record_data.fill(database, project)


def measure(arguments: list[str], project: Path) -> tuple[float, float, float]:
    """Seconds, seconds of CPU time (without a database server's), and peak megabytes."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "gate", *arguments]
    process = subprocess.Popen(command, cwd=project, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"gate {' '.join(arguments)} failed")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--commits", type=int, nargs="+", default=[40, 400])
    parser.add_argument("--databases", nargs="+", choices=DATABASES, default=DATABASES)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    folder = options.folder.resolve()
    (folder / "postgresql").mkdir(parents=True, exist_ok=True)
    print("| Results | Database | Command | Median time | Slowest | CPU time | Memory |")
    print("|---:|---|---|---:|---:|---:|---:|")
    with postgres.server(folder / "postgresql") as server:
        for commits, kind in product(options.commits, options.databases):
            project = folder / str(commits) / "project"
            url = str(project.parent / "gate.db") if kind == "sqlite" else server.format(f"c{commits}")
            with ProcessPoolExecutor(1) as apart:  # a child's peak memory starts from its parent's
                apart.submit(prepare, project, commits, url, server.format("postgres")).result()
            for command in COMMANDS if options.repeats else ():
                samples = [measure([*command, "--db", url], project) for _ in range(options.repeats)]
                wall, cpu, memory = zip(*samples, strict=True)
                print(
                    f"| {commits * 12_500:,} | {kind} | `gate {shlex.join(command)}` | {median(wall):.2f} s "
                    f"| {max(wall):.2f} s | {median(cpu):.2f} s | {max(memory):.0f} MB |"
                )


if __name__ == "__main__":
    main()
