"""The CPU time and memory that `gate import` takes as a whole command, on large made-up files."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path


def table(rows: int) -> str:
    """Runs of 1,000 tests, on 10 cards, with one failure in 100."""
    lines = (
        f"2026-11-11,{0xABC0000 + row // 10_000:x},RTX {3010 + row // 1000 % 10 * 100},580.95.05,cuda,"
        f"test_{row % 1000},{'pass' if row % 100 else 'fail'}\n"
        for row in range(rows)
    )
    return "date,commit,card,driver,backend,test,outcome\n" + "".join(lines)


def backend_ops(rows: int) -> str:
    lines = (
        f"  MUL_MAT(type_a=q4_0,type_b=f32,m={row},n=9,k=256,bs=[1,1],nr=[1,1]): OK\n" for row in range(rows)
    )
    return f"Backend 1/1: CUDA0\n  Device description: Tesla T4\n{''.join(lines)}1/1 backends passed\n"


def measure(folder: str) -> str:
    command = [sys.executable, "-m", "gate", "import", "input", "--db", "gate.db"]
    _, status, usage = os.wait4(subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit("the import failed")
    return f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss >> 10} MiB"


if __name__ == "__main__":
    for make, rows in ((table, 10_000), (table, 100_000), (backend_ops, 20_000)):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "input").write_text(make(rows))
            print(f"{make.__name__}, {rows:,} rows: {measure(folder)}; again: {measure(folder)}")
