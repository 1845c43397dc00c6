"""gate as a user installs it, outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.support import toolchains
from tests.support.project import Project

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]


@pytest.fixture
def source(tmp_path):
    """A git repository with the working tree's files."""
    listed = subprocess.check_output(
        ["git", "ls-files", "-co", "--exclude-standard"], cwd=toolchains.REPOSITORY, text=True
    )
    for name in listed.splitlines():
        if (toolchains.REPOSITORY / name).is_file():
            (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(toolchains.REPOSITORY / name, tmp_path / "source" / name)
    Project(tmp_path / "source").commit()
    return tmp_path / "source"


def wheel(source):
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", source.parent, source], check=True)
    return next(source.parent.glob("*.whl"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "requirement", [wheel, lambda source: f"git+{source.as_uri()}"], ids=["wheel", "git URL"]
)
def test_only_gate_lands_in_site_packages_and_it_runs(project, source, tmp_path, requirement):
    venv.create(tmp_path / "venv", symlinks=True)
    (site,) = (tmp_path / "venv").glob("lib/python*/site-packages")
    subprocess.run(
        [*PIP, "install", *OFFLINE, "--no-compile", "--target", site, requirement(source)], check=True
    )
    shutil.rmtree(site / "bin")
    assert sorted(path.name.partition("-")[0] for path in site.iterdir()) == ["gate", "gpu_kernel_gate"]
    for folder in ("kernels", "db", "runners"):
        expected = {
            path.relative_to(source) for path in (source / folder).rglob("*.*") if path.suffix != ".md"
        }
        assert expected == {path.relative_to(site / "gate") for path in (site / "gate" / folder).rglob("*.*")}

    templates = {path.relative_to(source) for path in (source / "gate").rglob("templates/*")}
    assert templates <= {path.relative_to(site) for path in (site / "gate").rglob("templates/*")}

    # A folder named in a .pth file lends its packages, but not its own editable install of gate.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    env = project.env | toolchains.new_mesa()
    for arguments in (
        ["run", "-k", "silu"],
        ["report", "--card", "llvmpipe", "--format", "markdown"],
        ["init"],
    ):
        command = [tmp_path / "venv/bin/python", "-m", "gate", *arguments]
        subprocess.run(command, cwd=project.root, env=env, check=True, capture_output=True)
