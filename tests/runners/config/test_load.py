import pytest

from gate.engine.errors import UsageError
from gate.runners.config.load import read_config
from gate.runners.config.schema import Config

TEST = '[[test]]\nname = "unit"\ncommand = "cargo test"\nformat = "cargo"\n'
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
    with pytest.raises(UsageError, match=r"^gate.toml:6: format is 'tap'"):
        read(WHOLE.replace('"cargo"', '"tap"').replace("\n", newline), encoding)


def test_keys_and_names_may_have_any_letter_case_and_a_list_may_be_one_string(read):
    config = read(
        'Build = "make"\n[[Test]]\nName = "unit"\nCOMMAND = "cargo test"\nformat = "Cargo"\n'
        'backends = "CUDA"\nevidence.CUDA = "Device: (.+)"\ntimeout-s = 60\n'
    )

    assert config == read(WHOLE)
    assert config.test[0].pattern("cuda") == "Device: (.+)"


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ('\nbiuld = "make"', 2, "did you mean 'build'"),
        (TEST + 'backend = "cuda"', 5, "did you mean 'backends'"),
        (TEST + 'build = "make"', 5, "build belongs above the first table"),
        ('[compile]\n\narchitecture = "sm_75"', 3, "did you mean 'architectures'"),
        ('[[compile]]\narchitectures = "sm_75"', 1, "write [compile], with one bracket"),
        ('[[known_failure]]\ntest = "a"\nreason = "b"\ncase = "c"\ncard = "T4"', 5, "did you mean 'cards'"),
        (TEST + '\n[[test]]\nname = "b"\nformat = "junit"', 6, "[[test]] needs command"),
        (TEST.replace("[[test]]", "[test]"), 1, "write [[test]], with two brackets"),
        (TEST + TEST, 1, "two commands are named 'unit'"),
        (TEST + 'backends = "cuda, vulkan"', 5, 'as in ["cuda", "vulkan"]'),
        (TEST + "backends = []", 5, "at least 1 item"),
        (TEST + 'evidence.cpu = "(a"', 5, "not a regular expression"),
        (TEST + 'evidence.cpu = ".*"', 5, "evidence of nothing"),
        (TEST + 'evidence.cuda = "a"', 1, "cuda is not one of this command's backends"),
        (TEST + 'evidence = "a"', 5, "evidence.cuda = "),
        (TEST + 'result_file = "../a.xml"', 5, "not a path inside the project"),
        (TEST + "timeout_s = 0", 5, "greater than 0"),
        (TEST + 'evidence.cpu = "\\d+"', 5, "use 'single' ones"),
        ("\nbuild = \u201cmake\u201d", 2, "use straight quotes"),
        ('\nbuild =\u00a0"make"', 2, "no-break space"),
        ('build = "a"\nBUILD = "b"', 1, "build is set twice"),
        ('env = ["HF_TOKEN"]', 1, "looks like a secret"),
        ('suite = "missing.py"', 1, "missing.py does not exist"),
    ],
)
def test_an_error_names_the_file_the_line_and_the_cause(read, text, line, cause):
    with pytest.raises(UsageError) as raised:
        read(text)

    assert str(raised.value).startswith(f"gate.toml:{line}: ")
    assert cause in str(raised.value)
