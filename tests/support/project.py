import json
import os
import shutil
import subprocess
import sys
import textwrap
from dataclasses import dataclass

from gate.pytest_plugin.summary import CI_VARIABLES
from tests.support import forked, toolchains


@dataclass
class Ran:
    code: int
    out: str
    err: str
    run: dict | None = None

    @property
    def results(self):
        return {result["test"]: result for result in self.run["results"]}

    @property
    def outcomes(self):
        return {test: result["outcome"] for test, result in self.results.items()}

    @property
    def benchmarks(self):
        return {cell["name"]: cell for cell in self.run["benchmarks"]}

    @property
    def verdicts(self):
        return {name: cell["verdict"] for name, cell in self.benchmarks.items() if not cell["control"]}

    @property
    def changes(self):
        return {change["test"]: change["kind"] for change in self.run["comparison"]["changes"]}

    def __repr__(self):
        return f"exit {self.code}\n{self.out[-4000:]}\n{self.err[-4000:]}"


class Project:
    """A folder outside the checkout in which gate runs as a user runs it."""

    def __init__(self, root):
        self.root = root
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("GATE_", "GITHUB_")) and name not in CI_VARIABLES
        }
        self.env |= toolchains.NO_VULKAN | {"CUDA_VISIBLE_DEVICES": "", "GATE_DEBUG": "1"}
        self.env["GATE_LOCK_DIR"] = str(root.parent / "locks")  # tests run side by side
        self.env["GATE_CACHE_DIR"] = os.environ["GATE_CACHE_DIR"]
        self.env["GATE_PROJECT_CACHE_DIR"] = str(root.parent / "kept")

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def install_cards(self, *names):
        """The system then lists these cards, so that a command's output may name them."""
        self.env[forked.INSTALLED_CARDS] = ",".join(names)

    def copy_example(self, name):
        ignored = shutil.ignore_patterns(".gate", "target", "__pycache__")
        shutil.copytree(
            toolchains.REPOSITORY / "examples" / name, self.root, dirs_exist_ok=True, ignore=ignored
        )

    def start(self, *args, env=None, **options):
        command = [sys.executable, "-P", "-m", "gate", *map(str, args)]
        piped = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": self.root}
        return subprocess.Popen(command, env=self.env | (env or {}), **(piped | options))

    def gate(self, *args, env=None, **options):
        if options:
            process = self.start(*args, env=env, **options)
            out, err = process.communicate(timeout=900)
            code = process.returncode
        else:
            code, out, err = forked.gate(
                [*map(str, args)], cwd=self.root, env=self.env | (env or {}), timeout_s=900
            )
        assert "Traceback" not in err, err
        return Ran(code, out, err)

    def run(self, *args, env=None, command="run"):
        """`gate run` or its like, with the run file."""
        path = self.root.parent / "run.json"
        path.unlink(missing_ok=True)
        ran = self.gate(command, *args, "--json", path, env=env)
        ran.run = json.loads(path.read_text()) if path.exists() else None
        return ran

    def compare(self, *args, base="HEAD~1", env=None):
        return self.run(base, "HEAD", *args, env=env, command="compare")

    def git(self, *args):
        identity = [
            "-c",
            "user.name=Test",
            "-c",
            "user.email=test@example.invalid",
            "-c",
            "commit.gpgsign=false",
        ]
        return subprocess.check_output(["git", *identity, *args], cwd=self.root, text=True).strip()

    def commit(self):
        if not (self.root / ".git").exists():
            self.git("init", "--quiet", "--initial-branch=main")
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message=Change")
        return self.git("rev-parse", "HEAD")
