"""Each search's probes, in a file of its own, so that it resumes after an interruption."""

import hashlib
import json
import platform
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from gate.engine.bisection.answers import BisectTarget
from gate.engine.bisection.probes import Probe
from gate.engine.errors import UsageError
from gate.engine.records import Record
from gate.runners import environment
from gate.runners.bisecting.switches import ICD_VARIABLES
from gate.runners.process import WorkerContext
from gate.runners.project import SUITE_FILE, Project

_CHOOSE_A_DEVICE = ("_VISIBLE_DEVICES", *ICD_VARIABLES, "LD_LIBRARY_PATH")


class Journal:
    """The first line says what is sought, and each further line is a probe."""

    def __init__(self, project: Project, context: WorkerContext, request: object) -> None:
        """Probes are shared only by searches with the same request, settings and surroundings."""
        suite = project.root / (project.config.suite or SUITE_FILE)
        key = [
            request,
            project.config.model_dump(mode="json", exclude_defaults=True),
            suite.read_bytes().hex() if suite.is_file() else "",
            environment.recorded(context.extra_env),
            {name: value for name, value in context.env.items() if name.endswith(_CHOOSE_A_DEVICE)},
            platform.release(),
        ]
        name = hashlib.sha256(json.dumps(key, sort_keys=True, default=str).encode()).hexdigest()[:16]
        self._project = project
        self._path: Path = project.cases.with_name("bisections") / f"{name}.jsonl"

    def read(self) -> tuple[BisectTarget, list[Probe]] | None:
        try:
            first, *lines = self._path.read_bytes().split(b"\n")
            sought = BisectTarget.model_validate_json(first)
        except (OSError, ValidationError):
            return None
        probes = []
        for line in lines:
            with suppress(ValidationError):  # a kill may have cut it short
                probes.append(Probe.model_validate_json(line))
        return sought, [probe for probe in probes if not probe.error]

    def begin(self, sought: BisectTarget) -> None:
        self._write(sought, "w")

    def add(self, probe: Probe) -> None:
        self._write(probe, "a")

    def _write(self, record: Record, mode: str) -> None:
        try:
            self._project.make_state_folder()
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open(mode, encoding="utf-8") as file:
                file.write("\n" * (mode == "a") + record.model_dump_json(exclude_defaults=True))
        except OSError as error:
            raise UsageError(f"cannot keep the probes in {self._path.parent}: {error.strerror}") from None
