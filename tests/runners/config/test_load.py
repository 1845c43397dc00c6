import pytest

from gate.engine.errors import UsageError
from gate.runners.config.load import read_config
from gate.runners.config.schema import Config

TEST = '[[test]]\nname = "unit"\ncommand = "cargo test"\nformat = "cargo"\n'
BENCH = '[[bench]]\nname = "b"\ncommand = "./bench"\nformat = "jsonl"\n'
WHOLE = f'build = ["make"]\n\n{TEST}backends = ["cuda"]\nevidence.cuda = "Device: (.+)"\ntimeout_s = 60\n'


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "gate.toml").write_bytes(text.encode(encoding))
        return read_config(tmp_path / "gate.toml")

    return read


def test_a_missing_or_empty_file_gives_the_defaults(read, tmp_path):
    assert read_config(tmp_path / "gate.toml") == read("") == Config()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_saved_on_windows_read_the_same(read, encoding, newline):
    assert read(WHOLE.replace("\n", newline), encoding) == read(WHOLE)
    with pytest.raises(UsageError, match=r"^gate.toml:6: .*'tap'.*'junit'"):
        read(WHOLE.replace('"cargo"', '"tap"').replace("\n", newline), encoding)


def test_keys_and_names_may_have_any_letter_case_and_a_list_may_be_one_string(read):
    config = read(
        'Build = "make"\n[[Test]]\nName = "unit"\nCOMMAND = "cargo test"\nformat = "Cargo"\n'
        'backends = "CUDA"\nevidence.CUDA = "Device: (.+)"\ntimeout-s = 60\n'
    )

    assert config == read(WHOLE)
    assert config.test[0].pattern("cuda") == "Device: (.+)"


BAD_FILES = {
    "misspelt key": '\nbiuld = "make"',
    "misspelt key in a list of tables": TEST + 'backend = "cuda"',
    "misspelt key in a table": '[compile]\n\narchitecture = "sm_75"',
    "singular key": '[[known_failure]]\ntest = "a"\nreason = "b"\ncase = "c"\ncard = "T4"',
    "top-level key in a table": TEST + 'build = "make"',
    "two brackets": '[[compile]]\narchitectures = "sm_75"',
    "one bracket": TEST.replace("[[test]]", "[test]"),
    "missing key": TEST + '\n[[test]]\nname = "b"\nformat = "junit"',
    "repeated name": TEST + TEST,
    "empty name": TEST.replace("unit", ""),
    "backends in one string": TEST + 'backends = "cuda, vulkan"',
    "no backends": TEST + "backends = []",
    "broken pattern": TEST + 'evidence.cpu = "(a"',
    "pattern that matches anything": TEST + 'evidence.cpu = ".*"',
    "pattern for another backend": TEST + 'evidence.cuda = "a"',
    "pattern without a backend": TEST + 'evidence = "a"',
    "path outside": TEST + 'result_file = "../a.xml"',
    "zero timeout": TEST + "timeout_s = 0",
    "backslash": TEST + 'evidence.cpu = "\\d+"',
    "curly quotes": "\nbuild = \u201cmake\u201d",
    "no-break space": '\nbuild =\u00a0"make"',
    "markdown fence": f"```toml\n{TEST}```",
    "key set twice": 'build = "a"\nBUILD = "b"',
    "secret": 'env = ["HF_TOKEN"]',
    "missing suite": 'suite = "missing.py"',
    "regex without a pattern": BENCH.replace("jsonl", "regex"),
    "unit without regex": BENCH + 'unit = "ms"',
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_an_error_names_the_file_the_line_and_the_cause(read, name, snapshot):
    with pytest.raises(UsageError) as raised:
        read(BAD_FILES[name])

    assert str(raised.value) == snapshot
