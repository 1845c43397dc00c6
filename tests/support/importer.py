import pytest

from gate.runners.importer.read import read_file
from gate.runners.importer.records import ImportOptions
from tests.support import toolchains

DATA = toolchains.REPOSITORY / "tests/data"


def output(name):
    return (DATA / "outputs" / name).read_text()


def stack_of(run):
    (device,) = run.devices
    return device.stack


@pytest.fixture
def read(tmp_path, monkeypatch):
    """The runs in some text or bytes, outside any repository."""
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))

    def runs_in(content, root=tmp_path, **given):
        path = tmp_path / "input"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_file(path, ImportOptions(**given), root)

    return runs_in
