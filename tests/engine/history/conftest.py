import json
import shutil
import sys

import pytest

from gate import cli
from gate.db import runs
from gate.db.connection import Database, database_url
from tests.support.project import Ran


class Record:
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

    def supported(self):
        """The rows under each heading, as lists of cells."""
        ran = self.gate("supported", "--output", "-")
        assert ran.code == 0, ran
        tables = {}
        for section in ran.out.split("## ")[1:]:
            title, *lines = section.splitlines()
            rows = [line.split("|")[1:-1] for line in lines if line.startswith("| ")][1:]
            tables[title] = [[cell.strip(" `") for cell in row] for row in rows]
        return tables


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    Database(database_url(str(path := tmp_path_factory.mktemp("empty") / "gate.db")))
    return path


@pytest.fixture
def record(project, monkeypatch, capsys, empty_database):
    monkeypatch.setenv("GATE_DEBUG", "1")
    record = Record(project, monkeypatch, capsys)
    record.use(shutil.copy(empty_database, project.root.parent))
    return record
