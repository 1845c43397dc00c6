"""GitHub's webhooks. Each only queues a task to read the current state, so their order does not matter."""

import hashlib
import hmac
import json
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qs

from anyio import CapacityLimiter
from anyio.to_thread import run_sync
from fastapi import APIRouter, HTTPException, Request

from gate.db.server import tasks
from gate.db.server.tasks import Task, TaskKind
from gate.engine.gating.jobs import FULL_HASH
from gate.engine.records import Record
from gate.github.models import CHECK_NAME, COMMENT_MARKER
from gate.server.context import Service

_PULL_NUMBER = r"[1-9]\d{0,8}"
_PULL_ACTIONS = ("opened", "synchronize", "reopened", "ready_for_review", "converted_to_draft", "closed")


class Receipt(Record):
    outcome: str  # queued, duplicate or ignored


def router(service: Service) -> APIRouter:
    routes, limiter = APIRouter(tags=["GitHub"]), CapacityLimiter(4)

    @routes.post("/webhook", status_code=202)
    async def webhook(request: Request) -> Receipt:
        """Take an event from GitHub, signed in X-Hub-Signature-256."""
        if not service.settings.webhook_secret:
            raise HTTPException(403, "the server has no GATE_WEBHOOK_SECRET, so it takes no webhooks")
        if "x-hub-signature-256" not in request.headers:
            raise HTTPException(401, "the webhook is not signed")
        return await run_sync(_receive, service, request.headers, await request.body(), limiter=limiter)

    return routes


def is_signed(body: bytes, signature: str, secret: str) -> bool:
    digest = hmac.new(secret.encode(), body, hashlib.sha256).hexdigest()
    return hmac.compare_digest(f"sha256={digest}".encode(), signature.encode())


def _receive(service: Service, headers: Mapping[str, str], body: bytes) -> Receipt:
    if not is_signed(body, headers["x-hub-signature-256"], service.settings.webhook_secret):
        raise HTTPException(401, "the signature does not match")
    try:
        delivery, event = headers["x-github-delivery"], headers["x-github-event"]
        is_form = "form-urlencoded" in headers.get("content-type", "")  # GitHub's default for a repository
        payload = json.loads(parse_qs(body.decode())["payload"][0] if is_form else body)
        repository = service.served((payload.get("repository") or {}).get("full_name", ""))
        task = repository and _task_for(event, payload)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise HTTPException(400, "this is not a webhook as GitHub sends them") from None
    if not (repository and task):
        return Receipt(outcome="ignored")
    with service.database.writing_concurrently() as connection:
        new = tasks.record_delivery(connection, delivery, [Task(repository, *task)])
    return Receipt(outcome="queued" if new else "duplicate")


def _task_for(event: str, payload: Any) -> tuple[TaskKind, str] | None:
    """The kind and the subject of the task that an event calls for, if any."""
    match event, payload.get("action"):
        case "pull_request", action if action in _PULL_ACTIONS or "base" in (payload.get("changes") or {}):
            return "pull", _matching(_PULL_NUMBER, payload["pull_request"]["number"])
        case "issue_comment", _ if "pull_request" in payload["issue"]:
            # Editing or deleting a command withdraws it.
            earlier = ((payload.get("changes") or {}).get("body") or {}).get("from") or ""
            body = payload["comment"]["body"] or ""
            if "/gate" in f"{body} {earlier}".lower() and not body.startswith(COMMENT_MARKER):
                return "pull", _matching(_PULL_NUMBER, payload["issue"]["number"])
        case "push", _ if payload["ref"] == f"refs/heads/{payload['repository']['default_branch']}":
            return "main", ""
        case "merge_group", _:
            return "queue", ""
        case (("check_run" | "check_suite"), "rerequested"):
            if payload[event].get("name", CHECK_NAME) == CHECK_NAME:
                return "rerun", _matching(FULL_HASH, payload[event]["head_sha"])
        case (("repository" | "public"), _):
            return "poll", ""
    return None


def _matching(pattern: str, value: object) -> str:
    if not re.fullmatch(pattern, str(value), re.ASCII):
        raise ValueError(value)
    return str(value)
