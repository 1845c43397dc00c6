"""One table of scenarios, to which GitHub Actions and the server are both held."""

from functools import partial

from gate.engine.gating.policy import accepting
from gate.engine.records import DeclaredPart, Untested
from tests.support.records import timing
from tests.support.runs import broken, cell, change, compared, slowed

BOTH = ("turing", "ampere")
REQUIRED = '[cards]\nrequired = ["RTX 2080 Ti"]\n'
WITH_CUDA = [DeclaredPart(kind="kernels", backend="vulkan"), DeclaredPart(kind="kernels", backend="cuda")]
SCENARIOS = {}


def scenario(expected):
    """The function returns the pull request or the commit whose check must end in this state."""
    return lambda function: SCENARIOS.setdefault(function.__name__, (function, expected))


def kernels(backend="vulkan", **fields):
    """A run that judged a kernel on this backend, of a project that declares two."""
    run = compared(declared=WITH_CUDA, **fields)
    results = [one.model_copy(update={"kernel": "k", "backend": backend}) for one in run.results]
    absent = Untested(backend="cuda" if backend == "vulkan" else "vulkan", reason="no device", tests=1)
    return run.model_copy(update={"results": results, "untested": [absent]})


def one_pull(route, policy="", runners=("turing",), optional=(), **makers):
    route.set_up(policy, runners, optional)
    number = route.open()
    route.answer(number, **{n: route.run(number, n, m) if callable(m) else m for n, m in makers.items()})
    return number


TABLE = {
    "all pass": ("success", {"runners": BOTH}),
    "one of two fails": ("failure", {"runners": BOTH, "ampere": broken}),
    "a runner sends nothing": ("no_answer", {"runners": BOTH, "ampere": None}),
    "a runner's file is cut short": ("no_answer", {"runners": BOTH, "ampere": '{"repository": "team/k'}),
    "a runner ends in an error": (
        "no_answer",
        {"runners": BOTH, "ampere": partial(compared, {"matmul": "pass", "rope": "error"})},
    ),
    "the required card sends nothing": (
        "no_answer",
        {"policy": REQUIRED, "runners": BOTH, "turing": None},
    ),
    "an optional card sends nothing": (
        "success",
        {"policy": REQUIRED, "optional": ["ampere"], "ampere": None},
    ),
    "an optional card fails": ("failure", {"policy": REQUIRED, "optional": ["ampere"], "ampere": broken}),
    "an optional card accepts its own slowdown": (
        "failure",
        {"policy": REQUIRED, "optional": ["ampere"], "ampere": lambda **f: accepting(slowed(**f), [""])},
    ),
    "no runner has a declared backend": ("no_answer", {"turing": kernels}),
    "another runner has it": (
        "success",
        {"runners": BOTH, "turing": kernels, "ampere": partial(kernels, "cuda")},
    ),
    "the base makes it optional": (
        "success",
        {"policy": '[cards]\noptional_backends = ["cuda"]', "turing": kernels},
    ),
    "the change makes it optional": ("no_answer", {"turing": partial(kernels, optional_backends=["cuda"])}),
    "a declared command did not run": (
        "no_answer",
        {"turing": partial(compared, declared=[DeclaredPart(kind="test", name="unit", backend="vulkan")])},
    ),
    "a declared benchmark did not run": (
        "no_answer",
        {"turing": partial(compared, declared=[DeclaredPart(kind="bench", name="decode")])},
    ),
    "a declared benchmark skipped itself": (
        "no_answer",
        {
            "turing": partial(
                compared,
                declared=[DeclaredPart(kind="bench", name="decode")],
                benchmarks=[timing(None, "decode", verdict="not_comparable", outcome="unsupported")],
            )
        },
    ),
    "only a named suite ran": ("no_answer", {"turing": partial(compared, partial=True)}),
    "only -k ran": ("no_answer", {"turing": partial(compared, selection="matmul")}),
    "uncommitted code ran": ("no_answer", {"turing": partial(compared, dirty=True)}),
    "a failure has no explanation": ("no_answer", {"turing": partial(compared, {"a": "pass", "b": "fail"})}),
    "an undecided benchmark lost 8%": (
        "no_answer",
        {"turing": partial(compared, benchmarks=[cell("a", "same", 0.0), cell("b", "inconclusive", -0.08)])},
    ),
    "an undecided benchmark lost 1%": (
        "success",
        {"turing": partial(compared, benchmarks=[cell("a", "same", 0.0), cell("b", "inconclusive", -0.01)])},
    ),
    "the policy cannot be read": ("no_answer", {"policy": "[cards"}),
}
SCENARIOS |= {name: (partial(one_pull, **given), expected) for name, (expected, given) in TABLE.items()}


@scenario("success")
def a_rerun_replaces_an_error(route):
    number = one_pull(route, turing=partial(compared, {"matmul": "error"}))
    route.rerun(number)
    route.answer(number)
    return number


@scenario("failure")
def a_rerun_erases_no_failure(route):
    number = one_pull(route, turing=broken)
    route.rerun(number)
    route.answer(number)
    return number


@scenario("failure")
def a_new_pull_request_erases_no_failure(route):
    route.close(first := one_pull(route, turing=broken))
    route.answer(second := route.open(route.head(first)))
    return second


@scenario("success")
def a_maintainer_accepts_a_slowdown(route):
    number = one_pull(route, turing=slowed)
    route.say(number, f"/gate accept {route.head(number)}")
    return number


@scenario("success")
def a_maintainer_accepts_an_undecided_loss(route):
    number = one_pull(route, turing=partial(compared, benchmarks=[cell("b", "inconclusive", -0.08)]))
    route.say(number, f"/gate accept {route.head(number)} b")
    return number


@scenario("no_answer")
def an_acceptance_excuses_no_silent_runner(route):
    number = one_pull(route, runners=BOTH, turing=slowed, ampere=None)
    route.say(number, f"/gate accept {route.head(number)}")
    return number


@scenario("failure")
def a_deleted_acceptance_no_longer_holds(route):
    route.set_up()
    number = route.open()
    route.delete(route.say(number, f"/gate accept {route.head(number)}"))
    route.answer(number, turing=route.run(number, make=slowed))
    return number


@scenario("success")
def an_approved_fork_passes(route):
    route.set_up()
    number = route.open(fork=True)
    route.say(number, f"/gate ok {route.head(number)}")
    route.answer(number)
    return number


@scenario("success")
def a_strangers_pull_request_takes_no_pass_away(route):
    number = one_pull(route)
    route.open(route.head(number), fork=True)
    return number


def two_branches(route, second):
    route.set_up()
    route.project.git("branch", "release")
    first = route.open()
    other = route.open(route.head(first), base="release")
    route.answer(other, turing=second and route.run(other, make=second, branch="release"))
    route.answer(first)
    return first


SCENARIOS |= {
    "a commit for two branches passes for both": (partial(two_branches, second=compared), "success"),
    "a commit for two branches fails for one": (partial(two_branches, second=broken), "failure"),
    "a commit for two branches is untested for one": (partial(two_branches, second=None), "no_answer"),
}


@scenario("no_answer")
def the_commit_is_compared_with_itself(route):
    route.set_up()
    run = route.run(number := route.open())
    itself = run.comparison.model_copy(update={"base_commit": run.commit})
    route.answer(number, turing=run.model_copy(update={"comparison": itself}))
    return number


def in_a_subfolder(route, policy, tested="gpu"):
    route.set_up(policy, folder="gpu")
    number = route.open()
    route.answer(number, turing=route.run(number).model_copy(update={"folder": tested}))
    return number


SCENARIOS |= {
    "a project in a subfolder passes": (partial(in_a_subfolder, policy=REQUIRED), "success"),
    "its policy cannot be read": (partial(in_a_subfolder, policy="[cards"), "no_answer"),
    "another folder's project was tested": (partial(in_a_subfolder, policy=REQUIRED, tested=""), "no_answer"),
}


def after_a_push(route, policy):
    number = one_pull(route, "[compare]\nmargin_percent = 5")
    assert route.verdict(number) == "success"
    route.push_policy(policy)
    return number


@scenario("success")
def the_base_changes_no_policy(route):
    return after_a_push(route, 'timeout_s = 9\n[compare]\nmargin_percent = 5\n[cards]\nwanted = ["V100"]')


@scenario("success")
def the_base_requires_a_card_that_passed(route):
    return after_a_push(route, f"[compare]\nmargin_percent = 5\n{REQUIRED}")


@scenario("success")
def a_new_run_meets_the_new_policy(route):
    number = after_a_push(route, "")
    route.answer(number)
    return number


def queue_of_two(route, accepted):
    """The first entry drops a test. Returns the second entry's commit."""
    route.set_up()
    first, second = route.open(draft=True), route.open(draft=True)
    if accepted:
        route.say(first, f"/gate accept {route.head(first)} rope")
    route.hosted.merge_group_event(ahead := route.new_commit(), number=first)
    event = route.hosted.merge_group_event(last := route.new_commit(ahead), number=second, base=ahead)
    assert route.enqueue(event) == route.hosted.resolve("main")
    route.send_queued(last, {"turing": route.run(last, changes=[change("vanished", "rope")])})
    return last


SCENARIOS |= {
    "a queue entry covers those ahead": (partial(queue_of_two, accepted=False), "failure"),
    "and has their acceptances": (partial(queue_of_two, accepted=True), "success"),
}
