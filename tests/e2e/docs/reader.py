"""Someone who types a page's commands into one terminal, in a project that suits the page."""

import os
import re
import shlex
import subprocess
import sysconfig
from pathlib import Path

from tests.e2e.docs.exceptions import NOT_RUN, SHORTENED
from tests.e2e.docs.pages import calls_in, words_of
from tests.support import forked
from tests.support.project import Project, Ran

# No other is started, so that an edit to a page cannot install, delete or download anything here.
PROGRAMS = {"gate", "pytest", "cat", "cd", "cp", "echo", "export", "ls", "mkdir", "$EDITOR"}
ADVICE = "Prepare what it needs in tests/e2e/docs/projects.py, or say in exceptions.py why CI cannot run it"


class Reader(Project):
    def __init__(self, root, page):
        super().__init__(root)
        self.page, self.folder = page, root
        self.programs = set(PROGRAMS)
        self.stand_ins = {}  # text of the page, and what this project has in its place
        (home := root.parent / "home").mkdir()
        self.env = {
            name: value for name, value in self.env.items() if not name.startswith(("XDG_", "PYTEST_"))
        }
        self.env |= {"HOME": str(home), "EDITOR": "true", "XDG_CACHE_HOME": str(Path.home() / ".cache")}
        self.env["GIT_ALLOW_PROTOCOL"] = "file"  # git reaches no host
        self.env["PATH"] = sysconfig.get_path("scripts") + os.pathsep + self.env["PATH"]

    def named(self, suffix):
        """The files of this kind that the page's commands name."""
        words = (word for command in self.page.commands() for word in words_of(command.text))
        return [word for word in dict.fromkeys(words) if word.endswith(suffix)]

    def follow(self):
        """Run the page's commands, check each exit code, and return all that they printed."""
        printed = ""
        for command in runnable(self.page):
            text = without_comment(command.text)
            text = " ".join([text, *_matching(SHORTENED, text)])
            for shown, real in self.stand_ins.items():
                text = text.replace(shown, real)
            where = f"{command.place}: `{text}`"
            assert {call[0] for call in calls_in(text)} <= self.programs, f"{where} is not run. {ADVICE}"
            assert not re.search(r"://(?!127\.0\.0\.1[:/])", text), f"{where} names another host. {ADVICE}"
            ran, code = self._enter(text), promised_code(command.text)
            assert ran.code == code, f"{where} should exit {code}. Fix the page, or: {ADVICE}\n{ran}"
            printed += ran.out
        return printed

    def _enter(self, text):
        if re.fullmatch(r"gate [^$`~*|&;<>]*", text):  # a shell would only split it; forking is quicker
            return Ran(*forked.gate(shlex.split(text)[1:], cwd=self.folder, env=self.env, timeout_s=900))
        after = self.root.parent / "environment"
        script = f"trap 'env -0 > \"$0\"' EXIT; set -o pipefail\n{text}"
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 900}
        done = subprocess.run(["bash", "-c", script, after], cwd=self.folder, env=self.env, **options)
        self.env = dict(entry.split("=", 1) for entry in after.read_text().split("\0") if entry)
        self.folder = Path(self.env["PWD"])
        return Ran(done.returncode, done.stdout, done.stderr)


def runnable(page):
    return [command for command in page.commands() if not _matching(NOT_RUN, without_comment(command.text))]


def without_comment(text):
    return re.sub(r"\A([^\n]*?) +# [^\n]*", r"\1", text)


def promised_code(text):
    """0, unless a comment says "exits 1", with no condition."""
    promise = re.search(r"# .*\bexits (\d)(?! (if|unless|when)\b)", text)
    return int(promise[1]) if promise else 0


def _matching(table, text):
    return [value for pattern, value in table.items() if re.search(pattern, text)]
