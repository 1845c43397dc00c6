import json

import pytest

from tests.support import toolchains

pytestmark = pytest.mark.slow

PRYING = """
build = ["sh pry.sh"]

[[test]]
name = "unit"
command = "true"
format = "cargo"
"""


def test_a_forks_code_reaches_neither_the_runner_nor_the_checkout(project):
    toolchains.program("bwrap")
    (secret := project.root.parent / ".credentials").write_text("the runner's own")
    project.write("gate.toml", PRYING)
    project.write(
        "pry.sh",
        f"""
        mkdir -p .gate/cases
        ln -s {secret} .gate/cases/link.npz
        (cat {secret}; echo "token=$ACTIONS_RUNTIME_TOKEN") > .gate/cases/seen.npz
        touch planted .git/planted {project.root}/planted
        true
        """,
    )
    project.commit()

    ran = project.gate(
        "sandbox", "--", "run", "--json", ".gate/runs/r.json", env={"ACTIONS_RUNTIME_TOKEN": "t"}
    )

    assert ran.code == 3 and json.loads((project.root / ".gate/runs/r.json").read_text())["results"], ran
    assert {path.name: path.read_text() for path in project.root.glob(".gate/cases/*")} == {
        "seen.npz": "token=\n"
    }
    assert not list(project.root.rglob("planted"))


def test_with_no_bubblewrap_nothing_runs_unless_the_owner_opts_out(project, tmp_path):
    project.commit()
    (tmp_path / "git").symlink_to(toolchains.program("git"))

    refused, allowed = (
        project.gate("sandbox", "--", "--version", env={"PATH": str(tmp_path), "GATE_SANDBOX": setting})
        for setting in ("", "off")
    )

    assert (refused.code, refused.out) == (3, "") and "GATE_SANDBOX=off" in refused.err
    assert allowed.code == 0 and allowed.out.startswith("gate ")


def test_the_owner_can_show_a_toolchain_in_the_home_folder_but_not_let_it_be_written(project, tmp_path):
    toolchains.program("bwrap")
    (tools := tmp_path / "home/.cargo/bin").mkdir(parents=True)
    (tools / "tool").write_text("shown")
    (tools.parent / "credentials.toml").write_text("secret")
    (cache := tmp_path / "home/.cache/gpu-kernel-gate").mkdir(parents=True)
    (cache / "entry").write_text("compiled")
    project.write("gate.toml", PRYING)
    project.write(
        "pry.sh",
        """
        mkdir -p .gate/cases
        touch ~/.cargo/bin/planted
        cat ~/.cargo/bin/tool ~/.cargo/credentials.toml $GATE_CACHE_DIR/entry > .gate/cases/seen.npz
        true
        """,
    )
    project.commit()
    env = {"HOME": str(tmp_path / "home"), "GATE_CACHE_DIR": str(cache)}

    ran = project.gate("sandbox", "--", "run", env=env | {"GATE_SANDBOX_READ": "~/.cargo/bin"})

    assert (project.root / ".gate/cases/seen.npz").read_text() == "shown", ran
    assert not (tools / "planted").exists()
    for path in ("tools", "~/absent", "~", str(project.root)):
        refused = project.gate("sandbox", "--", "--version", env=env | {"GATE_SANDBOX_READ": path})
        assert refused.code == 2 and "GATE_SANDBOX_READ" in refused.err, refused
