import pytest

from tests.e2e.released import stored


@pytest.fixture(params=stored.KINDS)
def old_database(request, tmp_path):
    return stored.new_database(request.param, tmp_path, request)


@pytest.fixture
def origin(tmp_path):
    return stored.unbundle(tmp_path / "example/kernels.git")


@pytest.fixture
def clone(project, origin):
    """The toy project on main."""
    project.git("clone", "--quiet", origin, ".")
    project.env["HOME"] = str(project.root.parent)  # where the branch `race` looks for a file
    return project
