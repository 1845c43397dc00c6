"""A new KV-cache format is tracked as a ratio to q8_0 on one machine, by depth, against expected ranges.

The ratios follow a project's hardware matrix. The rates behind them and the reporters are made up.
"""

import json
import re

import pytest

from tests.e2e.stories.helpers import findings, jsonl, part
from tests.support.history import steady

pytestmark = pytest.mark.slow

RATIOS = """
[[ratio]]
name = "decode at 4K"
cell = "decode and turbo3 and depth=4K]"
to = "decode and q8_0 and depth=4K]"
min = 0.85
max = 0.90

[[ratio]]
name = "decode at 42K"
cell = "decode and turbo3 and depth=42K]"
to = "decode and q8_0 and depth=42K]"
min = 0.68
max = 0.75

[[ratio]]
name = "perplexity"
cell = "perplexity and turbo3"
to = "perplexity and q8_0"
max = 1.02
"""
VOLUNTEERS = """
date,commit,card,source,benchmark,cache,depth,value,unit,better,note
2025-07-20,bbbbbbb,M5 Max,comment 1,decode,q8_0,4K,80,t/s,,
2025-07-20,bbbbbbb,M5 Max,comment 1,decode,turbo3,4K,71.2,t/s,,
2025-07-20,bbbbbbb,M5 Max,comment 1,decode,q8_0,42K,50,t/s,,
2025-07-20,bbbbbbb,M5 Max,comment 1,decode,turbo3,42K,36,t/s,,
2025-07-20,bbbbbbb,M5 Max,comment 1,perplexity,q8_0,,6.11,ppl,lower,
2025-07-20,bbbbbbb,M5 Max,comment 1,perplexity,turbo3,,6.18,ppl,lower,
2025-07-02,bbbbbbb,M1 Max,comment 2,decode,q8_0,32K,44,t/s,,
2025-07-21,bbbbbbb,M1 Max,comment 2,decode,turbo3,42K,4,t/s,,
2025-07-22,bbbbbbb,M1 Max,comment 3,decode,q8_0,42K,30,t/s,,
2025-07-22,bbbbbbb,M1 Max,comment 3,decode,turbo3,42K,10.8,t/s,,
2025-03-01,aaaaaaa,M2 Pro,comment 4,decode,q8_0,4K,30,t/s,,
2025-03-01,aaaaaaa,M2 Pro,comment 4,decode,turbo3,4K,21,t/s,,someone else's port
2025-07-22,bbbbbbb,M4 Pro,comment 5,decode,turbo3,4K,pending,t/s,,
"""


def test_a_rotated_3_bit_format_is_judged_by_its_own_definition(project):
    project.copy_example("kv-cache")
    right = project.run()
    suite = project.root / "gate_suite.py"
    suite.write_text(suite.read_text().replace("16, 32, 64)", "16, 32)"))  # the rotation stops a step early
    wrong = project.run()

    assert (right.code, list(right.outcomes.values())) == (0, ["pass"] * 3), right
    assert (wrong.code, list(wrong.outcomes.values())) == (1, ["fail"] * 3), wrong
    assert "FAIL cpu/attention/attention[TURBO3] on " in wrong.out
    case = wrong.results["cpu/attention/attention[TURBO3]"]["failure"]["file"]
    assert project.gate("replay", case).code == 1


def test_volunteers_ratios_are_taken_within_one_run_and_show_their_source_and_age(project, snapshot):
    project.write("gate.toml", RATIOS + '[cards]\nwanted = ["M2 Pro", "M3 Ultra", "M4 Pro"]')
    project.write("matrix.csv", VOLUNTEERS)
    assert project.gate("import", "matrix.csv", "--backend", "metal").code == 0

    matrix, listed = project.gate("report"), project.gate("supported", "--output", "-")
    card = project.gate("report", "--card", "M1 Max", "--format", "json")

    assert [ran.code for ran in (matrix, listed, card)] == [0] * 3
    assert steady(part(matrix.out, "Ratios")) == snapshot(name="ratios")
    assert re.search(r"aaaaaaa +2025-03-01 \([\d,]+ days ago\) +reported \(comment 4\)", matrix.out)
    assert steady(part(listed.out, "## Stale results")) == snapshot(name="wanted")
    assert [(ratio["value"], ratio["position"]) for ratio in json.loads(card.out)["ratios"]] == [
        (None, None),
        (0.36, "below"),
    ]


def measure(project, *, at_4k, at_42k, perplexity):
    rates = {("q8_0", "4K"): 80, ("turbo3", "4K"): at_4k, ("q8_0", "42K"): 50, ("turbo3", "42K"): at_42k}
    rows = [
        {"name": "decode", "value": rate, "unit": "tok/s", "axes": {"cache": cache, "depth": depth}}
        for (cache, depth), rate in rates.items()
    ]
    rows += [
        {"name": f"perplexity of {cache}", "value": value, "unit": "ppl", "direction": "lower"}
        for cache, value in (("q8_0", 6.11), ("turbo3", perplexity))
    ]
    project.install_cards("Apple M5 Max")
    project.write("figures", jsonl({"device": "Apple M5 Max", "backend": "metal"}, *rows))
    return project.commit()


def test_only_leaving_a_range_blocks_a_change_and_it_cannot_move_the_range(project, snapshot):
    settings = '[[bench]]\nname = "kv"\ncommand = "cat figures"\nformat = "jsonl"\n' + RATIOS
    project.write("gate.toml", settings)
    measure(project, at_4k=71.2, at_42k=36, perplexity=6.18)
    project.write("gate.toml", settings.replace("0.68", "0.01"))
    head = measure(project, at_4k=68.8, at_42k=4.5, perplexity=6.5)

    ran = project.compare()

    assert ran.code == 1, ran
    assert steady(findings(ran)) == snapshot(name="cliff")
    assert [name for name, bench in ran.benchmarks.items() if bench["blocking"]] == [
        "kv/decode[cache=turbo3,depth=42K]",
        "kv/perplexity of turbo3",
    ]
    project.write("gate.toml", settings + '[cards]\nwanted = ["M5 Max", "M1 Max"]')
    assert steady(part(project.gate("report").out, "Ratios"), head=head) == snapshot(name="measured")
    wanted = part(project.gate("supported", "--output", "-").out, "## Wanted cards")
    assert "M1 Max" in wanted
    assert "M5 Max" not in wanted
