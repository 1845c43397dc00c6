"""What each operation does, with the rules that GitHub enforces and its schemas leave out."""

import base64
import re
from dataclasses import dataclass

from tests.github.hosted import Hosted, moment, new_id, user


class Refusal(Exception):
    def __init__(self, status, message, headers=None):
        self.status, self.message, self.headers = status, message, headers or {}


@dataclass(frozen=True)
class Call:
    hosted: Hosted
    login: str
    path: dict
    query: dict
    body: dict

    @property
    def app(self):
        return self.login.removesuffix("[bot]") if self.login.endswith("[bot]") else None


def found(thing):
    if thing is None:
        raise Refusal(404, "Not Found")
    return thing


def require(condition, message):
    if not condition:
        raise Refusal(422, message)


def get_ref(call):
    ref = f"refs/{call.path['ref']}"
    return {"ref": ref, "object": {"type": "commit", "sha": found(call.hosted.resolve(ref))}}


def list_refs(call):
    listed = call.hosted.git("for-each-ref", "--format=%(refname) %(objectname)", f"refs/{call.path['ref']}")
    rows = map(str.split, (listed or b"").decode().splitlines())
    return [{"ref": ref, "object": {"type": "commit", "sha": sha}} for ref, sha in rows]


def log(hosted, *revisions):
    listed = found(hosted.git("log", "--format=%H %T %cI %ce %P", *revisions, "--")).decode()
    return [
        {
            "sha": sha,
            "commit": {"tree": {"sha": tree}, "committer": {"date": made}},
            "committer": {"login": "web-flow"} if email == "noreply@github.com" else {},
            "parents": [{"sha": parent} for parent in parents],
        }
        for sha, tree, made, email, *parents in map(str.split, listed.splitlines())
    ]


def compare(call):
    base = found(call.hosted.git("merge-base", *call.path["basehead"].split("...")))
    commits = log(call.hosted, "--reverse", call.path["basehead"].replace("...", ".."))
    page = commits[: int(call.query["per_page"])]
    return {
        "merge_base_commit": {"sha": base.decode().strip()},
        "commits": page,
        "total_commits": len(commits),
    }


def get_content(call):
    revision = call.query.get("ref", call.hosted.default_branch)
    content = found(call.hosted.git("cat-file", "blob", f"{revision}:{call.path['path']}"))
    small = len(content) <= 1 << 20
    text = base64.encodebytes(content).decode() if small else ""
    return {"type": "file", "encoding": "base64" if small else "none", "size": len(content), "content": text}


def get_permission(call):
    login = call.path["username"]
    if login.startswith("deleted"):
        raise Refusal(404, f"{login} is not a user")
    others = "none" if call.hosted.private else "read"
    return {"permission": call.hosted.permissions.get(login, others), "user": user(login)}


def label_of(end):
    return f"{end['repo']['owner']['login']}:{end['ref']}"


def list_pulls(call):
    pulls = [p for p in call.hosted.pulls.values() if call.query.get("state", "open") in ("all", p["state"])]
    if head := call.query.get("head"):
        pulls = [p for p in pulls if p["head"]["repo"] and label_of(p["head"]) == head]
    pulls = [p for p in pulls if call.query.get("base") in (None, p["base"]["ref"])]
    return pulls if call.query.get("direction") == "asc" else pulls[::-1]


def create_check(call):
    require(call.hosted.resolve(call.body["head_sha"]), "No commit found for SHA")
    app = {"id": 1, "slug": call.app, "owner": user("owner")}
    run = {"id": new_id(), "status": "queued", "conclusion": None, "external_id": "", "app": app}
    _change_check(run, call)
    call.hosted.check_runs.append(run)
    return run


def update_check(call):
    run = found(next((r for r in call.hosted.check_runs if r["id"] == int(call.path["check_run_id"])), None))
    if call.app != run["app"]["slug"] or call.app == "github-actions":
        raise Refusal(403, "This check run cannot be updated with this token")
    _change_check(run, call)
    return run


def _change_check(run, call):
    body = call.body
    if not call.app:
        raise Refusal(403, "You must authenticate via a GitHub App.")
    require(body.get("status") != "completed" or "conclusion" in body, "a completed run needs a conclusion")
    require(body.get("conclusion") != "stale", "only GitHub may mark a run as stale")
    require(
        all(len(str(text).encode()) <= 65_535 for text in body.get("output", {}).values()),
        "output is too long",
    )
    run.update(body)
    run.update({"status": "completed"} if run["conclusion"] else {})  # nothing reopens a finished run


def list_checks(call):
    runs = [run for run in call.hosted.check_runs[::-1] if run["head_sha"] == call.path["ref"]]
    runs = [run for run in runs if call.query.get("check_name") in (None, run["name"])]
    return runs if call.query.get("filter") == "all" else runs[:1]


def create_status(call):
    text = call.body.get("description") or ""
    require(call.hosted.resolve(call.path["sha"]), "No commit found for SHA")
    require(len(text) <= 140 and not re.search("[\U00010000-\U0010ffff]", text), "description is invalid")
    made = {"id": new_id(), "sha": call.path["sha"], "creator": user(call.login), "target_url": None}
    call.hosted.statuses.append(made := made | call.body)
    return made


def _text(call):
    require(len(call.body["body"]) <= 65_536, "Body is too long (maximum is 65536 characters)")
    return call.body["body"]


def _comment(call):
    return found(next((c for c in call.hosted.comments if c["id"] == int(call.path["comment_id"])), None))


def _pull(call):
    return found(call.hosted.pulls.get(int(call.path.get("pull_number") or call.path["issue_number"])))


def update_comment(call):
    (comment := _comment(call)).update(body=_text(call), updated_at=moment())
    return comment


OPERATIONS = {
    "repos/get": lambda call: call.hosted.as_json(),
    "repos/get-content": get_content,
    "repos/get-collaborator-permission-level": get_permission,
    "repos/compare-commits-with-basehead": compare,
    "repos/list-commits": lambda call: log(call.hosted, call.query["sha"]),
    "git/get-ref": get_ref,
    "git/list-matching-refs": list_refs,
    "git/get-commit": lambda call: {"sha": found(call.hosted.resolve(call.path["commit_sha"]))},
    "pulls/get": _pull,
    "pulls/list": list_pulls,
    "checks/create": create_check,
    "checks/update": update_check,
    "checks/list-for-ref": list_checks,
    "repos/create-commit-status": create_status,
    "repos/list-commit-statuses-for-ref": lambda call: [
        one for one in call.hosted.statuses[::-1] if one["sha"] == call.path["ref"]
    ],
    "issues/list-comments": lambda call: [
        one for one in call.hosted.comments if one["number"] == _pull(call)["number"]
    ],
    "issues/create-comment": lambda call: call.hosted.comment(
        _pull(call)["number"], _text(call), author=call.login
    ),
    "issues/update-comment": update_comment,
    "issues/delete-comment": lambda call: call.hosted.comments.remove(_comment(call)),
}
