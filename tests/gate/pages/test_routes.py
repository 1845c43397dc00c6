"""What the pages say, and to whom."""

import html
import re
import shlex
from datetime import timedelta
from urllib.parse import quote, urljoin

import pytest
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import update

from gate.db.server import repositories, runners, tables, targets
from gate.engine.records import Gap, Run
from gate.engine.records.comparison import Comparison
from gate.pages.page import ROWS
from tests.support import page_data, toolchains
from tests.support.page_data import (
    CASE,
    HOSTILE,
    PR_HEAD,
    PRIVATE,
    PRIVATE_CASE,
    PRIVATE_HEAD,
    PUBLIC,
    QUEUED_HEAD,
)
from tests.support.pages import client_of
from tests.support.records import START, on, run_of, timing, unmask

OURS, THEIRS = f"/r/{PUBLIC}", f"/r/{PRIVATE}"
GREEN_FILL = "#1a7f37"
BELOW_PRIVATE = [
    f"/commits/{PRIVATE_HEAD}",
    "/cards/Secret Card",
    "/runs/private",
    "/runs/private/run.json",
    "/runs/private/failures/0",
    f"/cases/{PRIVATE_CASE}",
    f"/runs/private/cases/{PRIVATE_CASE}",
    "/pulls/3",
    "/jobs/4",
    "/badges/cards/Secret Card.svg",
]
OF_EVERY_REPOSITORY = ["", "/matrix.json", "/badges/status.svg", "/queue", "/drift", "/runs", "/cards"]


def text_of(markup):
    return html.unescape(re.sub("<[^>]*>", "", markup))


def rows_of(response):
    assert response.status_code == 200, response.text
    rows = re.findall("<tr>(.*?)</tr>", response.text)
    return [[text_of(cell) for cell in re.findall("<td.*?</td>", row)] for row in rows]


def verdicts_of(response):
    return [
        (tone, text_of(text)) for tone, text in re.findall('class="verdict (.*?)">(.*?)</p>', response.text)
    ]


def notes_of(response):
    return [text_of(note) for note in re.findall("<p>(.*?)</p>", response.text)]


def replay_of(response):
    return text_of(re.findall("<pre>(.*?)</pre>", response.text, re.S)[-1]).splitlines()


def link_to(response, text):
    return html.unescape(re.search(f'href="([^"]*)">{re.escape(text)}</a>', response.text)[1])


def crawl(client, home="/"):
    """Every page and file that links lead to."""
    found, waiting = {}, [home]
    while waiting:
        if (path := waiting.pop()) not in found:
            found[path] = client.get(path.replace(home, "/", 1))
            links = re.findall('<a [^>]*href="([^"]*)"', found[path].text)
            waiting += [urljoin(path, html.unescape(link)) for link in links]
    return found


def samples_of(response):
    families = text_string_to_metric_families(response.text)
    return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}


@pytest.mark.slow
def test_every_link_leads_to_a_page_and_none_tells_a_stranger_of_the_private_repository(db_url):
    client = client_of(page_data.filled(db_url))

    found = crawl(client) | {path: client.get(path) for path in ("/metrics", "/healthz", "/openapi.json")}

    assert {path: one.status_code for path, one in found.items() if one.status_code != 200} == {}
    ends = ["/queue", f"/commits/{PR_HEAD}", "/cards/A100", "/main5/failures/1", "/base/run.json", CASE]
    assert all(any(path.endswith(end) for path in found) for end in ends)
    assert [path for path, one in found.items() if re.search("hush|secret[ _-]", one.text, re.I)] == []
    assert [path for path, one in found.items() if "<img" in one.text and ".json" not in path] == []
    for odd in (
        "/commits/%00",
        "/commits/%25%25%25%25",
        "/cards/%00",
        "/runs/%00",
        "/cases/%00",
        "/benchmarks/%00",
        "/pulls/%00",
        "/cards/%ff",
    ):
        assert client.get(OURS + odd).status_code == 404, odd


def test_a_nul_in_one_run_does_not_take_the_lists_of_runs_down(db_url):
    world, made = page_data.empty(db_url), page_data.comparison()
    printed = made.comparison.model_copy(update={"gaps": [Gap(kind="errors", message="it printed a \0")]})
    world.add(made.model_copy(update={"comparison": printed}))

    for path in (OURS, f"{OURS}/commits/{PR_HEAD}"):
        page = client_of(world).get(path)
        assert page.status_code == 200
        assert ">comparison<" in page.text and ">measured<" in page.text


@pytest.mark.parametrize("below", [*OF_EVERY_REPOSITORY, *BELOW_PRIVATE])
def test_a_private_page_looks_like_one_that_does_not_exist(world, client, below):
    for headers in ({}, world.bearer("narrow"), world.bearer("hidden"), {"Authorization": "Bearer wrong"}):
        refused, absent = (client.get(top + below, headers=headers) for top in (THEIRS, "/r/no/such"))
        assert (refused.status_code, refused.text) == (404, absent.text)

    assert client.get(THEIRS + below, headers=world.bearer("reader")).status_code == 200


def test_nothing_private_may_be_cached(world, client):
    paths = [
        *(THEIRS + below for below in ("", *BELOW_PRIVATE)),
        "/",
        "/queue",
        "/metrics",
        "/login",
        "/api/x",
    ]
    replies = [client.get(path, headers=world.bearer("reader")) for path in paths]
    replies += [client.get(THEIRS), client.post("/login", data={"token": world.tokens["reader"]})]

    assert {reply.headers["cache-control"] for reply in replies} == {"no-store"}


@pytest.mark.slow
def test_a_password_that_an_earlier_release_stored_is_on_no_page(blank, file):
    url = "https://me:hunter2@host"
    made = run_of(
        {}, id="old", commit=5, event="main", devices=on(env={"MIRROR": url}), setup=[f"curl {url}"]
    )
    blank.add(made.model_copy(update={"results": [page_data.failed(f"get[{url}]", CASE, f"no {url}")]}))
    with blank.service.database.writing() as connection:
        page_data.job(
            connection, page_data.pull(connection, PUBLIC, 27, PR_HEAD), on(), state="error", error=url
        )
    unmask(file)

    below = [
        "/runs/old",
        "/runs/old/run.json",
        "/runs/old/failures/0",
        "/cards/2080 Ti",
        f"/commits/{PR_HEAD}",
    ]
    for path in ("/queue", OURS, *(OURS + one for one in below)):
        text = client_of(blank).get(path).text
        assert "***@host" in text and "hunter2" not in text, path


def test_one_repository_never_shows_the_data_of_another(world, client):
    client.headers.update(world.bearer("reader"))

    assert [client.get(OURS + below).status_code for below in BELOW_PRIVATE] == [404] * len(BELOW_PRIVATE)
    assert "Secret" not in client.get(OURS).text
    assert "RTX" not in text_of(client.get(THEIRS).text)
    assert all("Secret Card" in client.get(path).text for path in (THEIRS, "/queue"))


def test_a_card_takes_no_name_from_another_repository(blank):
    blank.add(run_of({"a": "pass"}, repository=PRIVATE, devices=on("H100 PCIe", uuid="GPU-1")))
    blank.add(run_of({"a": "pass"}, repository=PUBLIC.upper(), devices=on("A100", uuid="GPU-1")))

    page = client_of(blank).get(OURS).text

    assert "A100" in page and "H100" not in page


def test_the_matrix_labels_software_and_keeps_reports_apart(client):
    page = client.get(OURS.upper().replace("/R/", "/r/"))

    assert ["lavapipe (software device)", "Mesa 22.3.6", "pass"] in [row[:3] for row in rows_of(page)]
    assert "A100" in re.search(r"Cards \(reported, not.*?</table>", page.text, re.S)[0]
    assert "A100" not in re.search(r"Cards \(measured.*?</table>", page.text, re.S)[0]


def test_a_card_has_its_failures_and_plots_under_any_spelling(client):
    page = client.get(f"{OURS}/cards/NVIDIA GeForce RTX 2080 Ti")

    assert ["rms_norm", "fail", "vulkan", "NVIDIA 615.71.09", "3333333", "4444444"] in [
        r[:6] for r in rows_of(page)
    ]
    assert link_to(page, "rms_norm") == f"{OURS}/runs/main5/failures/1"
    assert page.text.count("<figure>") == 2


def test_a_comparison_shows_every_benchmark_with_its_interval(client):
    page = client.get(f"{OURS}/runs/compared")

    assert [row for row in rows_of(page) if row and row[0].startswith("matmul")] == [
        ["matmul batch=8", "slower", "1000 tok/s", "950 tok/s", "-5.0%", "-5.4% to -4.4%"],
        ["matmul batch=1", "same", "1000 tok/s", "1001 tok/s", "+0.1%", "-0.3% to +0.7%"],
        ["matmul batch=512", "faster", "1000 tok/s", "1120 tok/s", "+12.0%", "+11.6% to +12.6%"],
    ]
    assert ["gelu", "vanished", "blocks", "vulkan:0", "the head does not declare it"] in rows_of(page)


def test_a_run_file_comes_back_as_it_was_stored(blank):
    blank.add(run := page_data.comparison())

    download = client_of(blank).get(f"{OURS}/runs/compared/run.json")

    assert Run.model_validate_json(download.content) == run
    assert download.headers["content-disposition"] == 'attachment; filename="compared.json"'


def test_a_run_that_tested_nothing_is_not_green(blank):
    blank.add(run_of({"a": "skipped"}, id="idle"))

    ((tone, _),) = verdicts_of(client_of(blank).get(f"{OURS}/runs/idle"))

    assert tone == "yellow"


def test_a_commit_has_the_verdict_of_its_check_even_before_any_run(client, snapshot):
    failed, waiting = (client.get(f"{OURS}/commits/{head[:7].upper()}") for head in (PR_HEAD, QUEUED_HEAD))

    assert [verdicts_of(page)[0][0] for page in (failed, waiting)] == ["red", "yellow"]
    assert link_to(failed, "to_f16") == f"{OURS}/runs/compared/failures/1"
    assert verdicts_of(failed) + verdicts_of(waiting) == snapshot


def test_an_acceptance_shows_on_the_commit_and_on_its_run(blank):
    run = page_data.comparison()
    slower = {"results": run.results[:1], "comparison": Comparison(base_commit=run.base.commit)}
    base = run.base.model_copy(update={"results": run.base.results[:1]})
    blank.add(run.model_copy(update=slower | {"base": base}))
    client, pages = client_of(blank), [f"{OURS}/commits/{PR_HEAD}", f"{OURS}/runs/compared"]
    with blank.service.database.writing() as connection:
        page_data.job(
            connection, page_data.pull(connection, PUBLIC, 27, PR_HEAD), on(), state="done", run="compared"
        )
    before = [verdicts_of(client.get(page))[0][0] for page in pages]

    with blank.service.database.writing() as connection:
        repositories.record_command(
            connection,
            PUBLIC,
            27,
            repositories.CommandRow(1, 0, "ada", "accept", PR_HEAD, "", "ada accepted it"),
        )

    assert before == ["red", "red"]
    assert [verdicts_of(client.get(page))[0][0] for page in pages] == ["green", "green"]
    assert "ada accepted it" in client.get(pages[0]).text


def test_a_commit_from_a_fork_says_how_to_approve_it_and_shows_its_bisection(blank, snapshot):
    suspect = {"commit": "d" * 40, "subject": "Truncate", "belief": 0.99}
    found = {"status": "found", "good": "3" * 40, "bad": PR_HEAD, "commits": 4, "culprit": "d" * 40}
    with blank.service.database.writing() as connection:
        target = page_data.pull(connection, PUBLIC, 27, PR_HEAD, fork=True)
        for answer in (found | {"suspects": [suspect]}, found):
            page_data.job(connection, target, on(), kind="bisect", state="done", bisection=answer)

    page = client_of(blank).get(f"{OURS}/commits/{PR_HEAD}")

    assert verdicts_of(page)[0][0] == "yellow" and f"/gate ok {PR_HEAD}" in page.text
    assert re.search(f"{'d' * 40}.*Truncate", page.text)
    assert re.search("<h2>(.*job 2.*)</h2>", page.text)[1] == snapshot


def test_a_start_that_fits_several_commits_offers_them_all(blank):
    hashes = ["abcd" + digit * 36 for digit in "01"]
    blank.add(*(run_of({"a": "pass"}).model_copy(update={"commit": commit}) for commit in hashes))

    assert rows_of(client_of(blank).get(f"{OURS}/commits/abcd")) == [[], *([commit] for commit in hashes)]


@pytest.mark.parametrize(
    "path",
    [
        "/nowhere",
        f"{OURS}/commits/a",
        f"{OURS}/pulls/99",
        f"{OURS}/jobs/4",  # the private repository's
        f"{OURS}/benchmarks/nope",
        f"{OURS}/runs/nope",
        *(f"{OURS}/runs/compared/failures/{n}" for n in ("0", "2", "-1", "x", "²", "9" * 5000)),
        f"{OURS}/cases/nope.npz",
    ],
    ids=lambda path: path[-20:],
)
def test_a_missing_page_says_what_is_missing(client, path, snapshot):
    page = client.get(path)

    assert page.status_code == 404 and "text/html" in page.headers["content-type"]
    assert notes_of(page)[0] == snapshot


def test_an_unknown_card_gets_the_nearest_names(client):
    page = client.get(f"{OURS}/cards", params={"q": "rtx 2080"})

    assert page.status_code == 404 and verdicts_of(page)[0][0] == "yellow"
    assert re.findall('<td [^>]*><a href="([^"]*)"', page.text)[0] == f"{OURS}/cards/RTX%202080%20Ti"


def test_a_short_run_id_and_a_full_hash_find_their_pages(blank):
    run = run_of({"a": "pass"}).model_copy(update={"commit": "abc1234"})
    blank.add(run)
    client = client_of(blank)

    for path in (f"runs/{run.id[-8:]}", f"runs/{run.id[:8].upper()}", f"commits/abc1234{'5' * 33}"):
        assert "RTX 2080 Ti" in text_of(client.get(f"{OURS}/{path}").raise_for_status().text)


def test_a_cards_page_has_the_ratios_of_mains_policy(blank):
    blank.add(run_of({"a": "pass"}, event="main", benchmarks=[timing(30, "turbo"), timing(40, "plain")]))
    policy = {"reporting": {"ratios": [{"name": "turbo share", "cell": "turbo", "to": "plain", "min": 0.8}]}}
    with blank.service.database.writing() as connection:
        fields = {"base": "1" * 40, "fork": False, "state": "current", "policy": policy}
        targets.put(connection, PUBLIC, "main", "1" * 40, pr=None, branch="main", **fields)

    rows = rows_of(client_of(blank).get(f"{OURS}/cards/2080 Ti"))

    assert ["turbo share", "RTX 2080 Ti", "vulkan", "0.75", "at least 0.8", "below"] in [r[:6] for r in rows]


@pytest.mark.parametrize(
    ("runs", "tone"),
    [
        ([{}], "green"),
        ([{"source": "reported"}], "yellow"),
        ([{"selection": "a"}], "yellow"),
        ([{"event": "pr", "pr": 5}], "yellow"),
        ([{}, {"outcome": "fail", "driver": "550.1"}], "red"),
        ([{}, {"outcome": "error", "driver": "550.1"}], "yellow"),
        ([{}, {"card": "A40", "committed_at": START + timedelta(days=400), "commit": 2}], "yellow"),
    ],
    ids=["pass", "reported", "partial", "not-on-main", "one-driver-fails", "one-driver-errs", "stale"],
)
def test_only_a_whole_fresh_pass_that_gate_measured_on_main_is_green(blank, runs, tone):
    blank.add(
        *(run_of({"a": fields.get("outcome", "pass")}, **{"event": "main"} | fields) for fields in runs)
    )
    client = client_of(blank)

    tones = [verdicts_of(client.get(OURS + page))[0][0] for page in ("", "/cards/RTX 2080 Ti")]
    badges = [client.get(f"{OURS}/badges/{name}.svg").text for name in ("status", "cards/RTX 2080 Ti")]

    assert tones == [tone, tone]
    assert [GREEN_FILL in badge for badge in badges] == [tone == "green"] * 2


def test_a_sweep_has_its_grid_even_if_nothing_moved(blank):
    run = Run.model_validate_json((toolchains.REPOSITORY / "results/h200-sweep.json").read_text())
    blank.add(run.model_copy(update={"repository": PUBLIC}))
    client = client_of(blank)

    for path in (f"runs/{run.id}", f"benchmarks/{quote(run.benchmarks[-1].name, safe='')}"):
        (grid,) = re.findall('<table class="grid">.*?class="legend"', client.get(f"{OURS}/{path}").text, re.S)
        assert (grid.count("<tr>"), grid.count("<a ")) == (16, 60)


def test_a_last_slash_is_dropped_without_leaving_the_site(client):
    moved = [
        client.get(f"http://testserver{path}").headers["location"] for path in (f"{OURS}/", "//a.invalid/")
    ]

    assert moved == [OURS, "/a.invalid"]


@pytest.mark.slow
def test_long_tables_are_paged_and_long_text_is_cut(blank):
    run = run_of({f"t{n:03}": "pass" for n in range(2 * ROWS + 5)}, id="long")
    blank.add(
        run.model_copy(update={"results": [*run.results, page_data.failed("t" * 9000, CASE, "x" * 10**6)]})
    )
    client, path, seen = client_of(blank), f"{OURS}/runs/long", []

    for number in range(3):
        page = client.get(path)
        seen += [row[0] for row in rows_of(page) if row[1:2] == ["pass"]]
        path = urljoin(path, link_to(page, "Next" if number < 2 else "Previous"))
        assert len(page.text) < 50_000

    assert seen == [result.test for result in run.results]
    assert "950,000" in client.get(f"{OURS}/runs/long/failures/{2 * ROWS + 5}").text
    last = client.get(f"{OURS}/runs/long?table3=999&table1=-1").text
    assert re.findall(r"\d+", re.search('class="pager"><small>(.*?)<', last)[1]) == ["201", "206", "206"]


def test_a_replay_command_keeps_a_hostile_file_name_as_one_word(client, snapshot):
    page = client.get(f"{OURS}/runs/{quote(page_data.HOSTILE_RUN, safe='')}/failures/0")

    assert shlex.split(replay_of(page)[-1]) == ["gate", "replay", "$(reboot) <b>.npz"]
    assert "/cases/" not in page.text and notes_of(page) == snapshot
    assert HOSTILE in text_of(page.text) and not re.search("[\x1b\u202e]", page.text)


def test_a_failure_gives_the_commands_that_replay_it(world, client):
    public = client.get(f"{OURS}/runs/compared/failures/1")
    private = client.get(f"{THEIRS}/runs/private/failures/0", headers=world.bearer("reader"))

    assert replay_of(public) == [
        f"git fetch origin {PR_HEAD}",
        f"git checkout {PR_HEAD}",
        f"curl -f -o {CASE} http://testserver{OURS}/runs/compared/cases/{CASE}",
        f"gate replay {CASE}",
    ]
    assert replay_of(private)[2].startswith('curl -f -H "Authorization: Bearer $GATE_TOKEN" -o ')


@pytest.mark.slow
def test_pages_below_a_path_of_the_public_url_link_within_it(file):
    world = page_data.empty(file, public_url="https://ci.invalid/gate")
    world.add(page_data.comparison())
    client = client_of(world)

    found = crawl(client, "/gate/")
    login = client.post("/login", data={"token": world.tokens["reader"], "next": f"/gate{OURS}"})

    assert [
        path for path, one in found.items() if not path.startswith("/gate/") or one.status_code != 200
    ] == []
    assert f"/gate{OURS}/runs/compared/failures/1" in found
    assert login.headers["location"] == f"/gate{OURS}"
    assert {"HttpOnly", "Secure", "SameSite=lax", "Path=/gate/"} <= set(
        login.headers["set-cookie"].split("; ")
    )


def test_a_login_ends_when_its_token_is_revoked(blank):
    client = client_of(blank)
    client.post("/login", data={"token": f" {blank.tokens['reader']}\r\n"})
    before = client.get(THEIRS).status_code

    with blank.service.database.writing() as connection:
        runners.revoke_token(connection, "ada")

    assert (before, client.get(THEIRS).status_code) == (200, 404)


def test_bad_logins_are_refused(world, client):
    good = {"token": world.tokens["reader"]}
    refused = [
        client.post("/login", data={"token": "gate_wrong"}),
        client.post("/login", data={"token": world.tokens["runner"]}),
        client.post("/login", content=b"\xff%ff=&&token"),
        client.post("/login", data=good, headers={"Sec-Fetch-Site": "cross-site"}),
        client.post("/login", data=good | {"padding": "x" * 100_000}),
    ]

    assert [one.status_code for one in refused] == [403, 403, 403, 403, 413]
    assert not client.cookies and not any(good["token"] in one.text for one in refused)


@pytest.mark.parametrize(
    "after", ["//a.invalid/r/x", "https://a.invalid/r/x", "/\\a.invalid", "/r/x\r\nA: b"]
)
def test_a_login_never_leads_to_another_site(world, client, after):
    login = client.post("/login", data={"token": world.tokens["reader"], "next": after})

    assert login.headers["location"] == "/"


def test_metrics_count_what_the_token_may_see(world, client):
    public, all_of_it = (samples_of(client.get("/metrics", headers=h)) for h in ({}, world.bearer("reader")))

    assert [public["gate_jobs", PUBLIC, state] for state in ("queued", "leased", "done", "error")] == [
        1,
        0,
        1,
        1,
    ]
    assert 300 <= public["gate_oldest_queued_seconds", PUBLIC] < 3000
    assert {key[1] for key in all_of_it.keys() - public.keys()} == {PRIVATE, "secret-box"}
    assert client.get("/metrics", headers={"Authorization": "Bearer wrong"}).status_code == 401


def test_the_deployment_page_and_its_alerts_name_the_metrics_that_exist(client):
    served = {key[0] for key in samples_of(client.get("/metrics")) if key[0].startswith("gate_")}

    documented, watched = (
        set(re.findall(r"\bgate_\w+", (toolchains.REPOSITORY / name).read_text()))
        for name in ("docs/guides/server.md", "examples/deployment/alerts.yml")
    )

    assert documented == served and watched and watched <= served


def test_a_silent_runner_is_shown_as_offline(file):
    world = page_data.filled(file, lease_s=3600)
    client = client_of(world)
    before = samples_of(client.get("/metrics"))["gate_runner_up", "lab-1"]

    with world.service.database.writing() as connection:
        connection.execute(update(tables.runners).values(seen_s=tables.runners.c.seen_s - 3 * 3600))

    assert (before, samples_of(client.get("/metrics"))["gate_runner_up", "lab-1"]) == (1, 0)
    row = ["lab-1", "lavapipe (software device)", "Mesa 22.3.6", "vulkan", "offline for 3 h", "yes"]
    assert row in rows_of(client.get("/queue"))


def test_health_fails_with_the_database_and_returns_with_it(blank, file):
    client = client_of(blank)
    before = client.head("/healthz").status_code
    blank.service.database.close()
    content = file.read_bytes()

    file.write_bytes(b"not a database" * 100)
    health, page = client.get("/healthz"), client.get(OURS)
    file.write_bytes(content)

    assert (before, health.status_code, page.status_code) == (200, 503, 503)
    assert [tone for tone, _ in verdicts_of(page)] == ["yellow"]
    assert file.name not in page.text + health.text
    assert client.get("/healthz").json() == {"status": "ok"}
