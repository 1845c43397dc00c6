import re
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from tests.support.records import on, run_of, timing

FAILS, PASSES = {"gemm": "fail", "gemv": "pass"}, {"gemm": "pass", "gemv": "pass"}


def test_a_narrow_terminal_says_once_what_every_row_says(record, monkeypatch):
    record.add(run_of(FAILS), run_of(PASSES, card="T4"))
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "60")

    shown = re.sub(r"\x1b\[[\d;]*m", "", record.gate("report").out)

    assert re.findall(r"Driver: ([^;]+);", shown).count("NVIDIA 615.71.09") == 1
    assert re.search(r"^Card +vulkan\nRTX 2080 Ti +fail *\nT4 +pass *$", shown, re.M)
    assert max(map(len, shown.splitlines())) <= 60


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


def test_html_plots_each_value_of_a_trend(record):
    record.add(*(run_of({}, commit=n, benchmarks=[timing(100 + n)]) for n in (1, 2, 3)))

    assert Page(record.gate("report", "--card", "2080 ti", "--format", "html").out).tags.count("circle") == 3


HOSTILE = [
    "a | pass |",
    "![x](http://x/y.png)",
    '"><script>x</script><p onclick="x',
    "`a` @all #1 *b* {{ 7 * 7 }}",
    "[red]x[/red] \\| <!-- gate:end -->",
    "'; DROP TABLE runs; -- www.example.invalid",
]


@pytest.mark.slow
def test_hostile_names_stay_text_in_every_format(record, project, db_url):
    record.use(db_url)
    given = [f"{name}\n\0\x1b[2J\x9b\u202e" for name in HOSTILE]
    for name in given:
        device = on(name, backend=name, driver=name, architecture=name, env={name: name})
        benchmark = timing(1, name=name).model_copy(update={"unit": name})
        record.add(
            *(run_of({name: "fail"}, commit=n, devices=device, benchmarks=[benchmark]) for n in (1, 2))
        )
    project.write("own.j2", "| Card |\n|---|\n{% for row in rows %}\n| {{ row.card }} |\n{% endfor %}")

    def check(command, names):
        if command[0] == "report":
            html, markdown = (record.gate(*command, "--format", name).out for name in ("html", "markdown"))
        else:
            html, markdown = "", record.gate(*command).out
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
