"""Phrases that messages share, and the masking of credentials in URLs.

Every record's text is masked when it is made and when it is read. Text that only might be a credential is
masked too. A pull request's output may be hostile, so masking takes time linear in the text's length.
"""

import re
from collections.abc import Sequence
from typing import Any

SOFTWARE_NOTE = "A software device runs on the CPU, and says nothing about any card."
PLACEHOLDER = "placeholder_not_your_kernel"  # the name of the sample kernel that `gate init` writes
PLACEHOLDER_NOTE = "The placeholder from `gate init` is not your kernel: declare yours in gate_suite.py."
MASK = "***"


def possessive(pattern: str) -> str:
    """A regular expression for `(?:pattern)*+`.

    Python before 3.11.5, as in Debian 12, keeps what a failed repeat has read. The last branch puts it back.
    """
    return f"(?:{pattern}|(?!))*+"


# A record keeps only the end of a path, so "https://a/b" may have become "https:/.../b".
_OPENING = r"(?: :// | :/\.\.\./ | proxy=[\"']?+ )"
_UP_TO_AT = possessive(rf"(?!{_OPENING}) [^\s@]")
_UP_TO_AT_IN_LINE = possessive(rf"(?!{_OPENING}) [^\n@]")
_USER = possessive(rf"(?!{_OPENING}) [^\s/:@]")
_LOGIN = rf"""
    (?: {_USER}                                                   # a token
      | {_USER} :(?!//|/\.\.\./) {_UP_TO_AT}                      # a password, even with / ? or #
      | {_USER} :(?!\d+\b|\s|/) {_UP_TO_AT_IN_LINE}               # or with spaces, unless it is a port
    ) @ {possessive(f"{_UP_TO_AT} @")}                            # or with @
"""
_AFTER_A_SCHEME = re.compile(rf"({_OPENING}) (?!git@) {_LOGIN}", re.I | re.X)
# user:password@host. The host must look like one, since "image:tag@sha256:..." and "x[:n]@w" are no URLs.
_WORD_WITH_AT = re.compile(r"(?<!\S)[^\s@]*+@\S*+")
_BARE_USER = re.compile(r"(?<![^\"'`=,(<\[])(?!mailto:)[\w.%+@-]++:(?!//|/\.\.\./)")
_AT_A_HOST = re.compile(r"@(?=[\w.-]++:\d{1,5}\b|(?:[\w-]++\.)+[a-z]{2,}+(?!\w)|\d++(?:\.\d++){3})")
# A long message is cut, sometimes before the @.
_CUT_SHORT = re.compile(
    rf"(://) {_USER} :(?!\d+\b|//) (?: (?!://) [^\s@] )+? (?= \.\.\. | \ \[cut\] | ` )", re.X
)
_QUERY_VALUE = re.compile(r"([?&;]([\w.-]++)=)[^\s&#\"'`<>)\[\]]+")
_SECRET_PARAMETER = re.compile(
    r"token(?!s|izer)|secret|passw|credential|signature|(?:api|access)key"
    r"|(?<![a-z])(?:key|sig|auth|authorization|pass|pwd?|jwt)$",
    re.I,
)
# As `curl -v` prints a URL's login.
_HEADER = re.compile(r"(authorization: *(?:basic|bearer|token) +)[\w.~+/=-]+", re.I)


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def listed(names: Sequence[str], *, most: int = 8) -> str:
    """Join names as "a, b and c", or as "a, b and 7 more" if there are over `most`."""
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1:,} more"]
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else "".join(names)


def masked(text: str) -> str:
    """`https://me:secret@host/?token=secret` becomes `https://***@host/?token=***`."""
    if "@" in text:
        text = _AFTER_A_SCHEME.sub(rf"\1{MASK}@", text)
        text = _WORD_WITH_AT.sub(_word_without_login, text)
    if "=" in text and ("?" in text or "&" in text):
        text = _QUERY_VALUE.sub(_parameter_without_secret, text)
    if "://" in text:
        text = _CUT_SHORT.sub(rf"\1{MASK}", text)
    if "uthorization:" in text:
        text = _HEADER.sub(rf"\1{MASK}", text)
    return text


def _word_without_login(match: re.Match[str]) -> str:
    word = match[0]
    hosts = [at.start() for at in _AT_A_HOST.finditer(word) if not word.endswith(MASK, 0, at.start())]
    if hosts and (user := _BARE_USER.search(word, 0, hosts[-1])):
        return word[: user.start()] + MASK + word[hosts[-1] :]
    return word


def _parameter_without_secret(match: re.Match[str]) -> str:
    return match[1] + MASK if _SECRET_PARAMETER.search(match[2]) else match[0]


def masked_variable(name: str, value: str) -> str:
    """Mask an environment variable more strictly: a proxy needs no port, and any query may hold a token."""
    if name.lower().endswith("proxy"):
        value = re.sub(r"\A(\w+:/(?:/|\.\.\./))?.*@", rf"\1{MASK}@", value, flags=re.S)
    return re.sub(r"(?<!\S)(\w[\w+]*+:/[^\s?]*+\?)\S+", rf"\1{MASK}", masked(value))


def masked_within(value: Any) -> Any:
    """Mask every string in nested lists, tuples and dictionaries."""
    kind = type(value)
    if kind is str:
        return masked(value)
    if kind is list or kind is tuple:
        return kind(map(masked_within, value))
    if kind is dict:
        return {masked_within(key): masked_within(item) for key, item in value.items()}
    return value
