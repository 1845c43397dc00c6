from datetime import timedelta

import pytest

from gate.engine.records import TestedDevice
from tests.support.records import START, on, run_of

FAILS, PASSES = {"gemm": "fail"}, {"gemm": "pass"}


def test_only_the_projects_tests_on_a_named_card_count_as_support(record, project, snapshot):
    project.write("gate.toml", '[cards]\nwanted = ["NVIDIA H200", "rtx2080ti", "V100", "RX 7900 XTX", "A40"]')
    build = TestedDevice(id="cpu:0/build", stack=on("EPYC CPU", kind="cpu", backend="cpu")[0].stack)
    failed_build = run_of({"build": "fail"})
    result = failed_build.results[0].model_copy(update={"device": build.id})
    record.add(
        run_of(PASSES),
        run_of(PASSES, card="V100 PCIe 32GB", source="reported"),
        run_of(PASSES, card="A40", selection="gemm"),
        run_of(PASSES, card="H200", bundled=True),
        run_of(PASSES, devices=on("llvmpipe", kind="software"), bundled=True),
        run_of(PASSES, card="unidentified device"),
        run_of(PASSES, devices=on("L4", backend="build")),
        failed_build.model_copy(update={"devices": [build], "results": [result]}),
        run_of(PASSES, devices=on("llvmpipe", kind="software")),
        run_of(PASSES, devices=on("EPYC CPU", kind="cpu")),
    )

    support = record.supported()

    assert {row["card"]: (row["kind"], row["source"], row["status"]) for row in support["rows"]} == {
        "A40": ("gpu", "measured", "partial"),
        "RTX 2080 Ti": ("gpu", "measured", "pass"),
        "V100 PCIe 32GB": ("gpu", "reported", "pass"),
        "EPYC CPU": ("cpu", "measured", "pass"),
        "llvmpipe": ("software", "measured", "pass"),
    }
    assert [row["card"] for row in support["checks"]] == ["H200", "llvmpipe"]
    assert [wanted["card"] for wanted in support["wanted"]] == ["A40", "NVIDIA H200", "RX 7900 XTX"]
    assert record.gate("supported", "--output", "-").out == snapshot


def test_the_file_links_to_the_site(record, project):
    record.add(run_of(PASSES))
    project.write("gate.toml", 'site_url = "https://team.github.io/kernels/"')

    assert "(https://team.github.io/kernels/)" in record.gate("supported", "--output", "-").out


def test_a_card_has_one_row_however_many_drivers_it_has(record, snapshot):
    record.add(run_of(PASSES, commit=2, driver="535.309"), run_of(FAILS, driver="535.54"))

    (row,) = record.supported()["rows"]

    assert row["drivers"] == ["NVIDIA 535.54", "NVIDIA 535.309"]
    assert (row["status"], row["commit"]) == ("fail", "1111111")
    assert row["reason"] == snapshot


def test_old_results_are_stale_and_their_cards_are_wanted_again(record, project, snapshot):
    later = START + timedelta(days=92)
    record.add(run_of(PASSES, card="Apple M1 Max"), run_of(PASSES, commit=2, committed_at=later))
    project.write("gate.toml", '[cards]\nwanted = "M1 Max"')
    assert record.supported_rows("card", "stale") == [["Apple M1 Max", True], ["RTX 2080 Ti", False]]
    assert [wanted["card"] for wanted in record.supported()["wanted"]] == ["M1 Max"]
    assert record.gate("supported", "--output", "-").out == snapshot

    project.write("gate.toml", '[cards]\nwanted = "M1 Max"\nstale_after_days = 91')
    assert record.supported_rows("card", "stale") == [["Apple M1 Max", False], ["RTX 2080 Ti", False]]
    assert record.supported()["wanted"] == []


@pytest.mark.slow
def test_the_text_does_not_depend_on_the_order_of_storage(record, project):
    all_runs = [
        run_of(outcomes, commit=commit, card=card, driver=driver, started_at=START)
        for card in ("T4", "A40")
        for driver in ("580.1", "615.2")
        for commit, outcomes in [(1, FAILS), (2, PASSES), (2, {"gemv": "unsupported"}), (2, {card: "crash"})]
    ]
    texts = []
    for name, ordered in [("a.db", all_runs), ("b.db", all_runs[::-1])]:
        record.use(project.root / name)
        record.add(*ordered)
        texts.append(record.gate("supported", "--output", "-").out)

    assert texts[0] == texts[1]
    assert "| T4 |" in texts[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("encoding", "start", "newline"),
    [
        ("utf-8", "", "\n"),
        ("utf-8", "\ufeff", "\r\n"),
        ("utf-16-le", "\ufeff", "\r\n"),
        ("cp1252", "", "\r\n"),
    ],
)
def test_hand_written_text_is_kept_byte_for_byte(record, project, encoding, start, newline):
    path = project.root / "SUPPORTED_GPUS.md"
    before, after = (
        text.replace("\n", newline).encode(encoding) for text in (f"{start}# Café\n", "\nMerci é")
    )
    path.write_bytes(before)
    record.add(run_of(FAILS))
    assert [record.gate("supported", "--check").code, record.gate("supported").code] == [1, 0]
    path.write_bytes(edited := path.read_bytes() + after)
    assert record.gate("supported", "--check").code == 0

    record.add(run_of(PASSES, commit=2))
    outdated = record.gate("supported", "--check")
    assert (outdated.code, path.read_bytes()) == (1, edited)
    assert "+| RTX 2080 Ti |" in outdated.out

    assert [record.gate("supported").code, record.gate("supported", "--check").code] == [0, 0]
    text = path.read_bytes()
    assert (text[: len(before)], text[-len(after) :]) == (before, after)
    assert "| pass |" in text.decode(encoding)
    assert "| fail |" not in text.decode(encoding)
    assert text.decode(encoding).count("\n") == text.decode(encoding).count(newline)


@pytest.mark.parametrize("markers", [["begin"], ["end", "begin"], ["begin", "end", "begin", "end"]], ids=str)
def test_broken_markers_leave_the_file_alone(record, project, markers):
    text = "".join(f"<!-- gate:{marker} -->\nMine\n" for marker in markers)
    path = project.write("docs/cards.md", text)
    record.add(run_of(PASSES))

    ran = record.gate("supported", "--output", "docs/cards.md")

    assert (ran.code, path.read_text()) == (2, text)
    assert "<!-- gate:begin -->" in ran.err


def test_a_template_fills_the_space_between_the_markers(record, project):
    project.write(
        "own.j2", "{% for row in rows %}\n- {{ row.card }}: {{ row.status }}\n{% endfor %}{{ standard }}"
    )
    record.add(run_of(PASSES))

    assert record.gate("supported", "--template", "own.j2").code == 0
    assert "-->\n\n- RTX 2080 Ti: pass\n## " in (project.root / "SUPPORTED_GPUS.md").read_text()


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("\n{% for %}", "own.j2:2: "),
        ("{{ cards }}", "'cards' is undefined"),
        ("{{ rows.__class__.__mro__ }}", "unsafe"),
        ("<!-- gate:end -->", "markers"),
        (None, "own.j2"),
    ],
)
def test_a_bad_template_is_refused_with_its_cause(record, project, template, message):
    if template:
        (project.root / "own.j2").write_text(template)
    record.add(run_of(PASSES))

    ran = record.gate("supported", "--template", "own.j2")

    assert ran.code == 2, ran
    assert message in ran.err
    assert not (project.root / "SUPPORTED_GPUS.md").exists()


def test_a_newer_commit_that_does_not_build_is_named(record, snapshot):
    build = TestedDevice(id="vulkan:0", stack=on("EPYC CPU", kind="cpu", backend="build")[0].stack)
    record.add(run_of(PASSES), run_of({"build": "fail"}, commit=2, devices=[build]))
    assert record.supported()["broken"] == "2222222"
    assert record.gate("supported", "--output", "-").out == snapshot

    record.add(run_of(PASSES, commit=3))

    assert record.supported()["broken"] == ""


def test_a_container_images_variables_fill_no_row_of_the_bundled_kernels(record):
    env = {"CC": ".../gcc", "CUDA_VERSION": "13.0.2"}
    record.add(*(run_of(PASSES, devices=on(backend="cuda", env=env), bundled=b) for b in (True, False)))

    support = record.supported()

    assert [row["reason"] for row in support["checks"]] == [""]
    assert [row["reason"] for row in support["rows"]] == ["with CC=.../gcc"]
