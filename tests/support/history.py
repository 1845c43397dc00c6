"""The `record` fixture: made-up runs in a database, and the reports on them."""

import json
import re
import sys
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from gate import cli
from gate.db import runs
from gate.db.connection import Database, database_url
from tests.support.project import Ran

_AS_JSON = "{{ dict(rows=rows, checks=hardware_checks, wanted=wanted, broken=broken_build) | tojson | safe }}"


class RecordedProject:
    """A project with a database, on which commands run in this process."""

    def __init__(self, project, monkeypatch, capsys):
        self.project, self._patch, self._capsys = project, monkeypatch, capsys
        monkeypatch.chdir(project.root)

    def use(self, url):
        self.url = self.project.env["GATE_DB"] = str(url)
        self._patch.setenv("GATE_DB", self.url)

    def add(self, *all_runs):
        runs.store_all(Database(database_url(self.url)), all_runs)

    def gate(self, *args):
        self._patch.setattr(sys, "argv", ["gate", *map(str, args)])
        with pytest.raises(SystemExit) as leaving:
            cli.main()
        return Ran(leaving.value.code, *self._capsys.readouterr())

    def json(self, *args):
        ran = self.gate("report", *args, "--format", "json")
        assert ran.code == 0, ran
        return json.loads(ran.out)

    def card(self, name="RTX 2080 Ti", *args):
        (card,) = self.json("--card", name, *args)["cards"]
        return card

    def main_rows(self, *args):
        return [(r["status"], r["code"]["label"]) for r in self.json(*args)["rows"] if not r["code"]["line"]]

    def supported(self, *args):
        """The data behind SUPPORTED_GPUS.md, as a template sees it."""
        (template := self.project.root.parent / "json.j2").write_text(_AS_JSON)
        ran = self.gate("supported", *args, "--output", "-", "--template", template)
        assert ran.code == 0, ran
        return json.loads(ran.out)

    def supported_rows(self, *fields):
        return [[row[field] for field in fields] for row in self.supported()["rows"]]


@cache
def _empty_database():
    with TemporaryDirectory() as folder:
        Database(database_url(str(path := Path(folder) / "gate.db")))
        return path.read_bytes()


@pytest.fixture
def record(project, monkeypatch, capsys):
    monkeypatch.setenv("GATE_DEBUG", "1")
    (path := project.root.parent / "gate.db").write_bytes(_empty_database())
    record = RecordedProject(project, monkeypatch, capsys)
    record.use(path)
    return record


def steady(report, **commits):
    """The report as a snapshot can hold it: without ages or today's date. Keywords name commits."""
    for name, commit in commits.items():
        report = report.replace(commit, name.upper()).replace(f"{commit[:7]}  ", f"{name.upper():7}  ")
        report = report.replace(commit[:7], name.upper())
    for days in (0, 1):  # midnight may pass
        report = report.replace(str(datetime.now(UTC).date() - timedelta(days)), "YYYY-MM-DD")
    return "\n\n".join(map(_without_ages, report.strip().split("\n\n")))


def _without_ages(table):
    """Cut a terminal table's Date column down to its dates, since its width depends on their ages."""
    lines = table.splitlines()
    for number, line in enumerate(lines):
        if header := re.search(r"(?<=  )Date(?: {2,}|$)", line):
            start, end = header.span() if header.end() < len(line) else (header.start(), sys.maxsize)
            lines[number:] = [f"{row[:start]}{row[start:end][:10]:12}{row[end:]}" for row in lines[number:]]
            break
    return "\n".join(line.rstrip() for line in lines)
