import pytest

from gate.engine.errors import UsageError
from gate.runners.importer.read import ImportRefused, read_input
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
    """The runs in some text or bytes, outside any repository. Input that is refused raises UsageError."""
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))

    def runs_in(content, root=tmp_path, **options):
        path = tmp_path / "input"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        (imported,) = read_input(path, ImportOptions(**options), root)
        if isinstance(imported, ImportRefused):
            raise UsageError(imported.cause)
        return imported.runs

    return runs_in


@pytest.fixture
def refusal(read):
    """The cause for which some input is refused."""

    def cause_of(content, **options):
        with pytest.raises(UsageError) as raised:
            read(content, **options)
        return str(raised.value)

    return cause_of
