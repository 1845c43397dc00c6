import pytest

from tests.checks.routes import Actions, Server
from tests.github.fake import github  # noqa: F401 (a fixture)
from tests.service.conftest import database, repository, sqlite, start, template  # noqa: F401 (fixtures)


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
