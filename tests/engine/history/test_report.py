import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from gate.engine.records.comparison import Comparison
from tests.support.records import on, run_of, timing

FAILS, PASSES = {"gemm": "fail", "gemv": "pass"}, {"gemm": "pass", "gemv": "pass"}


def without_ages(text):
    return [re.split(r"  +", line) for line in re.sub(r" \([\d,]+ days? ago\)", "", text).splitlines()]


def test_the_matrix_keeps_apart_what_says_nothing_about_a_card(record):
    record.add(
        run_of(FAILS),
        run_of(PASSES, devices=on(backend="cuda")),
        run_of(PASSES, card="T4", source="reported"),
        run_of(PASSES, devices=on("llvmpipe", kind="software")),
        run_of({"gemm": "error"}, card="unidentified device"),
        run_of(PASSES, card="H200", bundled=True),
    )

    lines = without_ages(record.gate("report", "--commit", "1111").out)

    driver, rest = "NVIDIA 615.71.09", ["1111111", "2026-04-11"]
    assert [line for line in lines if line[0] not in ("", "Card")] == [
        ["team/kernels: at 1111"],
        ["Cards (measured by gate)"],
        ["RTX 2080 Ti", driver, "pass", "fail", *rest, "measured"],
        ["Cards (reported, not measured by gate)"],
        ["T4", driver, "pass", *rest, "reported"],
        ["Software devices, which say nothing about any card (measured by gate)"],
        ["llvmpipe (software device)", driver, "pass", *rest, "measured"],
        ["Details"],
        [
            "RTX 2080 Ti",
            driver,
            "vulkan",
            "1111111",
            "fail",
            "measured",
            "1 pass, 1 fail",
            "gemm (gemm is fail)",
        ],
        ["Not tied to any card"],
        ["unidentified device", driver, "vulkan", "1111111", "error", "measured", "1 error", "gemm is error"],
        ["Hardware checks: at 1111"],
        ["These are gate's own kernels. They check the hardware, and say nothing about the project."],
        ["Cards (measured by gate)"],
        ["H200", driver, "pass", "gate 0.1.0", "2026-04-11", "measured"],
    ]


def test_the_trend_holds_only_the_projects_own_timings_on_main(record):
    def compared(commit, cells, calibration=False, **fields):
        base = run_of({}, commit=1, benchmarks=[timing(1)] * calibration)
        comparison = Comparison(base_commit=base.commit, calibration=calibration)
        return run_of({}, commit=commit, benchmarks=cells, comparison=comparison, base=base, **fields)

    slower = timing(90, verdict="slower", change=-0.08)
    record.add(
        compared(1, [timing(2, verdict="same")], calibration=True),
        run_of({}, benchmarks=[timing(100)]),
        compared(2, [slower, timing(3, name="control", control=True)]),
        compared(3, [timing(4, verdict="slower")], pr=27),
        run_of({}, commit=3, dirty=True, benchmarks=[timing(5)]),
        run_of({}, commit=4, driver="620.1", benchmarks=[timing(99)]),
        compared(5, [slower], source="reported"),
    )

    measured, reported = (
        [(one["value"], one["change"], one["verdict"], one["differences"]) for one in trend["readings"]]
        for trend in record.card()["benchmarks"]
    )

    assert measured == [
        (100, None, None, []),
        (90, -0.08, "slower", []),
        (99, pytest.approx(0.1), None, ["driver NVIDIA 615.71.09 to NVIDIA 620.1"]),
    ]
    assert reported == [(90, -0.08, None, [])]
    assert Page(record.gate("report", "--card", "2080 ti", "--format", "html").out).tags.count("circle") == 3


def test_what_is_not_recorded_has_no_answer(record, project, monkeypatch):
    record.add(run_of(PASSES))

    unknown = record.gate("report", "--card", "RTX 2080")

    assert unknown.code == 3
    assert "the nearest recorded names are: RTX 2080 Ti" in unknown.err
    assert [record.gate("report", "--commit", commit).code for commit in ("2222", "1111", "%")] == [3, 0, 2]
    monkeypatch.delenv("GATE_DB")
    assert [record.gate("report").code, record.gate("supported").code] == [3, 3]
    assert list(project.root.iterdir()) == []


def test_a_narrow_terminal_says_once_what_every_row_says(record, monkeypatch):
    record.add(run_of(FAILS), run_of(PASSES, card="T4"))
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "60")

    shown = re.sub(r"\x1b\[[\d;]*m", "", record.gate("report").out)

    assert shown.count("Driver: NVIDIA 615.71.09; Code: 1111111") == 1
    assert re.search(r"^Card +vulkan\nRTX 2080 Ti +fail *\nT4 +pass *$", shown, re.M)
    assert max(map(len, shown.splitlines())) <= 60


def test_a_family_lists_each_variant_under_its_own_name(record):
    record.add(
        *(run_of(PASSES, card=card) for card in ("V100 SXM2 16GB", "V100 PCIe 32GB", "V100S PCIe 32GB"))
    )

    found = record.json("--card", "v100")

    assert [card["card"] for card in found["cards"]] == ["V100 PCIe 32GB", "V100 SXM2 16GB"]


@pytest.mark.parametrize("command", [["report", "--card", "2080 ti", "--format", "html"], ["supported"]])
def test_the_commands_start_without_the_heavy_libraries(record, project, command):
    record.add(run_of(PASSES))

    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-P", "-m", "gate", *command],
        env=project.env,
        capture_output=True,
        text=True,
        check=True,
    )

    imported = set(re.findall(r"\| +(\w+)$", done.stderr, re.M))
    assert imported & {"sqlalchemy", "numpy", "hypothesis", "alembic", "scipy"} == {"sqlalchemy"}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, text):
        self.texts.append(text.strip())


HOSTILE = [
    "a | pass |",
    "![x](http://x/y.png)",
    '"><script>x</script><p onclick="x',
    "`a` @all #1 *b* {{ 7 * 7 }}",
    "[red]x[/red] \\| <!-- gate:end -->",
    "'; DROP TABLE runs; -- www.example.invalid",
]


def test_hostile_names_stay_text_in_every_format(record, project, db_url):
    record.use(db_url)
    given = [f"{name}\n\0\x1b[2J\x9b\u202e" for name in HOSTILE]
    for name in given:
        device = on(name, backend=name, driver=name, architecture=name, env={name: name})
        cell = timing(1, name=name).model_copy(update={"unit": name})
        record.add(*(run_of({name: "fail"}, commit=n, devices=device, benchmarks=[cell]) for n in (1, 2)))
    project.write("own.j2", "| Card |\n|---|\n{% for row in rows %}\n| {{ row.card }} |\n{% endfor %}")

    def check(command, names):
        html = record.gate(*command, "--format", "html").out if command[0] == "report" else ""
        markdown = record.gate(*command, *["--format", "markdown"] * bool(html)).out
        for page in map(Page, filter(None, [html, MarkdownIt().enable("table").render(markdown)])):
            assert {f"{name} [2J" for name in names} <= set(page.texts)
            assert not {"img", "script", "em", "a"} & set(page.tags)
            assert not {"onclick", "href", "src"} & page.attributes
        assert not re.search("[\0\x1b\x9b\u202e]", html + markdown)

    for command in (
        ["report"],
        ["supported", "--output=-"],
        ["supported", "--output=-", "--template=own.j2"],
    ):
        check(command, HOSTILE)
    for name, spelling in zip(HOSTILE, given, strict=True):
        check(["report", "--card", spelling], [name])
        assert f"\n{name} [2J  fail" in record.gate("report", "--card", spelling).out
        assert record.card(spelling)["open_failures"][0]["result"]["test"] == spelling
    for format in ("table", "json"):
        assert not re.search("[\0\x1b\x9b\u202e]", record.gate("report", "--format", format).out)
    assert [record.gate("supported").code, record.gate("supported", "--check").code] == [0, 0]
