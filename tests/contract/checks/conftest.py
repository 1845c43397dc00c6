import pytest

from tests.contract.checks.routes import Actions, Server
from tests.support.server import (
    database,  # noqa: F401
    repository,  # noqa: F401
    sqlite,  # noqa: F401
    start,  # noqa: F401
    template,  # noqa: F401 (fixtures)
)


@pytest.fixture
def actions(repository, github, tmp_path, monkeypatch):  # noqa: F811
    route = Actions(repository, github, tmp_path)
    monkeypatch.chdir(tmp_path / "clone")
    monkeypatch.setattr("os.environ", dict(repository.env))
    return route


@pytest.fixture
def server(repository, start):  # noqa: F811
    return Server(repository, start)


@pytest.fixture(params=["actions", "server"])
def route(request):
    return request.getfixturevalue(request.param)
