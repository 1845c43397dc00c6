"""A made-up month of a served project, with something to find for each question that its pages answer."""

import hashlib
import random
from datetime import timedelta

from gate.db.server import repositories, targets
from gate.db.server.tables import Now
from gate.engine.records.benchmark import Benchmark, Sweep
from gate.engine.records.comparison import Comparison
from gate.engine.records.drift import Drift, DriftPart
from tests.support import page_data
from tests.support.page_data import PUBLIC
from tests.support.records import START, on, run_of

GITHUB = f"https://github.invalid/{PUBLIC}"
COMMITS = [hashlib.sha1(bytes([number])).hexdigest() for number in range(33)]
MAIN, (FIRST_PUSH, SECOND_PUSH, WAITING) = COMMITS[:30], COMMITS[30:]
SLOW_COMMIT, NEW_DRIVER_AT = 10, 20
LEVELS_US = {"RTX 2080 Ti": 41, "RTX 3090": 30, "RTX 4090": 22}
DECODE = "matvec[Q4_0][batch=1]"
TITLE = "Use larger tiles <b>everywhere</b>"
ERROR = (
    "the job left no result\n"
    + "".join(f"fetching object {n}\n" for n in range(200))
    + "No space left on device"
)


def _sweep(level_us, slower=()):
    """Two types by three batch sizes, each against a baseline."""
    for type, factor in (("Q4_0", 1), ("Q8_0", 1.7)):
        for batch in (1, 2, 4):
            name, base = f"matvec[{type}][batch={batch}]", level_us * factor * batch**0.5 * 1e-6
            change = 0.062 if name in slower else 0.001 * (batch - 2)
            yield Benchmark(
                name=name,
                device="vulkan:0",
                unit="s",
                value=base * (1 + change),
                base_value=base,
                change=change,
                interval=(change - 0.012, change + 0.012),
                verdict="slower" if name in slower else "same",
                blocking=name in slower,
                sweep="matvec",
                axes={"type": type, "batch": str(batch)},
            )


def _at(commit, day, outcomes, **fields):
    times = {"committed_at": START + timedelta(days=day), "started_at": START + timedelta(days=day, hours=1)}
    return run_of(outcomes, **fields).model_copy(update={"commit": commit, **times})


def _main():
    noise = random.Random(0)
    for day, commit in enumerate(MAIN):
        for card, level_us in LEVELS_US.items():
            outcomes = {"softmax": "pass", "rms_norm": "fail" if card == "RTX 3090" and day > 26 else "pass"}
            level_us *= 1.12 if day >= SLOW_COMMIT else 1
            drivers = ["580.95.05"] * (day <= NEW_DRIVER_AT) + ["615.71.09"] * (day >= NEW_DRIVER_AT)
            for driver in drivers if card == "RTX 2080 Ti" else ["615.71.09"]:
                gain = 0.88 if (card, driver) == ("RTX 2080 Ti", "615.71.09") else 1
                timed = list(_sweep(level_us * gain * noise.gauss(1, 0.004)))
                yield _at(commit, day, outcomes, event="main", card=card, driver=driver, benchmarks=timed)


def _comparison(commit, day, card, slower):
    base = _at(MAIN[-1], day - 1, {"softmax": "pass"}, event="branch", card=card, selection="softmax")
    timed = list(_sweep(LEVELS_US[card], slower))
    sweeps = [Sweep(name="matvec", verdict="slower" if slower else "same", worst=DECODE)]
    compared = Comparison(base_commit=MAIN[-1], sweeps=sweeps)
    fields = {
        "event": "pr",
        "pr": 31,
        "card": card,
        "base": base,
        "comparison": compared,
        "benchmarks": timed,
    }
    return _at(commit, day, {"softmax": "pass"}, **fields)


def _drift():
    parts = [
        DriftPart(
            against=MAIN[a],
            commit=MAIN[b],
            commits=b - a,
            loss=0.031,
            interval=(0.025, 0.037),
            subject="Tune",
        )
        for a, b in ((20, 25), (25, 29))
    ]
    found = Drift(
        anchor=MAIN[20], anchor_name="v1.2", commits=9, bisected=DECODE, cause="many_commits", parts=parts
    )
    timed = list(_sweep(LEVELS_US["RTX 4090"], [DECODE]))
    return _at(MAIN[-1], 30, {}, id="drift-1", event="main", card="RTX 4090", benchmarks=timed, drift=found)


def filled(url):
    world = page_data.empty(url)
    pushes = {
        FIRST_PUSH: [_comparison(FIRST_PUSH, 30, "RTX 2080 Ti", [])],
        SECOND_PUSH: [
            _comparison(SECOND_PUSH, 31, "RTX 2080 Ti", [DECODE]),
            _comparison(SECOND_PUSH, 31, "RTX 4090", []),
        ],
    }
    world.add(*_main(), *(run for runs in pushes.values() for run in runs), _drift())
    with world.service.database.writing() as connection:
        repositories.record_poll(connection, PUBLIC, private=False, default_branch="main", url=GITHUB)
        for pr, title in ((31, TITLE), (32, "Add a Q5_0 kernel")):
            repositories.record_pull(
                connection, PUBLIC, pr, open=True, seen="", read_s=0, title=title, author="octo"
            )
        page_data.runner(connection, world.tokens["runner"], PUBLIC, on())
        for commit, runs in pushes.items():
            target = page_data.pull(connection, PUBLIC, 31, commit)
            for run in runs:
                page_data.job(connection, target, run.devices, state="done", run=run.id, finished_s=Now())
        targets.change(
            connection,
            targets.at(connection, PUBLIC, FIRST_PUSH)[0],
            state="superseded",
            check={"state": "success"},
        )
        waiting = page_data.pull(connection, PUBLIC, 32, WAITING)
        page_data.job(connection, waiting, on("RTX 3090"))
        page_data.job(connection, waiting, on(), state="error", error=ERROR, finished_s=Now())
    return world
