import pytest

from gate.engine.errors import InfrastructureError
from gate.runners.agent.config import RepositorySettings
from gate.runners.agent.repository import Mirror, checkout_for, has_commit
from gate.runners.checkout.worktrees import scratch_for
from tests.support.agent import NAME, spec_of
from tests.support.project import Project


def fetch(project, spec, **settings):
    folder = project.root.parent / "mirror.git"
    Mirror(folder, RepositorySettings(name=NAME, url=str(project.root), **settings), lambda: False).fetch(
        spec
    )
    return folder


def test_a_push_after_approval_is_not_fetched(project):
    approved = project.commit()
    project.git("update-ref", "refs/pull/3/head", pushed := project.commit())

    mirror = fetch(project, spec_of(approved, pr=3))

    assert has_commit(mirror, approved) and not has_commit(mirror, pushed)


def test_a_host_that_gives_out_only_its_refs_serves_too(project, monkeypatch):
    for name, value in {"COUNT": "1", "KEY_0": "protocol.version", "VALUE_0": "0"}.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
    wanted, _ = project.commit(), project.commit()

    assert has_commit(fetch(project, spec_of(wanted)), wanted)


def test_what_is_no_commit_there_is_an_error_without_the_address(project):
    project.write("a", "b")
    project.commit()
    for wanted in ("1" * 40, project.git("rev-parse", "HEAD^{tree}")):
        with pytest.raises(InfrastructureError, match=wanted[:12]) as error:
            fetch(project, spec_of(wanted))
        assert str(project.root) not in str(error.value)


def test_submodules_come_only_from_where_the_owner_says(project, tmp_path):
    library = Project(tmp_path / "library")
    library.write("kernel.c", "int x;")
    library.commit()
    project.commit()
    project.git("-c", "protocol.file.allow=always", "submodule", "--quiet", "add", str(library.root), "ggml")
    spec = spec_of(project.commit())

    with pytest.raises(InfrastructureError, match=r"ggml.*submodules"):
        fetch(project, spec)
    mirror = fetch(project, spec, submodules=[str(library.root)])
    library.root.rename(tmp_path / "gone")

    with checkout_for(spec, mirror, {}) as root, scratch_for(root) as scratch:
        assert (scratch.check_out(spec.head, "head") / "ggml/kernel.c").read_text() == "int x;"
