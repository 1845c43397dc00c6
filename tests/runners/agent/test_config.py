import pytest
from typer.testing import CliRunner

from gate.cli import app
from gate.engine.errors import UsageError
from gate.runners.agent.config import read_runner_config, read_token

SERVER, REPOSITORY = 'server = "https://gate.invalid/"\n', '[[repository]]\nname = "Team/Kernels"\n'


def read(tmp_path, text):
    (tmp_path / "lab.toml").write_bytes(text.encode())
    return read_runner_config(tmp_path / "lab.toml")


def test_two_settings_are_enough_however_the_file_was_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", "/states")

    config = read(
        tmp_path, "\ufeff" + (SERVER.replace("server", "Server") + REPOSITORY).replace("\n", "\r\n")
    )

    assert (config.server, config.forks) == ("https://gate.invalid", "sandboxed")
    assert (config.token_file, config.state) == (str(tmp_path / "lab.token"), "/states/gate/lab")
    assert config.allowed("team/kernels").source == "https://github.com/Team/Kernels.git"
    assert config.allowed("team/kernels2") is None


BAD_CONFIGS = {
    "no server": REPOSITORY,
    "no repository": SERVER,
    "plain http": 'server = "http://gate.invalid"\n' + REPOSITORY,
    "a host that looks like loopback": 'server = "http://127.0.0.1.invalid"\n' + REPOSITORY,
    "no scheme": 'server = "gate.invalid"\n' + REPOSITORY,
    "a misspelt key": SERVER + 'setpu = "x"\n' + REPOSITORY,
    "a key below a table": SERVER + REPOSITORY + 'forks = "never"',
    "a repeated repository": SERVER + REPOSITORY * 2,
    "a repository with no owner": SERVER + '[[repository]]\nname = "kernels"',
    "a secret in env": SERVER + 'env = "GITHUB_TOKEN"\n' + REPOSITORY,
    "a bad name in env": SERVER + 'env = "A B=1"\n' + REPOSITORY,
    "a secret in setup": SERVER + 'setup = "export HF_TOKEN=1"\n' + REPOSITORY,
    "a missing asset": SERVER + REPOSITORY + '[[asset]]\npath = "m"\nfile = "gone"',
    "an asset outside the project": SERVER + REPOSITORY + '[[asset]]\npath = "../m"\nfile = "."',
    "slurm with no slot": SERVER + REPOSITORY + "[slurm]",
    "an open quote": SERVER + REPOSITORY + '[slurm]\nsbatch = "--comment=\'a"',
    "a misspelt key in a table": SERVER + REPOSITORY + "[slurm]\nsbach = []",
    "sbatch with no slurm": SERVER + REPOSITORY + '[[slot]]\nname = "a"\nsbatch = "-G1"',
    "choosing a card under slurm": (
        SERVER + REPOSITORY + '[slurm]\n[[slot]]\nname = "a"\ncard = "V100"\nenv = "CUDA_VISIBLE_DEVICES=0"'
    ),
}


@pytest.mark.parametrize("name", BAD_CONFIGS)
def test_an_error_names_its_cause(tmp_path, name, snapshot):
    with pytest.raises(UsageError) as raised:
        read(tmp_path, BAD_CONFIGS[name])

    assert str(raised.value).replace(f"{tmp_path}/", "") == snapshot


@pytest.mark.parametrize(
    "top", ['"http://localhost:8000"', '"http://[::1]"', '"http://gate.invalid"\nallow_http = true']
)
def test_plain_http_is_for_loopback_or_by_the_owners_word(tmp_path, top):
    assert read(tmp_path, f"server = {top}\n{REPOSITORY}").server.startswith("http://")


def test_a_token_file_holds_one_word(tmp_path):
    (path := tmp_path / "token").write_bytes(b"\xef\xbb\xbfabc_123\r\n")
    assert read_token(path) == "abc_123"
    for text in ("", "Token: abc_123", "a" * 5000):
        path.write_text(text)
        with pytest.raises(UsageError, match="gate token create"):
            read_token(path)


def test_init_writes_a_config_that_reads_and_replaces_none(tmp_path):
    path = tmp_path / "new/runner.toml"

    def init(server):
        given = ["--config", str(path), "--server", server, "--repository", "a/b"]
        given += ["--repository", "https://github.invalid/a/c.git"]
        return CliRunner().invoke(app, ["runner", "--init", *given])

    assert "allow_http" in str(init("http://gate.invalid").exception) and not path.exists()
    assert init("https://gate.invalid").exit_code == 0
    assert "--config" in str(init("https://other.invalid").exception)
    config = read_runner_config(path)
    assert (config.server, [one.name for one in config.repository]) == (
        "https://gate.invalid",
        ["a/b", "a/c"],
    )
    assert path.with_suffix(".token").stat().st_mode & 0o777 == 0o600
