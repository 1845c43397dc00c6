import pytest

from gate.engine.errors import UsageError
from tests.support.external import junit, outcomes, sample, shown, successes, summary

VULKAN = "backends = ['vulkan']\nevidence.vulkan = 'adapter: (.+)'\n"
BOTH = VULKAN.replace("['vulkan']", "['vulkan', 'cuda']") + "evidence.cuda = 'adapter: (.+)'\n"
OPENED = "adapter: NVIDIA GeForce RTX 2080 Ti"
NO_F16 = f"{OPENED}\nskipping: no shaderFloat16"


def shown_quietly(**tests):
    return f"running {len(tests)} tests\n{'.' * len(tests)}{successes(tests)}{summary(tests)}"


def uncaptured(**tests):
    rows = "".join(f"test {name} ... {printed}\nok\n" for name, printed in tests.items())
    return f"running {len(tests)} tests\n{rows}{summary(tests)}"


@pytest.mark.parametrize("log", [shown, shown_quietly, uncaptured, junit])
def test_a_test_that_says_that_it_skips_is_no_pass(commands, log):
    run = commands.printing(
        log(half=NO_F16, adds=OPENED), VULKAN, format="junit" if log is junit else "cargo"
    )

    assert outcomes(run) == {"vulkan/unit/half": "skipped", "vulkan/unit/adds": "pass"}
    assert run.results[0].reason.endswith("skipping: no shaderFloat16")
    assert run.exit_code == 0


def test_tests_that_need_no_card_do_not_cover_for_those_that_opened_it_and_skipped(commands):
    run = commands.printing(shown(tokenizes="", half=NO_F16, cache=NO_F16), VULKAN)

    assert list(outcomes(run).values()) == ["error", "skipped", "skipped"]
    assert run.exit_code == 3


def test_a_device_that_is_opened_once_may_be_named_by_a_test_that_skips(commands):
    assert commands.printing(shown(half=NO_F16, adds=""), VULKAN).exit_code == 0


@pytest.mark.parametrize(("flags", "outcome"), [("", "pass"), ("--test-threads=1", "skipped")])
def test_a_line_that_may_be_another_threads_is_held_against_no_test(commands, flags, outcome):
    run = commands.printing(uncaptured(half=NO_F16, adds=OPENED), VULKAN, then=f"true --nocapture {flags}")

    assert outcomes(run)["vulkan/unit/half"] == outcome


def test_the_usual_words_are_told_from_lookalikes(commands):
    skips = ["SKIP", "[WARN gpu] Skipping f16", "no adapter, skipping", "half: skipped", "no f16 (skipped)"]
    others = [
        "3 skipped",
        "rows: 4, skipped: 0",
        "skip_connection ok",
        "skip connection",
        "skipping 2 layers",
    ]
    printed = {f"t{number}": line for number, line in enumerate([*skips, *others, OPENED])}

    run = commands.printing(shown(**printed), VULKAN)

    assert list(outcomes(run).values()) == ["skipped"] * len(skips) + ["pass"] * (len(others) + 1)


def test_a_line_that_names_one_backend_skips_that_one_alone(commands):
    run = commands.printing(shown(adds=OPENED, half="no Vulkan float16, skipping"), BOTH)

    assert (outcomes(run)["vulkan/unit/half"], outcomes(run)["cuda/unit/half"]) == ("skipped", "pass")


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (VULKAN + "skip.vulkan = 'nothing to do'", ["pass", "skipped"]),
        (VULKAN + "skip.vulkan = ''", ["pass", "pass"]),
        ("", ["pass", "pass"]),
    ],
)
def test_a_pattern_replaces_the_usual_words_which_are_for_gpus_only(commands, keys, expected):
    run = commands.printing(shown(half=NO_F16, cache="nothing to do"), keys)

    assert list(outcomes(run).values()) == expected


def test_a_pattern_for_another_backend_is_refused(commands):
    with pytest.raises(UsageError, match=r"skip\.cuda"):
        commands.printing("", VULKAN + "skip.cuda = 'no card'")


def report(*groups):
    """Each group is a name, what stands inside such a test, and how many there are."""
    cases = (f'<testcase name="{name}">{inside}</testcase>' * count for name, inside, count in groups)
    return f"{OPENED}\n<testsuite>{''.join(cases)}</testsuite>"


SKIP = '<skipped message="needs sm_80"/>'


@pytest.mark.parametrize(
    ("groups", "keys", "code"),
    [
        ([("version", "", 1), ("matmul", SKIP, 9)], VULKAN, 3),
        ([("version", "", 1), ("test_cuda_matmul", SKIP, 9)], "", 3),
        ([("version", "", 1), ("matches_cpu", SKIP, 9)], VULKAN, 3),
        ([("version", "", 1), ("add[cpu]", "", 9), ("add[vulkan]", SKIP, 9)], VULKAN, 3),
        ([("version", "", 1), ("matmul", SKIP, 9)], VULKAN + "max_skipped = 0.9", 0),
        ([("adds", "", 5), ("matmul", SKIP, 5)], VULKAN, 0),
        ([("add[vulkan]", "", 1), ("add[rocm]", SKIP, 9)], VULKAN, 0),
        ([("adds", "", 1), ("matmul", '<skipped message="needs ROCm"/>', 9)], VULKAN, 0),
        ([("adds", "", 1), ("matmul", '<skipped type="pytest.xfail"/>', 9)], VULKAN, 0),
    ],
)
def test_a_backend_on_which_most_tests_skipped_has_no_answer(commands, groups, keys, code):
    assert commands.printing(report(*groups), keys, format="junit").exit_code == code


def test_the_cpu_need_not_run_the_tests_of_a_declared_gpu_backend(commands):
    commands.cards = []
    text = report(("adds", "", 1), ("test_matmul_cuda", SKIP, 9))

    run = commands.printing(text, "backends = ['cpu', 'cuda']", format="junit")

    assert [gap.kind for gap in run.gaps] == ["backend_untested"]


def test_ops_that_a_backend_does_not_support_are_not_skips(commands):
    rows = "".join(f"  ADD(n={n}): not supported [Vulkan0]\n" for n in range(9))
    log = sample("test-backend-ops.test.mesa22.3.6.txt").replace("  4/4", f"{rows}  4/4")

    run = commands.printing(log, format="test-backend-ops")

    assert (len(run.results), run.exit_code) == (13, 0)
