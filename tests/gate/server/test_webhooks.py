import json
from collections import Counter
from dataclasses import replace
from urllib.parse import urlencode

import pytest
from sqlalchemy import select

from gate.db.server import tables
from gate.server.webhooks import is_signed
from tests.github.hosted import Delivery
from tests.support import toolchains
from tests.support.server import SECRET


def waiting(world):
    with world.database.reading() as connection:
        return connection.scalars(select(tables.tasks.c.kind)).all()


def test_the_signature_of_githubs_own_example():
    digest = "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17"

    assert is_signed(b"Hello, World!", digest, "It's a Secret to Everybody")
    assert not is_signed(b"Hello, World?", digest, "It's a Secret to Everybody")


@pytest.mark.slow
def test_a_webhook_that_is_not_signed_with_our_secret_gets_nowhere(start):
    world, without = start(), start(webhook_secret="")
    delivery = world.hosted.push_event()
    unsigned = {name: value for name, value in delivery.headers(SECRET).items() if "Signature" not in name}

    def status(server, headers, body=delivery.body):
        return server.http.post("/webhook", content=body, headers=headers).status_code

    assert status(world, unsigned) == 401
    assert status(world, delivery.headers("another secret")) == 401
    assert status(world, delivery.headers(SECRET), delivery.body + b" ") == 401
    assert status(world, unsigned | {"X-Hub-Signature-256": "é".encode()}) == 401
    assert status(without, delivery.headers("")) == 403
    assert waiting(world) == []
    assert status(world, delivery.headers(SECRET)) == 202
    assert waiting(world) == ["main"]


def test_a_form_is_read_like_json_and_nonsense_is_refused(world):
    class Form(Delivery):
        body = urlencode({"payload": world.hosted.push_event().body}).encode()

    form, kind = Form("push", {}), {"Content-Type": "application/x-www-form-urlencoded"}
    reply = world.http.post("/webhook", content=form.body, headers=form.headers(SECRET) | kind)
    assert reply.json() == {"outcome": "queued"}

    named = {"repository": world.hosted.as_json(), "action": "opened"}
    for payload in ([], named, named | {"pull_request": {"number": "1; --"}}):
        assert world.post(Delivery("pull_request", payload)).status_code == 400
    assert world.post(Delivery("push", {"repository": {"full_name": "not/ours"}})).json() == {
        "outcome": "ignored"
    }


@pytest.mark.slow
def test_every_published_sample_is_handled(start, github, project):
    samples = json.loads((toolchains.github_schemas() / "samples.json").read_text())
    deliveries = [Delivery(event, payload) for event, payloads in samples.items() for payload in payloads]
    names = {one.payload["repository"]["full_name"] for one in deliveries if "repository" in one.payload}
    for name in names:
        github.host(name, project.root)
    world, queued = start(repositories=tuple(names)), Counter()
    for delivery in deliveries:
        reply = world.post(delivery)
        assert reply.status_code == 202
        queued[delivery.event, delivery.payload.get("action")] += reply.json()["outcome"] == "queued"
    world.settle()

    pulls = ("opened", "synchronize", "reopened", "ready_for_review", "converted_to_draft", "closed")
    assert set(+queued) == {
        *(("pull_request", action) for action in pulls),
        ("push", None),
        ("check_suite", "rerequested"),
        ("merge_group", "checks_requested"),
    }
    assert waiting(world) == []


@pytest.mark.slow
def test_duplicate_and_reversed_webhooks_test_and_report_the_newest_commit_once(world):
    runner, hosted = world.runner(), world.hosted
    number = hosted.open_pull(old := world.commit())
    events = [hosted.pull_request_event(number)]
    hosted.edit(number, state="closed")
    events.append(hosted.pull_request_event(number, "closed"))
    hosted.edit(number, state="open")
    hosted.push(number, new := world.commit(old))
    events.append(hosted.pull_request_event(number, "synchronize"))
    for event in reversed(events):
        world.tell(event)
        assert world.post(event).json() == {"outcome": "duplicate"}
    assert [spec.head for spec in runner.work()] == [new]
    writes = len(world.github.writes)

    world.tell(*(replace(event, guid=f"again-{event.guid}") for event in events))

    assert (runner.claim(), len(world.github.writes)) == (None, writes)
    assert (hosted.verdict(old), hosted.verdict(new)) == (None, "success")
    assert new[:7] in world.report(number)
