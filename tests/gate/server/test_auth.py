"""Who may run code, send results and read pages."""

import re

import pytest

from gate.db.server import runners
from tests.support.simulated_runner import AMPERE, NAME, TURING, answer

pytestmark = pytest.mark.slow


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
        assert f"/gate ok {head}" in refused.json()["detail"]

    assert (world.jobs(head=head), runner.claim()) == ([], None)
    assert world.hosted.verdict(head) == "action_required"
    assert f"/gate ok {head}" in world.report(number)

    world.say(number, f"/gate ok {head.upper()}")
    assert unprotected.claim() is None
    assert [(spec.head, spec.fork) for spec in runner.work()] == [(head, True)]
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
    assert TURING in world.report(number)


def test_a_policy_that_cannot_be_read_passes_nothing(world):
    runner = world.runner()
    world.project.write("gate.toml", "[cards]\nrequired = 3090\n")
    world.project.commit()
    number, head = world.open()
    runner.work()

    assert world.hosted.verdict(head) == "action_required"
    assert re.search(r"gate\.toml:2.*3090", world.report(number))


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
