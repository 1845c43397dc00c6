"""Runs the jobs of a generated workflow here: its own conditions, variables and scripts.

GitHub's three actions are stood in for, by git and by copying files. A runner is a set of variables.
"""

import json
import re
import shutil
import subprocess
import sys
from fnmatch import fnmatch
from itertools import count
from pathlib import Path

import yaml

from tests.github.fake import TOKENS

_TOKEN = re.compile(r"'[^']*'|&&|\|\||!(?!=)|[A-Za-z_][\w.-]*\(?")
_OPERATORS = {"&&": " and ", "||": " or ", "!": " not "}
_FUNCTIONS = {
    "always": lambda: True,
    "cancelled": lambda: False,
    "contains": lambda text, part: part in text,
    "fromJSON": json.loads,
}


def evaluate(expression, context):
    def translated(token):
        word = token[0]
        return _OPERATORS.get(word, word if word[0] == "'" or word[-1] == "(" else f"look({word!r})")

    def look(path):
        value = context
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return "" if value is None else value

    return eval(f"({_TOKEN.sub(translated, expression)})", {"look": look, **_FUNCTIONS})


def expand(text, context):
    if not isinstance(text, str):
        return text
    if whole := re.fullmatch(r"\$\{\{([^{}]*)\}\}", text):
        return evaluate(whole[1], context)
    return re.sub(r"\$\{\{(.*?)\}\}", lambda found: str(evaluate(found[1], context)), text)


def holds(item, context, *, all_is_well):
    condition = item.get("if", "1").removeprefix("${{").removesuffix("}}")
    return (all_is_well or re.search(r"(always|cancelled)\(", condition)) and evaluate(condition, context)


class Actions:
    def __init__(self, github, hosted, folder, env, runners, variables):
        self.github, self.hosted, self.folder, self.runners = github, hosted, folder, runners
        self.env = env | {"PATH": f"{Path(sys.executable).parent}:{env['PATH']}"}
        self.variables, self.log, self._numbers = variables, [], count(1)

    def trigger(self, delivery):
        """Returns each job's result. The workflow is the default branch's, as on GitHub."""
        workflow = yaml.safe_load(self.hosted.git("show", "main:.github/workflows/gate.yml"))
        assert delivery.event in workflow[True]  # YAML reads "on" so
        run_id, needs = next(self._numbers), {}
        (own := self.folder / f"run-{run_id}").mkdir(parents=True)
        (own / "event.json").write_bytes(delivery.body)
        about = {"event_name": delivery.event, "event": delivery.payload, "run_attempt": 1}
        context = {"github": about | {"token": TOKENS["actions"]}, "vars": self.variables, "needs": needs}
        env = self.env | {name: expand(value, context) for name, value in workflow["env"].items()}
        env |= {
            "GITHUB_EVENT_NAME": delivery.event,
            "GITHUB_EVENT_PATH": str(own / "event.json"),
            "GITHUB_API_URL": self.github.url,
            "GITHUB_SERVER_URL": "https://github.invalid",
            "GITHUB_RUN_ID": str(run_id),
            "GITHUB_RUN_ATTEMPT": "1",
        }
        for name, job in workflow["jobs"].items():
            needed = job.get("needs", [])
            results = {needs[one]["result"] for one in ([needed] if isinstance(needed, str) else needed)}
            needs[name] = {"result": "skipped"}
            if holds(job, context, all_is_well=results <= {"success"}):
                labels = expand(job["strategy"]["matrix"]["runner"], context) if "strategy" in job else [""]
                ran = [self._job(job, context, env, own / f"{name}-{label}", label) for label in labels]
                good = all(well for well, _ in ran)
                needs[name] = {"result": "success" if good else "failure", "outputs": ran[0][1]}
        return {name: one["result"] for name, one in needs.items() if one["result"] != "skipped"}

    def _job(self, job, context, env, home, label):
        if label and label not in self.runners:
            return False, {}  # it never left the queue
        workspace, temp, well = home / "work/kernels", home / "work/temp", True
        for folder in (workspace, temp):
            folder.mkdir(parents=True)
        (home / ".credentials").write_text("the runner's own")
        context = context | {"matrix": {"runner": label}, "runner": {"temp": str(temp)}, "steps": {}}
        env = env | self.runners.get(label, {}) | {"RUNNER_TEMP": str(temp)}
        env |= {name: expand(value, context) for name, value in job.get("env", {}).items()}
        env |= {"GITHUB_OUTPUT": str(temp / "output"), "GITHUB_STEP_SUMMARY": str(home / "summary.md")}
        for step in job["steps"]:
            if not holds(step, context, all_is_well=well):
                continue
            if "uses" in step:
                action = getattr(self, "_" + re.search(r"/(\w+)", step["uses"])[1])
                action({k: expand(v, context) for k, v in step["with"].items()}, workspace, home.parent)
            else:
                well &= self._script(step, context, env, workspace)
        return well, {name: expand(value, context) for name, value in job.get("outputs", {}).items()}

    def _script(self, step, context, env, workspace):
        env = env | {name: expand(value, context) for name, value in step.get("env", {}).items()}
        (output := Path(env["GITHUB_OUTPUT"])).write_text("")
        command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
        done = subprocess.run(command, cwd=workspace, env=env, capture_output=True, text=True)
        self.log.append(f"{step['name']}: exit {done.returncode}\n{done.stdout}{done.stderr}")
        assert "Traceback" not in done.stderr, done.stderr
        outputs = dict(line.split("=", 1) for line in output.read_text().splitlines())
        context["steps"][step.get("id")] = {"outputs": outputs}
        return not done.returncode

    def _checkout(self, given, workspace, run_folder):
        depth = ["--depth=1"] * (str(given["fetch-depth"]) != "0")
        for arguments in (
            ["clone", *depth, "--branch=main", self.hosted.path.as_uri(), "."],
            ["fetch", *depth, "origin", given["ref"]],
            ["checkout", given["ref"]],
        ):
            subprocess.run(["git", *arguments], cwd=workspace, check=True, capture_output=True)

    def _upload(self, given, workspace, run_folder):
        if (workspace / given["path"]).exists() and given["include-hidden-files"]:
            shutil.copytree(workspace / given["path"], run_folder / "artifacts" / given["name"])

    def _download(self, given, workspace, run_folder):
        for artifact in run_folder.glob("artifacts/*"):
            if fnmatch(artifact.name, given["pattern"]):
                shutil.copytree(artifact, given["path"], dirs_exist_ok=True)
