"""Whether a `[[test]]` command's failure is the head's alone. With no saved case, the commands run again."""

import time
from collections import Counter

from gate.engine.against import FAILURES_WHEN_OUT_OF_TIME, LONGEST_S, Blame
from gate.engine.records import FAILING
from gate.runners.commands.running import run_tests
from gate.runners.comparing.testing import Tested
from gate.runners.jobs import Observer

Key = tuple[str, str]  # a test and a device
MOST_ROUNDS = 50


def blame_by_reruns(suspects: set[Key], base: Tested, head: Tested, observer: Observer) -> dict[Key, Blame]:
    """Each has failed once on the head. The sides run in turn, at least once however long it takes."""

    def failing(side: Tested) -> set[Key]:
        results = run_tests(side.job, side.side.workplace, observer).results
        return {(one.test, one.device) for one in results if one.outcome in FAILING}

    observer.note("running the test commands again, to tell a new failure from a flaky one")
    failures, shared = Counter(suspects), set[Key]()
    deadline, tries = time.monotonic() + LONGEST_S, 1
    while any(failures[key] < FAILURES_WHEN_OUT_OF_TIME for key in suspects - shared):
        if tries > 1 and (tries == MOST_ROUNDS or time.monotonic() > deadline):
            break
        shared |= failing(base)
        failures.update(failing(head) if suspects - shared else ())
        tries += 1
    enough = min(tries, FAILURES_WHEN_OUT_OF_TIME)
    return {
        key: "both" if key in shared else "alone" if failures[key] >= enough else "unsure" for key in suspects
    }
