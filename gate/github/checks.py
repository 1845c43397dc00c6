"""The one required check. GitHub lets `neutral` and `skipped` merge, so neither is ever sent.

An App creates a check run and updates it. A workflow's token may not change one, so it posts each state as
a new run that is already complete. A personal token may not make check runs, and sets a commit status.
"""

from dataclasses import dataclass
from typing import Any

from gate.engine.gating import State
from gate.github.limits import CHECK_NAME, LONGEST_DESCRIPTION, LONGEST_TITLE
from gate.github.transport import Transport

_CONCLUSIONS: dict[State, str] = {"success": "success", "failure": "failure"}
_STATUSES: dict[State, str] = {"success": "success", "failure": "failure", "no_answer": "error"}


@dataclass(frozen=True)
class Check:
    state: State
    title: str
    summary: str  # Markdown
    details_url: str = ""


def set_check_run(transport: Transport, repository: str, commit: str, check: Check, *, app: str) -> None:
    """With the slug of the `app` that we are, its unfinished or finished run is updated."""
    wanted = _check_run(check, may_update=bool(app))
    listed = transport.pages(
        repository, f"/commits/{commit}/check-runs", key="check_runs", check_name=CHECK_NAME, filter="all"
    )
    ours = (run for run in listed if (run["app"] or {}).get("slug") == (app or "github-actions"))
    last = max(ours, key=lambda run: run["id"], default=None)
    # While a required check has no run at all, GitHub shows it as expected, which is what pending means.
    if _says(last, wanted) if last else check.state == "pending" and not app:
        return
    # No update takes a conclusion away, so a finished run that must wait again is replaced.
    if last and app and (last["status"] != "completed" or "conclusion" in wanted):
        transport.call("PATCH", repository, f"/check-runs/{last['id']}", wanted)
    else:
        transport.call("POST", repository, "/check-runs", {**wanted, "name": CHECK_NAME, "head_sha": commit})


def _check_run(check: Check, *, may_update: bool) -> dict[str, Any]:
    progress = {"status": "completed", "conclusion": _CONCLUSIONS.get(check.state, "action_required")}
    if check.state == "pending" and may_update:
        progress = {"status": "in_progress"}
    output = {"title": check.title[:LONGEST_TITLE], "summary": check.summary}
    details = {"details_url": check.details_url} if check.details_url else {}
    return {**progress, "output": output, **details}


def _says(found: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict):
        return all(_says(found.get(name), value) for name, value in wanted.items())
    return bool(found == wanted)


def set_status(transport: Transport, repository: str, commit: str, check: Check) -> None:
    wanted = {
        "state": _STATUSES.get(check.state, "pending"),
        "description": check.title.encode("ascii", "replace").decode()[:LONGEST_DESCRIPTION],
        "target_url": check.details_url or None,
    }
    newest_first = transport.pages(repository, f"/commits/{commit}/statuses")
    last = next((one for one in newest_first if one["context"].lower() == CHECK_NAME.lower()), None)
    if not (last and _says(last, wanted)):
        transport.call("POST", repository, f"/statuses/{commit}", {**wanted, "context": CHECK_NAME})
