"""Runs the jobs of a generated workflow here: its own conditions, variables and scripts.

GitHub's own actions are stood in for, by git and by copying files. A runner is a set of variables, and
keeps its workspace between jobs. The job of one that is offline stays queued, as do the jobs that need it.
"""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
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
        value = evaluate(whole[1], context)
        return str(value).lower() if isinstance(value, bool) else value
    return re.sub(r"\$\{\{(.*?)\}\}", lambda found: str(evaluate(found[1], context)), text)


def holds(item, context, *, all_is_well):
    condition = item.get("if", "1").removeprefix("${{").removesuffix("}}")
    return (all_is_well or re.search(r"(always|cancelled)\(", condition)) and evaluate(condition, context)


def expand_all(values, context):
    return {name: str(expand(value, context)) for name, value in values.items()}


def run_script(script, *, cwd, env):
    command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", script]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)


def worst(results):
    return next((one for one in ("queued", "failure", "success") if one in results), "skipped")


@dataclass
class WorkflowRun:
    folder: Path
    env: dict
    results: dict  # of each job that was not skipped. One of a called workflow is "LABEL/JOB"


class Actions:
    def __init__(self, github, hosted, folder, env, runners, variables):
        self.github, self.hosted, self.folder, self.runners = github, hosted, folder, runners
        self.env = env | {"PATH": f"{Path(sys.executable).parent}:{env['PATH']}"}
        self.variables, self.log, self._numbers = variables, [], count(1)
        self.offline = set()  # labels. The job of a label that is neither here nor in `runners` has expired
        self._queued = {}  # by concurrency group: the results that hold the job, and its name

    def trigger(self, delivery):
        """Returns each job's result. A later run that cancels one of the jobs changes it there."""
        workflow = self._read(".github/workflows/gate.yml")
        assert delivery.event in workflow[True]  # YAML reads "on" so
        run_id = next(self._numbers)
        (own := self.folder / f"run-{run_id}").mkdir(parents=True)
        (own / "event.json").write_bytes(delivery.body)
        about = {"event_name": delivery.event, "event": delivery.payload, "run_attempt": 1}
        env = self.env | {
            "GITHUB_EVENT_NAME": delivery.event,
            "GITHUB_EVENT_PATH": str(own / "event.json"),
            "GITHUB_API_URL": self.github.url,
            "GITHUB_SERVER_URL": "https://github.invalid",
            "GITHUB_REPOSITORY": self.hosted.name,
            "GITHUB_REF": f"refs/heads/{self.hosted.default_branch}",
            "GITHUB_SHA": self.hosted.resolve(self.hosted.default_branch),
            "GITHUB_RUN_ID": str(run_id),
            "GITHUB_RUN_ATTEMPT": "1",
        }
        run = WorkflowRun(own, env, {})
        self._workflow(
            workflow, {"github": about | {"token": TOKENS["actions"]}, "vars": self.variables}, run
        )
        return run.results

    def _read(self, path):
        """The workflows are the default branch's, as on GitHub."""
        return yaml.safe_load(self.hosted.git("show", f"main:{path}"))

    def _workflow(self, workflow, context, run, prefix=""):
        ended = {}
        for name, job in workflow["jobs"].items():
            needed = job.get("needs", [])
            needs = {one: ended[one] for one in ([needed] if isinstance(needed, str) else needed)}
            results, own = {one["result"] for one in needs.values()}, context | {"needs": needs}
            if "queued" in results:
                ended[name] = {"result": "queued"}
            elif not holds(job, own, all_is_well=results <= {"success"}):
                ended[name] = {"result": "skipped"}
            elif "uses" in job:
                ended[name] = {"result": self._call(job, own, run)}
            else:
                self._cancel_in_progress(job, own, run, prefix + name)
                ended[name] = self._job(workflow, job, own, run, prefix + name)
                run.results[prefix + name] = ended[name]["result"]
        return worst([one["result"] for one in ended.values()])

    def _call(self, job, context, run):
        called, results = self._read(job["uses"].removeprefix("./")), []
        for label in expand(job["strategy"]["matrix"]["runner"], context):
            inputs = expand_all(job["with"], context | {"matrix": {"runner": label}})
            results.append(self._workflow(called, context | {"inputs": inputs}, run, f"{label}/"))
        return worst(results)

    def _cancel_in_progress(self, job, context, run, name):
        if job.get("concurrency", {}).get("cancel-in-progress"):
            group = expand(job["concurrency"]["group"], context)
            results, older = self._queued.get(group, ({}, None))
            if results.get(older) == "queued":
                results[older] = "cancelled"
            self._queued[group] = run.results, name

    def _job(self, workflow, job, context, run, name):
        label = expand(job["runs-on"][1], context) if "self-hosted" in job["runs-on"] else ""
        if label in self.offline:
            return {"result": "queued"}
        if label and label not in self.runners:
            return {"result": "failure"}
        home = self.folder / f"runner-{label}" if label else run.folder / name
        workspace, temp, well = home / "work/kernels", home / "work/temp", True
        shutil.rmtree(temp, ignore_errors=True)
        for folder in (workspace, temp):
            folder.mkdir(parents=True, exist_ok=True)
        (home / ".credentials").write_text("the runner's own")
        context = context | {"runner": {"temp": str(temp)}, "steps": {}}
        env = (
            run.env | self.runners.get(label, {}) | expand_all(workflow["env"] | job.get("env", {}), context)
        )
        env |= {
            "RUNNER_TEMP": str(temp),
            "GITHUB_WORKSPACE": str(workspace),
            "GITHUB_OUTPUT": str(temp / "output"),
            "GITHUB_PATH": str(temp / "path"),
            "GITHUB_STEP_SUMMARY": str(home / "summary.md"),
        }
        for step in job["steps"]:
            if not holds(step, context, all_is_well=well):
                continue
            if "uses" in step:
                action = getattr(self, "_" + re.search(r"/([\w-]+)", step["uses"])[1].replace("-", "_"))
                action(expand_all(step.get("with", {}), context), workspace, run.folder)
            else:
                well &= self._script(step, context, env, workspace) or step.get("continue-on-error", False)
        outputs = expand_all(job.get("outputs", {}), context)
        return {"result": "success" if well else "failure", "outputs": outputs}

    def _script(self, step, context, env, workspace):
        output, path = Path(env["GITHUB_OUTPUT"]), Path(env["GITHUB_PATH"])
        for file in (output, path):
            file.write_text("")
        done = run_script(step["run"], cwd=workspace, env=env | expand_all(step.get("env", {}), context))
        self.log.append(f"{step.get('name')}: exit {done.returncode}\n{done.stdout}{done.stderr}")
        assert "Traceback" not in done.stderr, done.stderr
        outputs = dict(line.split("=", 1) for line in output.read_text().splitlines())
        context["steps"][step.get("id")] = {"outputs": outputs}
        env["PATH"] = ":".join([*path.read_text().splitlines()[::-1], env["PATH"]])
        return not done.returncode

    def _checkout(self, given, workspace, run_folder):
        """With neither submodules nor LFS files, which is the action's default."""
        depth = [] if given.get("fetch-depth") == "0" else ["--depth=1"]
        clone = ["clone", *depth, "--branch=main", self.hosted.path.as_uri(), "."]
        for arguments in (
            ["clean", "-ffdx"] if (workspace / ".git").exists() else clone,
            ["fetch", "--no-recurse-submodules", *depth, "origin"],
            ["fetch", "--no-recurse-submodules", *depth, "origin", given["ref"]],
            ["checkout", "--force", given["ref"]],
        ):
            env = self.env | {"GIT_LFS_SKIP_SMUDGE": "1"}
            subprocess.run(["git", *arguments], cwd=workspace, env=env, check=True, capture_output=True)

    def _upload_artifact(self, given, workspace, run_folder):
        if (workspace / given["path"]).exists() and given["include-hidden-files"] == "True":
            shutil.copytree(workspace / given["path"], run_folder / "artifacts" / given["name"])

    def _upload_pages_artifact(self, given, workspace, run_folder):
        shutil.copytree(
            workspace / given["path"], run_folder / "github-pages", ignore=shutil.ignore_patterns(".*")
        )

    def _deploy_pages(self, given, workspace, run_folder):
        shutil.rmtree(self.folder / "pages", ignore_errors=True)
        shutil.copytree(run_folder / "github-pages", self.folder / "pages")

    def _download_artifact(self, given, workspace, run_folder):
        for artifact in run_folder.glob("artifacts/*"):
            if fnmatch(artifact.name, given["pattern"]):
                shutil.copytree(artifact, given["path"], dirs_exist_ok=True)
