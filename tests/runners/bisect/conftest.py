import json
import os

import pytest

from gate.cli import main
from tests.support.project import Ran


@pytest.fixture
def bisect(project, monkeypatch, capsys):
    """`gate bisect`, in this process so that it starts at once. `run` holds its JSON."""
    for name in os.environ.keys() - project.env.keys():
        monkeypatch.delenv(name)
    monkeypatch.chdir(project.root)

    def run(*args):
        path = project.root.parent / "answer.json"
        path.unlink(missing_ok=True)
        for name, value in project.env.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("sys.argv", ["gate", "bisect", *map(str, args), "--json", str(path)])
        with pytest.raises(SystemExit) as leaving:
            main()
        answer = json.loads(path.read_text()) if path.exists() else None
        return Ran(leaving.value.code, *capsys.readouterr(), answer)

    return run
