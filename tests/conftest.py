import os
import tempfile
from pathlib import Path

import hypothesis
import pytest

from gate.runners.system import environment
from tests.github.fake import github  # noqa: F401 (a fixture)
from tests.support.project import Project
from tests.support.toolchains import (
    db_url,  # noqa: F401
    postgres_server,  # noqa: F401 (fixtures)
)

hypothesis.settings.register_profile("gate", derandomize=True, database=None, deadline=None, max_examples=40)
hypothesis.settings.load_profile("gate")

# What this machine sets would go into the stack of every run that a test makes.
for _name in environment.recorded():
    del os.environ[_name]

# One cache for the whole session, and never the user's own.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="gate-test-cache-")
    os.environ["GATE_CACHE_DIR"] = _cache.name
    os.environ["GATE_PROJECT_CACHE_DIR"] = "off"  # two tests may commit the same tree


def pytest_collection_modifyitems(items):
    """A test that needs a driver or a server is slow too."""
    for item in items:
        if "postgres_server" in item.fixturenames or "postgresql" in item.name.partition("[")[2]:
            item.add_marker("postgres")
        if any(item.get_closest_marker(name) for name in ("gpu", "vulkan", "ggml", "torch", "postgres")):
            item.add_marker("slow")


@pytest.fixture
def project(tmp_path: Path):
    (root := tmp_path / "project").mkdir()
    return Project(root)


@pytest.fixture
def hosted(github, project):  # noqa: F811
    """A repository whose branch `change` is one commit ahead of main."""
    project.write("gate.toml", '[cards]\nrequired = ["RTX 2080 Ti"]\n')
    project.commit()
    project.git("switch", "--quiet", "--create", "change")
    project.commit()
    return github.host("team/kernels", project.root)
