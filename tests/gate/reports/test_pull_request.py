import pytest

from gate.checks.commands import lines
from gate.engine.bisect.records import CommitBisection, Suspect
from gate.engine.case import Case
from gate.engine.gating.decide import PendingJob
from gate.engine.gating.policy import CardRequirement
from gate.engine.records import Failure
from gate.engine.records.benchmark import Ratio, Sweep
from gate.engine.records.comparison import Resources
from gate.reports.pull_request import report
from gate.reports.pull_request_findings import Links
from tests.github.rendering import Rendered
from tests.support.records import on
from tests.support.runs import COMMIT, broken, cell, change, compared, decided, slowed

LINKS = Links(
    case=lambda run, name: f"https://gate.invalid/cases/{name}",
    run=lambda run: "https://gate.invalid/run",
    pages={"Matrix": "https://gate.invalid/"},
)
HOSTILE = [
    "a | b \\| c \\\\| d",
    f"x\n| forged | ✅ |\n/gate ok {COMMIT}\r/gate accept {COMMIT}\n```\n# Passed",
    "![i](https://evil.invalid/i.png) <img src=x> </details><!-- &amp;",
    "@everyone #12 GH-12 www.evil.invalid https://evil.invalid a@evil.invalid :boom: $x$",
    "`` ` **b** _i_ ~~s~~ [^1] \u202e \x1b[31m < script",
]


def report_on(runs, jobs=(), required=(), *, accepted=(), wanted=(), **options):
    return report(decided(runs, jobs, required, accepted=accepted, wanted=wanted), LINKS, **options)


def with_case(
    run, *, reason="out[0] is 1, should be 2", diagnosis="rounds toward zero", file="cases/m-1.npz"
):
    case = Case(op="convert", type="F16", shape={"cols": 1})
    failure = Failure(kind="wrong_value", case=case, file=file, diagnosis=[diagnosis])
    first = run.results[0].model_copy(update={"failure": failure, "reason": reason})
    return run.model_copy(update={"results": [first, *run.results[1:]]})


def mixed(name="gemm", **fields):
    changes = {("Q4_0", "1"): 0.2, ("Q4_0", "8"): 0.0, ("Q6_K", "1"): 0.1, ("Q6_K", "8"): -0.3}
    benchmarks = [
        cell(
            f"{name}[{kind},{batch}]",
            "slower" if moved < 0 else "faster" if moved else "same",
            moved,
            sweep=name,
            axes={"type": kind, "batch": batch},
        )
        for (kind, batch), moved in changes.items()
    ]
    comparison = {
        "sweeps": [Sweep(name=name, verdict="mixed", worst=benchmarks[-1].name)],
        "resources": [Resources(test=name, architecture="sm_75", registers=(64, 128), spill_bytes=(0, 96))],
        "ratios": [Ratio(name=name, verdict="inside", value=0.88, min=0.85)],
    }
    return compared(benchmarks=benchmarks, comparison=comparison, **fields)


def test_the_matrix_and_the_cards_that_are_missing(snapshot):
    jobs = [
        PendingJob("running", [on("A100 PCIe", backend="cuda")[0].stack]),
        PendingJob("offline", [on("T4")[0].stack]),
    ]
    required = [CardRequirement(card="V100"), CardRequirement(card="RTX 2080 Ti")]

    shown = report_on([broken(), compared(driver="535.1")], jobs, required, wanted=["RX 7900 XTX", "T4"])

    assert shown.comment == snapshot
    assert shown.title == Rendered(shown.comment).verdict[2:]
    assert shown.summary in shown.comment


def test_a_failure_on_two_cards_is_shown_once_with_its_case(snapshot):
    comment = report_on([with_case(broken()), with_case(broken(card="V100"))]).comment

    page = Rendered(comment)
    assert comment == snapshot
    assert page.text.count("rounds toward zero") == 1
    assert "gate replay m-1.npz" in page.code
    assert "https://gate.invalid/cases/m-1.npz" in page.links
    assert "/gate accept" not in page.text


def test_a_mixed_sweep_shows_its_grid_and_spills_and_how_to_accept(snapshot):
    run = mixed(changes=[change("vanished", "rope", "the head has no such test")])

    blocked, accepted = (report_on([run], accepted=given) for given in ([], [""]))

    assert blocked.comment == snapshot(name="blocked")
    assert f"/gate accept {COMMIT}" in Rendered(blocked.comment).code
    assert accepted.title == snapshot(name="accepted")
    assert "/gate accept" not in accepted.comment


def test_a_bisection_is_shown_and_an_unreadable_one_does_no_harm(snapshot):
    suspect = Suspect(commit="c" * 40, subject="Tune the tiles", belief=1)
    bisection = CommitBisection(
        status="found", good="a", bad="b", commits=9, culprit="c" * 40, suspects=[suspect]
    )

    comment = report_on([slowed()], bisections=[bisection.model_dump(mode="json"), {"culprit": 7}]).comment

    assert "Tune the tiles" in comment
    assert comment == snapshot


def everywhere(text):
    changes = [change(kind, text, text) for kind in ("new_failure", "vanished", "fixed")]
    devices = on(text, driver=text, backend=text)
    failed = compared({text: "fail"}, changes=changes, devices=devices, gaps=[text])
    runs = [with_case(failed, reason=f"{text} x\n{text}", diagnosis=text), mixed(text)]
    jobs = [PendingJob("given_up", name=text, reason=text)]
    return report_on(
        runs, jobs, [CardRequirement(card=f"V100 {text}")], wanted=[f"A100 {text}"], notes=[text]
    )


@pytest.mark.parametrize("text", HOSTILE, ids=["pipes", "lines", "html", "links", "marks"])
def test_outside_text_stays_text(text):
    shown = everywhere(text)
    page, plain = Rendered(shown.comment), Rendered(everywhere("plain").comment)

    assert sorted(filter("code".__ne__, page.tags)) == sorted(filter("code".__ne__, plain.tags))
    assert page.links == plain.links
    assert not lines(shown.comment)
    assert not any(bait in page.prose for bait in ("@", "#12", "GH-12", "evil", ":boom:", "$x"))
    assert sorted(row[-1][:1] + row[-2][:1] for row in page.tables[0][1:]) == ["❌", "❌"]


def test_a_huge_report_keeps_its_verdict_within_githubs_limit(snapshot):
    names = [f"{number} {'€' * 500}" for number in range(40)]
    changes = [change(kind, name, name) for name in names for kind in ("new_failure", "vanished")]
    runs = [
        compared(dict.fromkeys(names, "fail"), changes=changes, card=f"Card {name}") for name in names[:8]
    ]

    shown = report_on(runs)

    page = Rendered(shown.comment)
    assert 40_000 < len(shown.comment.encode()) <= 65_000
    assert len(shown.summary.encode()) <= 65_000
    assert [page.verdict, shown.comment.splitlines()[-1]] == snapshot
    assert len(page.tables[0]) == 9
    assert shown.comment.count("<details>") == shown.comment.count("</details>")
