"""GitHub's published schemas, which judge what gate sends and what the fake answers."""

import json
import re
from functools import cache

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from openapi_schema_validator import OAS30Validator, oas30_format_checker

from tests.support import toolchains

_FILLERS = {"integer": 1, "number": 1, "boolean": False, "array": [], "null": None}
_FORMATS = {
    "date-time": "2026-01-01T00:00:00Z",
    "uri": "https://github.invalid/",
    "email": "a@github.invalid",
}


@cache
def load(name):
    return json.loads((toolchains.github_schemas() / f"{name}.json").read_text())


@cache
def routes():
    """Each operation, with a pattern for its path. A reference or a file's path may hold slashes."""

    def pattern(path):
        last = re.sub(r"\{(ref|path|basehead)\}$", r"(?P<\1>.+)", path)
        return re.compile(re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", last))

    return [(pattern(operation["path"]), operation) for operation in load("rest")]


def complaint(schema, value, *, hook=False):
    validator = Draft202012Validator if hook else OAS30Validator
    checker = Draft202012Validator.FORMAT_CHECKER if hook else oas30_format_checker
    error = best_match(validator(schema, format_checker=checker).iter_errors(value))
    return error and f"{error.json_path}: {error.message[:300]}"


def filled(schema, given=...):
    """`given`, with a plain value for each required property that it lacks."""
    if given is None:
        return None
    if choices := schema.get("oneOf") or schema.get("anyOf"):
        rest = {key: value for key, value in schema.items() if key not in ("oneOf", "anyOf")}
        return filled(rest, filled(next((one for one in choices if _fits(one, given)), choices[0]), given))
    for part in schema.get("allOf", ()):
        given = filled(part, given)
    kinds = _kinds(schema)
    if isinstance(given, list):
        return [filled(schema.get("items", {}), item) for item in given]
    if isinstance(given, dict) or (given is ... and (schema.get("properties") or kinds[0] == "object")):
        known, given = schema.get("properties", {}), {} if given is ... else given
        names = dict.fromkeys([*given, *schema.get("required", ())])
        return {name: filled(known.get(name, {}), given.get(name, ...)) for name in names}
    if given is not ...:
        return given
    return (
        schema["enum"][0]
        if "enum" in schema
        else _FILLERS.get(kinds[0], _FORMATS.get(schema.get("format"), "x"))
    )


def _kinds(schema):
    kinds = schema.get("type", "string")
    return [kinds] if isinstance(kinds, str) else sorted(kinds, key=lambda kind: kind == "null")


def _fits(schema, given):
    kind = {dict: "object", list: "array"}.get(type(given))
    return "null" not in _kinds(schema)[:1] and (kind is None or kind in _kinds(schema))


@cache
def reply(operation_id, status, given_json):
    """A whole, valid reply. A poll asks for the same one again and again, so it is made once."""
    schema = next(one for _, one in routes() if one["id"] == operation_id)["replies"][str(status)]
    if schema is None:
        return b""
    whole = filled(schema, json.loads(given_json))
    assert not (wrong := complaint(schema, whole)), f"the fake's reply to {operation_id} is invalid: {wrong}"
    return json.dumps(whole).encode()


def payload(event, given):
    """A whole, valid webhook payload."""
    schema = load("hook-" + "-".join(filter(None, [event, given.get("action")])).replace("_", "-"))
    whole = filled(schema, given)
    assert not (wrong := complaint(schema, whole, hook=True)), f"the fake's {event} is invalid: {wrong}"
    return whole
