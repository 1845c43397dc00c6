"""Whether two error messages, from test frameworks, compilers or crashes, report the same error.

Words must be equal, apart from what differs between any two runs or checkouts. Numbers may move a little.
"""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, get_args

from gate.engine.text import possessive

Similarity = Literal["same", "unsure", "different"]

# The factor by which an error may grow and still be the same one, and beyond which it is another.
SAME_GROWTH = 2
SAME_GROWTH_IF_RANDOM = 10  # where it differs from run to run on the base
DIFFERENT_GROWTH = 100
ROUNDING = 1e-4  # relative, of a printed value
LONG_ERROR = 600  # characters; a record may have lost the start of a longer one
MAX_COMPARED_CHARS = 200_000
LINES_OF_A_LOG = 10  # a message this long is taken for a program's whole output

_PYTEST_ERROR = re.compile(r"((?:^E(?: .*)?(?:\n|\Z))+)(?:\n*\S+:\d+: ([A-Z]\w*)$)?", re.M)
_PYTEST_EXPLANATION = re.compile(r"^\+ +(?:where|and) .*", re.M)
_STATEMENT = re.compile(r"^> {3}(.*)", re.M)  # that failed, as pytest quotes it
_COMPLAINT = re.compile(r"^.*(?:fail|error|mismatch|wrong|assert|abort|panic|\bnan\b).*", re.M | re.I)
_COUNTS = possessive(r"\W|\d|some|tests?|checks?|cases?|out|of|total|pass\w*|fail\w*|errors?|abort\w*")
_NO_NEW_ERROR = re.compile(
    rf"""\b(?:ok|pass(?:ed)?)\W*$ | ^\W*(?:ok|pass(?:ed)?)\b  # a check that passed
    | ^{_COUNTS}$
    """,
    re.I | re.X,
)
_SOMETHING_IS_MISSING = re.compile(
    r"No such file or directory|\b(?:ModuleNotFound|FileNotFound|Import)Error\b|kind: NotFound"
    r"|: (?:command )?not found$|fixture '\w+' not found|cannot open shared object"
)
_GGML_ERROR = r"\[\w+\] (?:(?:ERR|NMSE|MAA) = |NaN at|inf (?:sign )?mismatch|nonfinite|not deterministic)"
_START_OF_AN_ERROR = re.compile(
    rf"{_GGML_ERROR}|sentinel mismatch"
    r"|^\S+:\d+(?:: Failure)?$"  # GoogleTest
    r"|^thread '.*panicked"  # Rust
    r"|^ *\+[-+]+ \d+ -+$"  # a Python exception group
    r"|^\S+?(?:\(\d+\)|:\d+): (?:fatal )?error\b",  # a compiler
    re.M,
)
_NOISE = re.compile(
    r"""^[ |]*File\ ".*",\ line\ \d+.*(?:\n[ |]*\ {4}.*)*                         # a Python frame
    | ^.*(?=Assertion\ `)                                                         # glibc names the function
    | ^>\ {3}.*                                                                   # the statement
    | ^.*\(ACTUAL\).*$ | (?:First\ \d+\ mismatches\ are|Mismatch)\ at\ ind\w+:$   # NumPy's examples
    | [\w./\\~+-]*\.[a-z]\w*(?:(?::\d+){1,2}|\(\d+\)) | \bline\ \d+               # a place in the source
    | (?<![\w.])[~.]{0,2}/(?:[^/\s:'",]+/)+ | \btmp\w{6,}                         # folders, temporary files
    | \b0x[\da-f]{9,} | (?:\+|\bat\ |\baddress\ )0x[\da-f]+                       # addresses
    | \b[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}\b | \b(?=\d*[a-f])[\da-f]{12,}\b # UUIDs and hashes
    | \b\d{4}-\d\d-\d\dT? | \d\d:\d\d:\d\d(?:[.,]\d+)?                            # dates and times
    | (?<![\w.])\d[\d.]*\ ?(?:[nuµm]?s|secs?|seconds)\b                           # durations
    | \b(?:pid|tid|process|thread|ThreadId|block)[ =:\#-]*(?:\d+|\([\d, ]+\))
    | \(\d+\)(?=\ panicked) | ==\d+==                                             # thread and process ids
    | \bat\ index\ (?:\d+|\([\d, ]*\))
    """,
    re.M | re.X | re.I,
)
_NUMBER = r"(?<![\w.])[-+]?(?:\d+(?:\.\d*)?(?:e[-+]?\d+)?|nan|inf)(?!\w)"
# An array's text may break off anywhere, and pytest writes its line ends as \n.
_ARRAY = rf"\[[\[\s]*{_NUMBER}(?:[-+\d\s,.\[\]\\]|(?<=[\d.])e|nan|inf|(?<=[\\.])n)*"
_NUMBER_OR_ARRAY = re.compile(f"{_ARRAY}|{_NUMBER}", re.I)
_ERROR_LABEL = re.compile(
    r"(?<![a-z])(?:err|error|[nr]?mse|maa|diff|difference|delta|deviation)(?: \w+){0,2}\W{1,4}$", re.I
)
_UNDER_A_LIMIT = re.compile(r"(?:(?:,[^()]*)?\))? ?<")  # as in `assert tensor(0.02, device='cuda') < 0.001`
_ERROR_NAME = re.compile(r"\b(?:SIG[A-Z]{3,}|(?:[A-Z]\w*|cuda)(?:Error|Exception)\w*|CUDA_ERROR_\w+)\b")


@dataclass(frozen=True)
class _Error:
    """One error message, split into its words and its numbers."""

    words: tuple[str, ...]
    sizes: tuple[float, ...]  # of the error, such as an NMSE: smaller is better
    values: tuple[tuple[float, ...], ...]  # each other number or array
    has_random_inputs: bool


def least_alike(similarities: Iterable[Similarity]) -> Similarity:
    return max(similarities, key=get_args(Similarity).index, default="same")


def most_alike(similarities: Iterable[Similarity]) -> Similarity:
    return min(similarities, key=get_args(Similarity).index, default="different")


def error_names(message: str) -> list[str]:
    """The exceptions, signals and driver errors that a message names."""
    return sorted(set(_ERROR_NAME.findall(message)))


def exception_in(message: str) -> str:
    """The first line of the Python exception that a message quotes, if any."""
    match = re.search(r"\b[A-Z]\w*(?:Error|Exception): .*", message)
    return match[0] if match else ""


def missing_in(message: str) -> str:
    """The line which says that a file, module, library or program was not there, if any does."""
    lines = (line for error in errors_in(message) for line in error.splitlines())
    return next((line.strip() for line in lines if _SOMETHING_IS_MISSING.search(line)), "")


def errors_in(message: str) -> list[str]:
    """Each error that one test reports, without the source code that pytest quotes."""
    if re.search(r"^E {3}", message, re.M):
        return _pytest_errors(message)
    starts = [0, *(match.start() for match in list(_START_OF_AN_ERROR.finditer(message))[1:])]
    return [message[start:end] for start, end in zip(starts, [*starts[1:], len(message)], strict=True)]


def complaints_in(output: str) -> list[re.Match[str]]:
    """The lines that report an error, in a program's output of no known form."""
    if re.search(r"^E {3}|^Traceback ", output, re.M) or _START_OF_AN_ERROR.search(output):
        return []
    return [line for line in _COMPLAINT.finditer(output) if not _NO_NEW_ERROR.search(line[0])]


def _pytest_errors(message: str) -> list[str]:
    errors: list[str] = []
    end = 0
    for match in _PYTEST_ERROR.finditer(message):
        error = re.sub(r"^E *", "", match[1], flags=re.M) + (match[2] or "")
        if errors and "was the direct cause" in message[end : match.start()]:
            errors[-1] += f"\n{error}"
        else:
            errors.append(error)
        end = match.end()
    if len(errors[0]) > LONG_ERROR and (headline := message.partition("\n")[0].strip()) not in errors[0]:
        errors[0] = f"{headline}\n{errors[0]}"
    return errors


def compare_messages(message: str, on_base: Sequence[str]) -> Similarity:
    """Whether the base has each of its errors. Several runs of the base show which numbers are random."""
    similarity = _compare_errors(message, on_base)
    if similarity == "same" and len(message) > MAX_COMPARED_CHARS:
        return "unsure"  # its end may have been cut off
    if similarity == "different" and _has_the_same_complaints(message, on_base):
        return "unsure"
    return similarity


def _has_the_same_complaints(message: str, on_base: Sequence[str]) -> bool:
    """A program's whole output also lists what passed, and an innocent change may add to that."""
    if message.count("\n") < LINES_OF_A_LOG or _PYTEST_ERROR.search(message):
        return False
    complaints, *base_complaints = ("\n".join(_COMPLAINT.findall(text)) for text in (message, *on_base))
    return bool(complaints) and _compare_errors(complaints, base_complaints) != "different"


def _compare_errors(message: str, on_base: Sequence[str]) -> Similarity:
    errors, runs = errors_in(message), list(map(errors_in, dict.fromkeys(on_base)))
    similarity = least_alike(_compare_explained(error, runs) for error in errors)
    base_versions = {frozenset(_parse_summary(error).words for error in run) for run in runs}
    if similarity == "different" and len(base_versions) > 1:
        return "unsure"  # the base does not agree with itself
    if similarity == "same" and len(errors) > max(map(len, runs)):
        return "unsure"
    if similarity == "same" and _failing_statement(message) not in map(_failing_statement, on_base):
        return "unsure"  # another line of the test fails, or that line was edited
    return similarity


def _compare_explained(error: str, runs: list[list[str]]) -> Similarity:
    """pytest explains an assertion with names and shortened values, which a harmless edit can change."""
    summary = _parse_summary(error)
    similarity = _compare(summary, [list(map(_parse_summary, run)) for run in runs])
    if similarity != "same" or summary.sizes:
        return similarity
    return most_alike(["unsure", _compare(_parse(error), [list(map(_parse, run)) for run in runs])])


@lru_cache(maxsize=4096)
def _parse_summary(error: str) -> _Error:
    """Parse an error without pytest's `+ where` lines."""
    return _parse(_PYTEST_EXPLANATION.sub("", error))


def _failing_statement(message: str) -> str:
    match = _STATEMENT.search(message)
    return "".join(match[1].partition("#")[0].split()) if match else ""


@lru_cache(maxsize=4096)
def _parse(error: str) -> _Error:
    text = _NOISE.sub(" ", error)
    sizes, integers, values = [], [], []
    for match in _NUMBER_OR_ARRAY.finditer(text):
        numbers = tuple(map(float, re.findall(_NUMBER, match[0].partition("...")[0], re.I)))
        is_integer = not re.search(r"[.en]", match[0], re.I)
        if _is_an_error_size(match, is_integer=is_integer):
            sizes.append(_magnitude(numbers))
        else:
            values.append(numbers)
            integers.append(numbers if is_integer else ())
    words = re.findall(r"\w+|[^\w\s^~]", _NUMBER_OR_ARRAY.sub("#", text))
    # If the message gives the size of the error, that is compared in place of the floats that it quotes.
    compared = integers if sizes else values
    return _Error(tuple(words), tuple(sizes), tuple(compared), bool(re.search(_GGML_ERROR, error)))


def _is_an_error_size(number: re.Match[str], *, is_integer: bool) -> bool:
    before, after = number.string[: number.start()], number.string[number.end() :]
    if number[0].startswith("["):
        return False
    if before.endswith("Mismatched elements: ") or after.startswith("%"):
        return True
    return not is_integer and bool(_ERROR_LABEL.search(before[-80:]) or _UNDER_A_LIMIT.match(after))


def _compare(error: _Error, runs: list[list[_Error]]) -> Similarity:
    alike = [[old for old in run if old.words == error.words] for run in runs]
    versions = {frozenset(run) for run in alike if run}
    is_random = error.has_random_inputs or len(versions) > 1
    candidates = {old for run in alike for old in run}
    return most_alike(_compare_numbers(error, old, candidates, is_random=is_random) for old in candidates)


def _compare_numbers(new: _Error, old: _Error, others: set[_Error], *, is_random: bool) -> Similarity:
    if len(new.sizes) != len(old.sizes):
        return "unsure"
    allowed = SAME_GROWTH_IF_RANDOM if is_random else SAME_GROWTH
    similarities = [_by_growth(*pair, allowed) for pair in zip(new.sizes, old.sizes, strict=True)]
    for index, (value, before) in enumerate(zip(new.values, old.values, strict=False)):
        if _is_close(value, before):
            continue
        similarity = _by_growth(_magnitude(value), _magnitude(before), DIFFERENT_GROWTH)
        varies = any(not _is_close(seen, before) for other in others for seen in other.values[index:][:1])
        if new.has_random_inputs or (is_random and varies):
            similarities.append(similarity)
        else:
            similarities.append(least_alike([similarity, "unsure"]))
    return least_alike(similarities)


def _by_growth(new: float, old: float, allowed: float) -> Similarity:
    if new <= allowed * old:
        return "same"
    return "unsure" if new <= DIFFERENT_GROWTH * old else "different"


def _magnitude(numbers: tuple[float, ...]) -> float:
    return max((math.inf if math.isnan(number) else abs(number) for number in numbers), default=0.0)


def _is_close(new: tuple[float, ...], old: tuple[float, ...]) -> bool:
    if len(new) != len(old):
        return False
    are_integers = all(number.is_integer() for number in new + old)
    slack = 0 if are_integers else ROUNDING * _magnitude(tuple(filter(math.isfinite, old)))
    return all(str(a) == str(b) or abs(a - b) <= slack for a, b in zip(new, old, strict=True))
