"""The reference pages that docs/generate.py writes."""

import json

import jsonschema
import pytest

from docs import generate
from gate.engine.ops.registry import BUILT_IN_OPS
from tests.support.records import run_of


@pytest.mark.slow
def test_the_generated_pages_are_current():
    stale = [path.name for path, text in generate.generate().items() if path.read_text() != text]

    assert not stale, "`make docs` rewrites them"


@pytest.mark.slow
def test_the_schema_accepts_a_run_file_and_refuses_an_unknown_outcome():
    schema = json.loads((generate.REFERENCE / "run-file.schema.json").read_text())
    run = json.loads(run_of({"silu": "pass"}).model_dump_json())
    jsonschema.validate(run, schema)

    run["results"][0]["outcome"] = "fine"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(run, schema)


def test_the_table_of_ops_names_every_built_in_op():
    prose = (generate.REFERENCE / "python-api.md").read_text().partition(generate.MARKER)[0]
    first_cells = " ".join(line.split("|")[1] for line in prose.splitlines() if line.startswith("|"))

    assert [op for op in BUILT_IN_OPS if f"`{op}`" not in first_cells] == []
