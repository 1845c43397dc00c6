"""`gate bisect drivers`, from recorded stacks and on drivers that it can switch."""

import pytest

from gate.db.connection import Database, database_url
from gate.db.runs import store_all
from tests.support import toolchains
from tests.support.records import run_of
from tests.support.suites import small_ggml_matmul

CHOSEN_BY_VARIABLE = """
[[test]]
name = "unit"
format = "junit"
command = '''case " {bad} " in *" $TOOLKIT "*) no='<failure message="wrong"/>';; esac
echo "<testsuite><testcase name='sum'>$no</testcase></testsuite>"'''
"""


def on(outcome, *, uuid="", commit=1, test="t", **stack):
    run = run_of({test: outcome}, commit=commit)
    device = run.devices[0]
    changed = device.model_copy(update={"uuid": uuid, "stack": device.stack.model_copy(update=stack)})
    return run.model_copy(update={"devices": [changed]})


@pytest.fixture
def explained(project, bisect):
    def explain(*runs):
        store_all(Database(database_url(str(project.root / "runs.db"))), runs)
        ran = bisect("drivers", "--db", "runs.db")
        return ran, ran.run["findings"][0]

    return explain


def fitting(finding):
    return [" and ".join(one["attributes"]) for one in finding["explanations"]]


@pytest.mark.slow
def test_story_1_the_architecture_explains_it_and_the_driver_does_not(project, bisect, db_url):
    project.env["GATE_DB"] = db_url
    project.gate("import", toolchains.REPOSITORY / "tests/data/field-tests.csv")

    ran = bisect("drivers", "-k", "vulkan_type_matrix")

    (finding,) = ran.run["findings"]
    assert (ran.code, finding["causes"], fitting(finding)) == (
        0,
        ["architecture"],
        ["architecture", "card"],
    ), ran
    assert finding["explanations"][0]["failing"] == ["Turing", "Volta"]
    assert finding["explanations"][0]["passing"] == ["Ada", "Ampere"]
    assert [(one["attribute"], one["value"]) for one in finding["ruled_out"]] == [
        ("driver", "NVIDIA 615.71.09")
    ]
    assert (finding["workarounds"], finding["brackets"]) == (["STRATA_VK_F16_TRUNC=1"], [])
    assert [len(one["tests"]) for one in bisect("drivers").run["findings"]] == [4, 1]
    assert bisect("drivers", "-k", "build").code == 3  # nothing to compare it with
    assert bisect("drivers", "--commit", "ea4c8a8").code == 3


def test_story_2_lists_all_that_changed_together_and_claims_no_single_cause(explained, snapshot):
    same = {"uuid": "GPU-8060", "driver_family": "Mesa radv", "test": "build"}
    before = {"card": "Radeon 8060S", "reported_name": "Radeon 8060S Graphics", "architecture": "gfx1151"}
    after = {
        "card": "AMD Radeon Graphics (gfx1100)",
        "reported_name": "AMD Radeon Graphics",
        "architecture": "gfx1100",
    }

    ran, finding = explained(
        on("pass", **same | {"test": "decode"}, **before, os_kernel="6.18.14", driver_version="26.0.1"),
        on("fail", **same, **after, os_kernel="6.19.4", driver_version="26.0.2", power_profile="tuned"),
    )

    assert (ran.code, finding["causes"]) == (0, [])
    assert fitting(finding) == ["driver", "OS kernel", "power profile"]
    assert ran.out.split("\n\n")[0].splitlines()[1:] == snapshot
    (turn,) = finding["changes"]
    assert turn["card"] == "Radeon 8060S"
    assert {one["attribute"]: (one["good"], one["bad"]) for one in turn["differences"]} == {
        "driver": ("Mesa radv 26.0.1", "Mesa radv 26.0.2"),
        "OS kernel": ("6.18.14", "6.19.4"),
        "power profile": ("none", "tuned"),
        "reported name": ("Radeon 8060S Graphics", "AMD Radeon Graphics"),
        "reported architecture": ("gfx1151", "gfx1100"),
    }
    assert "Mesa radv 26.0.1" in finding["next_run"]


def test_good_bad_good_is_bracketed_in_the_order_of_versions(explained, snapshot):
    outcomes = {"580.95.05": "pass", "535.309.01": "fail", "535.54.03": "pass", "550.40": "fail"}

    ran, finding = explained(
        *(on(outcome, driver_version=version) for version, outcome in outcomes.items()),
        on("pass", driver_version="535.161.07", card="A40", test="other"),
    )

    (bracket,) = finding["brackets"]
    edges = [bracket[name] for name in ("last_good", "first_bad", "last_bad", "fixed_in", "untested")]
    assert edges == ["535.54.03", "535.309.01", "550.40", "580.95.05", ["535.161.07"]]
    assert finding["causes"] == ["driver"]
    assert "535.161.07" in finding["next_run"]
    assert ran.out.split("\n\n")[0].splitlines()[1:] == snapshot


def test_two_families_have_no_order(explained):
    _, finding = explained(
        on("pass", driver_family="AMDVLK", driver_version="2.0.203"),
        on("fail", driver_family="Mesa radv", driver_version="26.0.1"),
    )

    assert (finding["causes"], finding["brackets"]) == (["driver"], [])


@pytest.mark.parametrize(
    ("passing", "causes", "fits"),
    [
        ([{"card": "A40", "driver_version": "580.1"}], [], ["driver", "architecture", "card"]),
        ([{"driver_version": ""}], [], []),
        ([{"driver_version": "580.1", "commit": 2}], [], ["driver", "commit"]),
        ([{"commit": 2}], ["commit"], ["commit"]),
        ([{"card": "RTX 2070"}], ["card"], ["card"]),
        ([{"card": "A40"}], [], ["architecture", "card"]),
        ([{"driver_version": "580.1"}, {"card": "A40"}], ["driver"], ["driver", "architecture", "card"]),
        ([{"build_flags": "-O1"}], ["build flags"], ["build flags"]),
        ([{"driver_version": "580.1", "env": {"SLOW_PATH": "1"}}, {"env": {"SLOW_PATH": "1"}}], [], []),
    ],
)
def test_only_what_changed_alone_is_blamed(explained, passing, causes, fits):
    _, finding = explained(on("fail"), *(on("pass", **stack) for stack in passing))

    assert (finding["causes"], fitting(finding)) == (causes, fits)
    assert finding["next_run"] or causes


def test_a_later_pass_on_the_same_stack_makes_it_flaky_and_blames_nothing(explained):
    ran, finding = explained(on("fail"), on("pass"))

    assert (ran.code, finding["causes"], finding["stacks"][0]["outcome"]) == (3, [], "flaky")


def test_a_stack_that_passed_before_shows_the_commit_as_all_that_changed(explained):
    newer = {"driver_version": "620.1"}

    _, finding = explained(
        on("pass"), on("pass", **newer), on("fail", commit=2), on("pass", commit=2, **newer)
    )

    assert [one["attribute"] for one in finding["changes"][0]["differences"]] == ["commit"]


def test_with_no_record_there_is_no_answer(project, bisect):
    assert bisect("drivers").code == 3
    assert not (project.root / ".gate").exists()


@pytest.mark.slow
def test_card_keeps_the_recorded_failures_that_it_shows(explained, bisect):
    explained(on("fail", card="T4"), on("pass", card="RTX 3090"))

    failing, passing = (bisect("drivers", "--db", "runs.db", "--card", card) for card in ("T4", "RTX 3090"))

    assert (failing.code, len(failing.run["findings"])) == (0, 1)
    assert (passing.code, passing.run) == (3, None)


@pytest.mark.slow
def test_a_search_refuses_a_card_that_is_not_here(project, bisect):
    project.write("gate.toml", CHOSEN_BY_VARIABLE.format(bad="2"))
    search = ("drivers", "--driver", "TOOLKIT=1", "--driver", "TOOLKIT=2")

    assert [bisect(*search, "--card", card).code for card in ("cpu", "Radeon VII")] == [0, 2]


@pytest.mark.slow
def test_a_search_over_listed_drivers_looks_between_two_good_ends(project, bisect):
    tables = "".join(f'[[driver]]\nname = "v{number}"\nenv = "TOOLKIT={number}"\n' for number in range(16))
    project.write("gate.toml", CHOSEN_BY_VARIABLE.format(bad="9 10 11") + tables)

    ran = bisect("drivers")

    search = ran.run["search"]
    edges = [search[name] for name in ("last_good", "first_bad", "last_bad", "fixed_in")]
    assert (ran.code, edges) == (0, ["v8", "v9", "v11", "v12"]), ran
    assert any(one["outcome"] == "untested" for one in search["drivers"])
    assert bisect("drivers", "--no-search").run["findings"][0]["causes"] == ["$TOOLKIT"]
    assert bisect("drivers", "--budget", 2).code == 3


def test_a_search_looks_between_two_bad_ends_too(project, bisect):
    project.write("gate.toml", CHOSEN_BY_VARIABLE.format(bad="0 2"))

    search = bisect("drivers", *(f"--driver=TOOLKIT={number}" for number in range(3))).run["search"]

    assert (search["last_good"], search["first_bad"]) == ("TOOLKIT=1", "TOOLKIT=2")


@pytest.mark.parametrize(
    ("others", "named"),
    [
        ([], "[[driver]]"),
        (["missing.json"], "missing.json"),
        (["A=2 B"], "'B'"),
        (["HF_TOKEN=2"], "HF_TOKEN"),
    ],
)
def test_a_bad_list_of_drivers_is_refused(bisect, others, named):
    ran = bisect("drivers", *(f"--driver={driver}" for driver in ["A=1", *others]))

    assert ran.code == 2, ran
    assert named in ran.err


def on_both_mesas(bisect, *args):
    icds = [mesa["VK_ICD_FILENAMES"] for mesa in (toolchains.new_mesa(), toolchains.old_mesa())]
    ran = bisect("drivers", *args, *(f"--driver={icd}" for icd in icds))

    assert ran.code == 0, ran
    (finding,) = ran.run["findings"]
    assert finding["causes"] == ["driver"]
    assert [(one["last_good"], one["first_bad"]) for one in finding["brackets"]] == [("22.3.6", "26.2.3")]
    assert ran.run["search"]["first_bad"] == "Mesa llvmpipe 26.2.3"


@pytest.mark.vulkan
def test_story_1_the_truncating_shader_is_bracketed_on_real_mesa(project, bisect):
    project.copy_example("shader")
    shader = project.root / "to_f16.comp"
    shader.write_text(shader.read_text().replace("#ifdef TOWARD_ZERO", "#if 1"))
    project.env |= toolchains.with_glslc()

    on_both_mesas(bisect, "-k", "from_glsl")


@pytest.mark.vulkan
@pytest.mark.ggml
def test_the_libggml_failure_is_bracketed_on_real_mesa(project, bisect):
    small_ggml_matmul(project, min_batch=9)

    on_both_mesas(bisect)


@pytest.mark.ggml
def test_a_libggml_build_that_passes_on_every_driver_gets_no_bracket(bisect):
    build = ("--ggml", toolchains.llama_cpp(), "--backend", "ggml-cpu", "-k", "/silu[F32]")

    ran = bisect("drivers", *build, "--driver=A=1", "--driver=A=2")

    assert ran.code == 3, ran
    assert len(ran.run["search"]["drivers"]) == 2
    assert not ran.run["search"]["finished"]
