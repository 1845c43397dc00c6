"""Score the corpus under gate's smoke profile, test-backend-ops' method and allclose.

    python benchmarks/detection.py --seeds 0-4 --jobs 2 --json here.json
    python benchmarks/detection.py --seeds 0-4 --backend cuda --jobs 8 --json gpu.json
    python benchmarks/detection.py --merge here.json gpu.json

Shaders need glslc on PATH, and VK_ICD_FILENAMES chooses their driver. Kernels whose backend has no device
are left out. The exit code is 3 if nothing ran or a kernel got no answer, and otherwise 0.
"""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import asdict
from itertools import product
from multiprocessing import get_context
from pathlib import Path

from detection_runs import METHODS, SETS, Score, SuiteRun, run, suites
from detection_tables import markdown

from gate.engine.errors import UsageError


def _seeds(text: str) -> list[int]:
    spans = [part.partition("-") for part in text.split(",")]
    return [seed for first, _, last in spans for seed in range(int(first), int(last or first) + 1)]


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=_seeds, default=[0], help="such as 0-4 or 1,7")
    parser.add_argument("--backend", action="append", default=[], help="default: all that have a device")
    parser.add_argument("--method", action="append", choices=METHODS, help="default: all")
    parser.add_argument("--set", action="append", choices=SETS, help="default: all")
    parser.add_argument("--suite", action="append", help="the start of a file's name, such as faulty_cuda")
    parser.add_argument("-k", dest="selection", default="", help="as in gate run")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--json", type=Path, help="write every score here, as each suite ends")
    parser.add_argument("--merge", type=Path, nargs="+", help="read these files and run nothing")
    parser.add_argument("--verbose", action="store_true", help="print each score to standard error")
    return parser.parse_args(argv)


def _merged(paths: Sequence[Path]) -> list[Score]:
    """Where files overlap, the later one wins."""
    scores = (Score(**fields) for path in paths for fields in json.loads(path.read_text()))
    return list({(score.test, score.method, score.seed): score for score in scores}.values())


def _measured(args: argparse.Namespace) -> Iterator[list[Score]]:
    files = [path for path in suites(*args.set or SETS) if path.name.startswith(tuple(args.suite or [""]))]
    wanted = product(args.seeds, args.method or METHODS, files)
    tasks = [
        SuiteRun(suite, method, seed, tuple(args.backend), args.selection) for seed, method, suite in wanted
    ]
    pool = ProcessPoolExecutor(args.jobs, get_context("spawn"))
    try:
        for done in as_completed([pool.submit(run, task) for task in tasks]):
            yield done.result()
    finally:
        pool.shutdown(cancel_futures=True)


def main(argv: Sequence[str] | None = None) -> int:
    args, scores = _arguments(argv), []
    try:
        for batch in [_merged(args.merge)] if args.merge else _measured(args):
            scores = sorted(scores + batch, key=lambda s: (s.set, s.test, s.method, s.seed))
            if args.verbose:
                for s in batch:
                    print(s.method, s.seed, s.test, s.verdict, f"{s.duration_s} s", s.detail, file=sys.stderr)
            if args.json:
                args.json.write_text(json.dumps([asdict(score) for score in scores], indent=1) + "\n")
    except (UsageError, OSError) as error:
        print(f"detection: {error}", file=sys.stderr)
        return 2
    print(markdown(scores) if scores else "Nothing ran: no selected kernel has a device here.")
    return 0 if scores and all(score.verdict != "no_answer" for score in scores) else 3


if __name__ == "__main__":
    sys.exit(main())
