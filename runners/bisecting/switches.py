"""Drivers that a process chooses through its environment: a Vulkan ICD file, a toolkit's paths, an image."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, model_validator

from gate.engine.errors import UsageError
from gate.runners.settings import ConfigTable, OneOrMore, Text, not_secret

ICD_VARIABLES = ("VK_ICD_FILENAMES", "VK_DRIVER_FILES")


def _assignment(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*=[^\0]*", text):
        raise ValueError(f"{text!r} is not of the form NAME=VALUE")
    not_secret(text.partition("=")[0])
    return text


class DriverOverride(ConfigTable):
    """A `[[driver]]` table of gate.toml."""

    name: Text | None = None
    icd: Text | None = None
    env: Annotated[list[Annotated[Text, AfterValidator(_assignment)]], OneOrMore] = []

    @model_validator(mode="after")
    def _switches_something(self) -> Self:
        if not (self.icd or self.env):
            raise ValueError('it needs icd = "FILE.json", or env = ["NAME=VALUE"]')
        return self

    @classmethod
    def parse(cls, text: str) -> "DriverOverride":
        """A `--driver` option: an ICD file, or assignments as a shell reads them."""
        if not re.match(r"\s*[A-Za-z_]\w*=", text):
            return cls(icd=str(Path(text).expanduser().absolute()))
        try:
            return cls(env=[_assignment(word) for word in shlex.split(text)])
        except ValueError as error:
            raise UsageError(f"cannot read --driver: {error}") from None

    def variables(self, root: Path) -> dict[str, str]:
        """A value may name variables, as in PATH=/opt/cuda-12/bin:$PATH."""
        pairs = (assignment.partition("=") for assignment in self.env)
        variables = {name: os.path.expandvars(value) for name, _, value in pairs}
        if not self.icd:
            return variables
        if not (icd := root / Path(self.icd).expanduser()).is_file():
            raise UsageError(f"the driver's ICD file {self.icd} is not there, or is no file")
        return variables | dict.fromkeys(ICD_VARIABLES, str(icd))


@contextmanager
def switched(variables: dict[str, str]) -> Iterator[None]:
    """In gate's own environment, from which it both finds the devices and records the stack."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
