"""`[[bench]]` commands that print fixed values, so that no verdict here depends on this machine's speed."""

import json
import re

import gguf
import numpy as np
import pytest

from gate.engine.records import Run
from gate.reports.benchmarks import sweep_sections
from gate.reports.document import render
from gate.runners.benchmark.commands import CommandTimer
from gate.runners.benchmark.results import sweeps_of
from gate.runners.config.schema import BenchCommand
from tests.support import toolchains
from tests.support.benchmarks import bench, figures, report_of
from tests.support.records import run_of, timing

pytestmark = pytest.mark.slow


def gaps_of(ran):
    return [(gap.kind, gap.test) for gap in Run.model_validate(ran.run).gaps]


def test_a_regression_and_an_improvement_in_either_direction(project, snapshot):
    rate = bench("rate", "cat rate", "regex", pattern=r"(\S+) tokens", unit="tok/s", better="higher")
    project.write("gate.toml", bench("time", "cat times") + rate)
    figures(project, "times", hurt=10, helped=10, still=10)
    project.write("rate", "made 100 tokens")
    project.commit()
    figures(project, "times", unit="us", hurt=10_300, helped=9000, still=10_010)
    project.write("rate", "made 95 tokens")
    project.commit()

    ran = project.compare("--accept", "rate")

    assert ran.code == 1, ran
    assert ran.verdicts == {
        "time/hurt": "slower",
        "time/helped": "faster",
        "time/still": "same",
        "rate": "slower",
    }
    assert [name for name, cell in ran.benchmarks.items() if cell["blocking"]] == ["time/hurt"]
    assert ran.benchmarks["rate"]["interval"] == pytest.approx([-0.05, -0.05])
    assert [pair["stage"] for pair in ran.benchmarks["time/hurt"]["pairs"]][-12:] == ["screen"] * 4 + [
        "confirm"
    ] * 8
    assert report_of(ran) == snapshot


def test_timings_are_discarded_if_a_control_is_unstable_twice(project, snapshot):
    project.write("gate.toml", '[compare]\ncontrol = "fixed"\n' + bench("t", "cat times"))
    for value in (10, 12):
        figures(project, "times", fixed=value, kernel=value)
        project.commit()

    ran = project.compare("--time-cap", "1e-9")

    assert (ran.code, ran.verdicts) == (3, {"t/kernel": "inconclusive"}), ran
    assert ("timings_discarded", "") in gaps_of(ran)
    assert [pair["stage"] for pair in ran.benchmarks["t/kernel"]["pairs"]] == ["void"] * 8
    assert ran.benchmarks["t/kernel"]["reason"] == snapshot


def test_a_grids_value_stays_one_word_of_its_command():
    settings = BenchCommand(
        name="b", command="run {type} '{batch}'", format="jsonl", grid={"type": "a", "batch": 1}
    )
    timer = CommandTimer(
        bench=settings, point={"type": "a b; c", "batch": "1 $x"}, context=None, reachable=None
    )

    assert timer.command == "run 'a b; c' '1 $x'"


def test_a_grid_too_large_to_show_keeps_the_benchmarks_that_changed(snapshot):
    moved = {(45, 14): ("slower", -0.02), (44, 13): ("faster", 0.5)}
    cells = [
        timing(1, f"{row}x{batch}", sweep="pp", axes={"type": f"T{row}", "batch": str(batch)}).model_copy(
            update=dict(zip(("verdict", "change"), moved.get((row, batch), ("same", 0.0)), strict=True))
        )
        for row in range(46)
        for batch in range(15)
    ]

    (section,) = sweep_sections(run_of({}, benchmarks=cells), sweeps_of(cells))

    (grid,) = section.tables
    assert grid.title == snapshot
    assert grid.columns[-2:] == ["batch 13", "batch 14"]
    assert [row[-2:] for row in grid.rows[-2:]] == [["+50.0% faster", "+0.0%"], ["+0.0%", "-2.0% slower"]]
    assert render([section], "html").count('class="red short"') == 1


CMAKE = """
cmake_minimum_required(VERSION 3.13)
project(kernels NONE)
option(FAST_MATH "" {})
option(USE_WMMA "" OFF)
if(NOT EXISTS $ENV{{HOME}}/found)  # as when a library is installed between the two builds
  file(TOUCH $ENV{{HOME}}/found)
  set(USE_WMMA ON CACHE BOOL "" FORCE)
endif()
"""


def test_other_build_flags_are_refused_unless_the_change_sets_them(project, tmp_path, snapshot):
    toolchains.program("cmake")
    project.write("gate.toml", 'build = "cmake -B build"\n' + bench("time", "cat times"))
    for switch, time in (("OFF", 10), ("ON", 5)):
        project.write("CMakeLists.txt", CMAKE.format(switch))
        figures(project, "times", matmul=time)
        project.commit()

    mismatched, matching = (project.compare(env={"HOME": str(tmp_path)}) for _ in range(2))

    assert (mismatched.code, mismatched.verdicts) == (3, {"time/matmul": "not_comparable"})
    assert mismatched.benchmarks["time/matmul"]["reason"] == snapshot
    assert (matching.code, matching.verdicts) == (0, {"time/matmul": "faster"})


def test_noise_is_inconclusive_and_another_card_is_not_comparable(project, tmp_path):
    count = f"n=$(cat {tmp_path}/n || echo 0); echo $((n + 1)) > {tmp_path}/n"
    noisy = bench(
        "noisy",
        f"{count}; echo $((100 + n / 4 % 2 * (n % 4 == 0) * 40 + (n % 8 == 1) * 40)) ms",
        "regex",
        pattern=r"(\d+) ms",
        unit="ms",
    )
    card = bench("card", "cat card")
    project.install_cards("Quadro RTX 6000")
    project.write("gate.toml", noisy + card)
    for uuid in ("GPU-1", "GPU-2"):
        project.write(
            "card",
            json.dumps({"name": "pp", "value": 1, "unit": "s", "device": "Quadro RTX 6000", "uuid": uuid}),
        )
        project.commit()

    ran = project.compare()

    assert (ran.code, ran.verdicts) == (3, {"noisy": "inconclusive", "card/pp": "not_comparable"})
    assert "UUID" in ran.benchmarks["card/pp"]["reason"]
    assert ("undecided_benchmark", "") in gaps_of(ran)


def swinging(project, name, levels):
    """A command that prints these figures in turn. Each checkout counts its own runs."""
    project.write(name, "\n".join(map(str, levels * 100)))
    command = f"echo >> {name}.runs; sed -n $(wc -l < {name}.runs)p {name}"
    return bench(name, command, "regex", pattern=r"(\S+)", unit="tok/s", better="higher")


@pytest.mark.parametrize(("name", "settings"), [("decode", ""), ("control", 'control = "control"\n')])
def test_an_undecided_likely_regression_has_no_answer_beside_a_steady_benchmark_until_it_is_accepted(
    project, name, settings
):
    figures(project, "one", steady=1)
    noisy = swinging(project, name, [100, 100])
    project.write("gate.toml", f"[compare]\n{settings}{bench('a', 'cat one')}{noisy}")
    base = project.commit()
    swinging(project, name, [50, 200])
    project.commit()
    unchanged = project.compare("--time-cap", "1e-9")
    swinging(project, name, [40, 160])
    project.commit()

    slower = project.compare("--time-cap", "1e-9", base=base)
    accepted = project.compare("--time-cap", "1e-9", "--accept", name, base=base)

    assert (unchanged.code, unchanged.benchmarks[name]["verdict"]) == (0, "inconclusive"), unchanged
    assert (slower.code, gaps_of(slower)) == (3, [("undecided_benchmark", name)]), slower
    assert accepted.code == 0, accepted
    assert accepted.benchmarks[name]["accepted"]


@pytest.mark.parametrize(
    ("name", "better", "change", "clear"),
    [
        ("t", "lower", 0.051, True),
        ("t", "lower", 0.049, False),
        ("t", "lower", -0.3, False),
        ("t", "higher", -0.049, True),  # it takes 5.2% longer
        ("t", "higher", -0.047, False),
        ("t", "higher", 0.3, False),
        ("control/loop", "lower", 0.3, True),
        ("control/cuda:0/apart", "lower", 0.3, False),
    ],
)
def test_a_likely_regression_is_the_same_for_a_rate_as_for_a_time(name, better, change, clear):
    figures = {"better": better, "change": change, "interval": (-0.5, 0.5), "verdict": "inconclusive"}

    assert timing(1, name).model_copy(update=figures).is_likely_regression == clear


def test_what_could_hide_a_slowdown_is_no_pass(project, tmp_path):
    lines = bench("lines", "cat lines", "regex", pattern=r"took (\S+) ms", unit="ms")
    commands = [bench(name, f"sh {name}") for name in ("mixed", "rare")]
    project.write("gate.toml", "".join([lines, *commands, bench("nowhere", "cat one", backend="rocm")]))
    figures(project, "one", a=1)
    project.write("mixed", "for n in 100 10 1; do sed s/1/$n/ one; done")
    project.write("rare", 'cat one; sed s/:..a/:\\"b/ one')
    project.write("lines", "run 1: prefill took 100 ms\nrun 2: decode took 10 ms")
    project.commit()
    project.write("rare", f'cat one; ! mkdir {tmp_path}/once || sed s/:..a/:\\"b/ one')
    project.write("lines", "run 1: prefill took 900 ms\nrun 2: decode took 10 ms")
    project.commit()

    ran = project.compare("--time-cap", "0.001")

    assert (ran.code, ran.verdicts["lines/run decode took"]) == (3, "same"), ran
    assert gaps_of(ran) == [
        ("not_timed", "mixed/a"),
        ("not_timed", "rare/b"),
        ("not_timed", "nowhere"),
        ("undecided_benchmark", "lines/run prefill took"),
    ]


def test_a_backend_may_be_new_and_have_only_benchmarks(project):
    figures(project, "times", pp=1)
    project.commit()
    project.write("gate.toml", bench("t", "cat times", backend="blas"))
    project.commit()

    asked, absent = (project.compare("--backend", name) for name in ("blas", "cuda"))

    assert (asked.code, asked.verdicts) == (0, {"t/pp": "same"}), asked
    assert (absent.code, absent.verdicts) == (3, {})


def test_a_broken_command_gets_a_clear_result_and_the_others_keep_theirs(project):
    names = ("crashes", "hangs", "silent", "rows", "never")
    commands = "".join(
        bench(name, f"exec sh {name}", timeout_s=2 if name == "hangs" else 60) for name in names
    )
    project.write("gate.toml", commands + bench("dropped", "cat one"))
    figures(project, "one", a=1)
    figures(project, "several", nan=1, zero=1, gone=1, good=1)
    for name in names:
        project.write(name, {"rows": "cat several", "never": "exit 7"}.get(name, "cat one"))
    project.commit()
    project.write("gate.toml", commands)
    figures(project, "several", nan=float("nan"), zero=0, good=1, new=1)
    for name, script in (("crashes", "kill -SEGV $$"), ("hangs", "sleep 100"), ("silent", "")):
        project.write(name, script)
    project.commit()

    ran = project.compare()

    assert ran.code == 1, ran
    assert {
        name: (cell["verdict"], cell["outcome"])
        for name, cell in ran.benchmarks.items()
        if not cell["control"]
    } == {
        "crashes/a": ("not_comparable", "crash"),
        "hangs/a": ("not_comparable", "timeout"),
        "silent/a": ("not_comparable", "fail"),
        "rows/nan": ("not_comparable", "fail"),
        "rows/zero": ("not_comparable", "fail"),
        "rows/gone": ("not_comparable", "skipped"),
        "rows/new": ("not_comparable", "pass"),
        "rows/good": ("same", "pass"),
        "never": ("not_comparable", "fail"),
    }
    broken = dict.fromkeys(("crashes/a", "hangs/a", "silent/a", "rows/nan", "rows/zero"), "new_failure")
    assert ran.changes == broken | {"rows/gone": "vanished", "dropped": "vanished"}
    assert "SIGSEGV" in ran.benchmarks["crashes/a"]["reason"]
    assert gaps_of(ran) == [("not_timed", "never")]


def test_calibration_sets_the_margin_of_later_comparisons(project, db_url):
    """The second build of any commit is 1.5% slower."""
    biased = "case $PWD in */base/*) echo 1000;; *) echo $((1015 + $(cat extra)));; esac"
    project.write("gate.toml", bench("t", biased, "regex", pattern=r"(\d+)", unit="us"))
    project.write("extra", "0")
    project.commit()
    project.commit()

    project.env["GATE_DB"] = db_url

    before = project.compare()
    calibration = project.run(command="calibrate")
    after = project.compare()

    assert [(one.code, one.verdicts["t"]) for one in (before, after)] == [(1, "slower"), (0, "same")]
    assert calibration.code == 0
    assert 0.015 < calibration.benchmarks["t"]["margin"] == after.benchmarks["t"]["margin"] < 0.05


def tiny_model(path):
    width, hidden, vocabulary, rng = 64, 128, 256, np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(256)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_block_count(1)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("none")
    shapes = {"token_embd": (vocabulary, width), "output_norm": (width,)}
    shapes |= {f"blk.0.{name}_norm": (width,) for name in ("attn", "ffn")}
    shapes |= {f"blk.0.attn_{name}": (width, width) for name in ("q", "k", "v", "output")}
    shapes |= {
        "blk.0.ffn_gate": (hidden, width),
        "blk.0.ffn_up": (hidden, width),
        "blk.0.ffn_down": (width, hidden),
    }
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", rng.normal(0, 0.1, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.ggml
def test_the_real_llama_bench_runs_on_a_model_that_git_does_not_track(project):
    command = f"{toolchains.llama_cpp()}/bin/llama-bench -m model.gguf -p 8 -n 4 -d 0,16 -r 2 -t 1 -o json"
    commands = bench("llama", command, "llama-bench") + bench("gpu", command, "llama-bench", backend="vulkan")
    project.write("gate.toml", f'assets = "model.gguf"\n{commands}')
    project.commit()
    tiny_model(project.root / "model.gguf")

    ran = project.compare("--time-cap", "0.001", base="HEAD")

    names = [f"llama/{test}" for test in ("pp8", "tg4", "pp8[depth=16]", "tg4[depth=16]")]
    assert sorted(ran.verdicts) == sorted([*names, "gpu"]), ran
    assert all(
        ran.benchmarks[name]["unit"] == "tok/s" and len(ran.benchmarks[name]["pairs"][3]["head"]) == 2
        for name in names
    )
    assert ran.benchmarks["gpu"]["outcome"] == "fail"
    assert {"cpu", "vulkan"} <= set(re.findall(r"\w+", ran.benchmarks["gpu"]["reason"].splitlines()[0]))


def with_ratio(project, cell="t/turbo", limits="min = 0.5", **values):
    ratio = f'[[ratio]]\nname = "share"\ncell = "{cell}"\nto = "t/q8"\n{limits}\n'
    project.write("gate.toml", bench("t", "cat times") + ratio)
    figures(project, "times", **{"turbo": 10, "q8": 10} | values)
    project.commit()


def test_a_ratio_may_not_be_broken_but_may_be_repaired(project):
    with_ratio(project)
    with_ratio(project, "t/trubo")
    assert gaps_of(project.compare()) == [("not_timed", "")]

    with_ratio(project)
    repaired = project.compare("--accept", "share")

    assert (repaired.code, repaired.changes) == (0, {"share": "vanished"}), repaired


@pytest.mark.parametrize(("limits", "code"), [("min = 0.5", 1), ("max = 6", 0)])
def test_a_range_excuses_a_regression_only_on_a_side_that_it_limits(project, limits, code):
    with_ratio(project, limits=limits)
    with_ratio(project, limits=limits, turbo=50)

    assert project.compare().code == code


def test_a_benchmark_that_neither_side_can_time_is_listed(project):
    rows = [{"name": "a", "real_time": 1}, {"name": "b", "skipped": True}]
    project.write("gate.toml", bench("t", "cat report", "google-benchmark"))
    project.write("report", json.dumps({"context": {}, "benchmarks": rows}))
    project.commit()
    project.commit()

    ran = project.compare()

    assert (ran.code, ran.verdicts) == (0, {"t/a": "same", "t/b": "not_comparable"}), ran


@pytest.mark.parametrize(("builds_itself", "code"), [(False, 3), (True, 1)])
def test_a_build_outside_the_checkout_is_not_timed_for_both_sides(project, tmp_path, builds_itself, code):
    build, program = f"install bench.sh {tmp_path}/bench", f"{tmp_path}/bench"
    command = f"{build} && {program}" if builds_itself else program
    project.write("gate.toml", f'build = "{build}"\n' + bench("time", command))
    for value in (10, 20):
        project.write(
            "bench.sh", f"#!/bin/sh\necho '{json.dumps({'name': 'a', 'value': value, 'unit': 'ms'})}'"
        )
        project.commit()

    assert project.compare().code == code


def test_rows_of_one_name_hide_no_regression(project):
    project.write("gate.toml", bench("time", "cat times", "regex", pattern=r"(\d+) ms", unit="ms"))
    for last in (14, 28):
        project.write("times", f"10 ms\n12 ms\n{last} ms")
        project.commit()

    assert ("not_timed", "time") in gaps_of(project.compare())


def test_a_benchmark_command_whose_rows_mostly_skip_has_no_answer(project):
    row = {"run_type": "iteration", "iterations": 1, "real_time": 5, "time_unit": "ns"}
    rows = [row | {"name": name, "skipped": name != "a", "skip_message": "no data"} for name in "abc"]
    project.write("times", json.dumps({"context": {}, "benchmarks": rows}))
    project.write("gate.toml", bench("time", "cat times", "google-benchmark"))
    project.commit()
    project.commit()

    assert gaps_of(project.compare()) == [("not_timed", "")]
