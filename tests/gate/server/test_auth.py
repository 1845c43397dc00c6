"""What must get nowhere."""

import base64

from gate.db.server import runners
from gate.engine.gating.jobs import MAX_CASE_BYTES, JobResult
from gate.engine.records.comparison import Comparison
from tests.support.records import on
from tests.support.simulated_runner import AMPERE, NAME, TURING, answer


def test_a_fork_runs_only_after_a_writer_approves_that_very_commit(world):
    runner, unprotected = world.runner(), world.runner("unprotected", forks=False)
    number, head = world.open(fork=True)
    world.hosted.permissions["triager"] = "read"
    for author in ("stranger", "triager", None):
        world.hosted.comment(number, f"/gate ok {head}", author=author)
    world.hosted.comment(number, f"/gate ok {head}")["updated_at"] = "2027-01-01T00:00:00Z"  # edited
    for text in ("/gate ok", f"/gate ok {head[:39]}", f"> /gate ok {head}", f"/gate ok {'0' * 40}"):
        world.hosted.comment(number, text)
    world.say(number, "/gate rerun\n/gate bisect")
    world.tell(world.hosted.check_run_event(head))
    world.say(world.open(draft=True)[0], f"/gate ok {head}\n/gate bisect --bad {head}")  # on another one
    admin = world.token("admin", "admin")
    for kind in ("reruns", "bisections"):
        refused = world.http.post(f"/api/repositories/{NAME}/{kind}", json={"pr": number}, headers=admin)
        assert f"needs `/gate ok {head}`" in refused.json()["detail"]

    assert (world.jobs(head=head), runner.claim()) == ([], None)
    assert world.hosted.verdict(head) == "action_required"
    assert f"/gate ok {head}" in world.report(number)

    world.say(number, f"/gate ok {head.upper()}")
    assert unprotected.claim() is None
    assert [(order.head, order.fork) for order in runner.work()] == [(head, True)]
    assert world.hosted.verdict(head) == "success"


def test_a_push_after_approval_is_not_approved_whichever_is_heard_first(world):
    runner = world.runner()
    number, reviewed = world.open(fork=True)
    approval = world.hosted.comment_event(world.hosted.comment(number, f"/gate ok {reviewed}"))
    world.hosted.push(number, pushed := world.commit(reviewed))
    world.tell(approval)
    assert runner.claim() is None

    world.say(number, f"/gate ok {pushed}")
    later = world.push(number)

    assert runner.claim() is None
    assert world.hosted.verdict(later) == "action_required"


def test_a_pull_request_is_held_to_the_policy_that_it_edits_away(world):
    runner = world.runner("optional", AMPERE)
    world.project.git("switch", "--quiet", "--create", "lenient")
    world.project.write("gate.toml", f'[cards]\nrequired = ["{AMPERE}"]\n')
    number, head = world.open(world.project.commit())
    runner.work()

    assert world.hosted.verdict(head) == "in_progress"
    assert f"**Required:** {TURING}" in world.report(number)


def test_a_policy_that_cannot_be_read_passes_nothing(world):
    runner = world.runner()
    world.project.write("gate.toml", "[cards]\nrequired = 3090\n")
    world.project.commit()
    number, head = world.open()
    runner.work()

    assert world.hosted.verdict(head) == "action_required"
    assert "required is 3090" in world.report(number)


def test_only_a_valid_token_of_the_right_role_is_heard(world):
    runner = world.runner()
    world.open()
    lease, own = runner.claim(), runner.headers
    rerun = f"/api/repositories/{NAME}/reruns"
    assert world.http.post(rerun, json={}, headers=own).status_code == 403
    assert world.http.post(rerun, json={}, headers=world.token("a", "admin", ["x/y"])).status_code == 404
    cookie = {"Cookie": "gate_token=" + world.token("b", "admin")["Authorization"].split()[1]}
    assert world.http.post(rerun, json={}, headers=cookie).status_code == 401
    with world.database.writing() as connection:
        runners.revoke_token(connection, "one")

    for headers, status in ((own, 401), ({}, 401), (world.token("reader", "reader"), 403)):
        runner.headers = headers
        replies = (
            runner.post("runner/claim", runner.offer),
            runner.post("runner/check", runner.offer),
            runner.beat(lease),
            runner.send(lease, answer(lease.order, runner.offer)),
        )
        assert [reply.status_code for reply in replies] == [status] * 4
    assert world.jobs(pr=1)[0].run is None


def test_a_runner_reports_only_on_its_own_lease_and_only_what_was_ordered(world):
    runner, other = world.runner(), world.runner("other")
    _, head = world.open()
    lease = runner.claim()
    good, base = answer(lease.order, runner.offer), lease.order.base
    assert (other.beat(lease).status_code, other.send(lease, good).status_code) == (409, 409)

    wrong = {
        "repository": {"repository": "team/other"},
        "commit": {"commit": base},
        "base is None": {"comparison": None},
        "base is '": {"comparison": Comparison(base_commit=head)},
        "base's repository": {"base": good.run.base.model_copy(update={"repository": "team/other"})},
        "event": {"event": "main"},
        "calibration": {"comparison": Comparison(base_commit=base, calibration=True)},
        f"card {AMPERE}": {"devices": on(AMPERE)},
        "another job": {"id": world.jobs(kind="run", state="done")[0].run},
        "id must be": {"id": "x" * 65},
    }
    results = {why: answer(lease.order, runner.offer, **fields) for why, fields in wrong.items()}
    large = base64.b64encode(bytes(MAX_CASE_BYTES + 1)).decode()
    results["either a run"] = JobResult()
    results["base64"] = good.model_copy(update={"cases": {"a.npz": "?"}})
    results["larger than"] = good.model_copy(update={"cases": {"a.npz": large}})
    for why, result in results.items():
        reply = runner.send(lease, result)
        assert (reply.status_code, why in reply.text) == (422, True), (why, reply.text)

    assert [runner.send(lease, good).status_code for _ in range(2)] == [204, 204]
    runner.finish(lease, "fail")
    assert [job.run for job in world.jobs(head=head)] == [good.run.id]


def test_a_body_that_states_too_great_a_size_is_refused_unread(world):
    limits = {"/webhook": 25 << 20, "/api/runner/claim": 4 << 20, "/api/leases/a/result": 64 << 20}
    for path, limit in (limits | {"/login": 64 << 10}).items():
        reply = world.http.post(path, content=b"{}", headers={"Content-Length": str(limit + 1)})

        assert (reply.status_code, f"{limit:,} bytes" in reply.text) == (413, True)


def test_a_body_of_unstated_size_is_cut_off(world):
    endless = (bytes(1 << 20) for _ in range(5))

    assert (
        world.http.post("/api/runner/claim", content=endless, headers=world.token("a", "runner")).status_code
        == 413
    )


def test_a_repository_is_private_until_github_says_otherwise_and_once_it_stops_saying_so(world):
    page, seen = f"/r/{NAME}", []
    seen.append(world.http.get(page).status_code)
    world.settle()
    seen.append(world.http.get(page).status_code)
    world.github.fail("repos/get", 404)
    world.poll()
    seen.append(world.http.get(page).status_code)

    assert seen == [404, 200, 404]
    assert world.http.get(page, headers=world.token("reader", "reader")).status_code == 200
