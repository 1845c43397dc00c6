"""A result with the fields that a run file leaves out, for another process or a later comparison."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from gate.engine.case import Case, CaseError
from gate.engine.records.run import Result


class WholeResult(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    stored: Result
    further: list["WholeResult"]
    region: str
    declined_cases: list[Case]
    passed_cases: list[Case]
    case_errors: list[tuple[Case, CaseError]]
    uncut_reason: str
    whole_output: bool
    mode: str
    is_stall: bool

    @classmethod
    def of(cls, result: Result) -> "WholeResult":
        fields: dict[str, Any] = {name: getattr(result, name) for name in _LEFT_OUT} | {
            "stored": result.model_copy(update={"further": []}),
            "further": list(map(cls.of, result.further)),
            "region": result.failure.region if result.failure else "",
            "case_errors": list(result.case_errors.items()),
        }
        return cls.model_construct(**fields)

    def result(self) -> Result:
        failure = self.stored.failure
        fields = {name: getattr(self, name) for name in _LEFT_OUT} | {
            "further": [each.result() for each in self.further],
            "failure": failure and failure.model_copy(update={"region": self.region}),
            "case_errors": dict(self.case_errors),
        }
        return self.stored.model_copy(update=fields)


_LEFT_OUT = [name for name, field in Result.model_fields.items() if field.exclude]
