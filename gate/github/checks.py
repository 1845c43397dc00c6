"""The one required check. GitHub lets `neutral` and `skipped` merge, so neither is ever sent.

An App creates a check run and updates it. A token sets a commit status: a personal one may not make check
runs, and those of a workflow's token join the suite of some other workflow run, where GitHub ignores them
once that workflow has run again. If a commit has a check run and a status of one name, both must pass.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from gate.engine.gating.decide import CheckState
from gate.github.models import ACTIONS_APP, CHECK_NAME, MAX_DESCRIPTION_CHARS, MAX_TITLE_CHARS
from gate.github.transport import GitHubRefused, Transport

_CONCLUSIONS: dict[CheckState, str] = {"success": "success", "failure": "failure"}
_STATUSES: dict[CheckState, str] = {"success": "success", "failure": "failure", "no_answer": "error"}
_GRANT_STATUSES = (
    "the job needs `statuses: write` under `permissions`; to get it, delete gate's workflows from "
    ".github/workflows and run `gate init`"
)


@dataclass(frozen=True)
class Check:
    state: CheckState
    title: str
    summary: str  # Markdown
    details_url: str = ""


def set_check_run(transport: Transport, repository: str, commit: str, check: Check, *, app: str) -> None:
    """Create or update the check run. `app` is our App's slug."""
    wanted, last = _check_run(check), _last_check_run(transport, repository, commit, app)
    if last and _matches(last, wanted):
        return
    # No update takes a conclusion away, so a finished run that must wait again is replaced.
    if last and (last["status"] != "completed" or "conclusion" in wanted):
        transport.call("PATCH", repository, f"/check-runs/{last['id']}", wanted)
    else:
        _create_check_run(transport, repository, commit, check)


def _last_check_run(transport: Transport, repository: str, commit: str, app: str) -> Any:
    listed = transport.pages(
        repository, f"/commits/{commit}/check-runs", key="check_runs", check_name=CHECK_NAME, filter="all"
    )
    ours = (run for run in listed if (run["app"] or {}).get("slug") == app)
    return max(ours, key=lambda run: run["id"], default=None)


def _create_check_run(transport: Transport, repository: str, commit: str, check: Check) -> None:
    body = {**_check_run(check), "name": CHECK_NAME, "head_sha": commit}
    transport.call("POST", repository, "/check-runs", body)


def _check_run(check: Check) -> dict[str, Any]:
    progress = {"status": "completed", "conclusion": _CONCLUSIONS.get(check.state, "action_required")}
    if check.state == "pending":
        progress = {"status": "in_progress"}
    output = {"title": check.title[:MAX_TITLE_CHARS], "summary": check.summary}
    details = {"details_url": check.details_url} if check.details_url else {}
    return {**progress, "output": output, **details}


def _matches(actual: Any, wanted: Any) -> bool:
    """Whether GitHub's record already has every wanted value."""
    if isinstance(wanted, dict):
        return all(_matches(actual.get(name), value) for name, value in wanted.items())
    return bool(actual == wanted)


def set_status(transport: Transport, repository: str, commit: str, check: Check) -> None:
    wanted = {
        "state": _STATUSES.get(check.state, "pending"),
        "description": check.title.encode("ascii", "replace").decode()[:MAX_DESCRIPTION_CHARS],
        "target_url": check.details_url or None,
    }
    last = _last_status(transport, repository, commit)
    if not (last and _matches(last, wanted)):
        transport.call("POST", repository, f"/statuses/{commit}", {**wanted, "context": CHECK_NAME})


def _last_status(transport: Transport, repository: str, commit: str) -> Any:
    newest_first = transport.pages(repository, f"/commits/{commit}/statuses")
    return next((status for status in newest_first if status["context"].lower() == CHECK_NAME.lower()), None)


def posted_check_run(transport: Transport, repository: str, commit: str, *, app: str) -> Check | None:
    if not (last := _last_check_run(transport, repository, commit, app)):
        return None
    states = {conclusion: state for state, conclusion in _CONCLUSIONS.items()}
    return Check(states.get(last["conclusion"], "pending"), last["output"]["title"] or "", "")


def posted_status(transport: Transport, repository: str, commit: str) -> Check | None:
    if not (last := _last_status(transport, repository, commit)):
        return None
    states = {status: state for state, status in _STATUSES.items()}
    return Check(states.get(last["state"], "pending"), last["description"] or "", "")


def check_run_passed(transport: Transport, repository: str, commit: str, *, app: str) -> bool | None:
    last = _last_check_run(transport, repository, commit, app)
    return last["conclusion"] == "success" if last else None


def status_passed(transport: Transport, repository: str, commit: str) -> bool | None:
    """Whether the status is a pass. With no status, a workflow's old check run decides the merge."""
    with suppress(GitHubRefused):  # posting the verdict names the missing permission
        if last := _last_status(transport, repository, commit):
            return bool(last["state"] == "success")
        return check_run_passed(transport, repository, commit, app=ACTIONS_APP)
    return None


def set_workflow_status(transport: Transport, repository: str, commit: str, check: Check) -> None:
    """Set the status with a workflow's token, whose permissions the workflow's file chooses."""
    try:
        set_status(transport, repository, commit, check)
    except GitHubRefused as error:
        if error.status != 403:
            raise
        if check.state != "success":
            _withdraw_passing_check_run(transport, repository, commit)
        raise GitHubRefused(f"{error}; {_GRANT_STATUSES}", error.status) from None


def _withdraw_passing_check_run(transport: Transport, repository: str, commit: str) -> None:
    """Replace a pass left by a workflow with only `checks: write`. With no status, it would allow a merge."""
    with suppress(GitHubRefused):
        last = _last_check_run(transport, repository, commit, ACTIONS_APP)
        if last and last["conclusion"] == "success":
            advice = f"gate cannot post its verdict: {_GRANT_STATUSES}. Then push a new commit."
            withdrawn = Check("no_answer", "No answer: the workflow is out of date", advice)
            _create_check_run(transport, repository, commit, withdrawn)
