import pytest

from tests.github.fake import github  # noqa: F401 (a fixture)


@pytest.fixture
def hosted(github, project):  # noqa: F811
    """A repository whose branch `change` is one commit ahead of main."""
    project.write("gate.toml", '[cards]\nrequired = ["RTX 2080 Ti"]\n')
    project.commit()
    project.git("switch", "--quiet", "--create", "change")
    project.commit()
    return github.host("team/kernels", project.root)
