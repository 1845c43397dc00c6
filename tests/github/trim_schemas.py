"""Cut GitHub's published descriptions down to what gate uses: `trim_schemas.py FOLDER`.

The folder holds the archives from `npm pack`. `.ci/install-rigs` runs this, with no package installed.
"""

import json
import sys
import tarfile
from pathlib import Path

OPERATIONS = """
    apps/get-authenticated apps/get-repo-installation apps/create-installation-access-token
    users/get-authenticated repos/get repos/get-content repos/get-collaborator-permission-level
    git/get-ref git/get-commit pulls/get pulls/list checks/create checks/update checks/list-for-ref
    git/list-matching-refs repos/compare-commits-with-basehead repos/list-commits
    repos/create-commit-status repos/list-commit-statuses-for-ref
    issues/list-comments issues/create-comment issues/update-comment issues/delete-comment
""".split()  # noqa: SIM905
EVENTS = ("pull_request", "push", "issue_comment", "check_run", "check_suite", "merge_group", "workflow_run")
PROSE = {"description", "example", "examples", "title", "discriminator"}


def read(folder, package, member):
    with tarfile.open(next(folder.glob(f"octokit-{package}-[0-9]*.tgz"))) as archive:
        return json.load(archive.extractfile(f"package/{member}"))


def inlined(node, document, *, names=False):
    """Without references or prose. `names` says that the node's keys are those of properties."""
    if isinstance(node, list):
        return [inlined(item, document) for item in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node and not names:
        target = document
        for part in node["$ref"].split("/")[1:]:
            target = target[part]
        return inlined(target, document)
    if node.get("nullable") is True and "enum" in node:  # GitHub means null to be one of them
        node = {**node, "enum": [*node["enum"], None]}
    return {
        key: inlined(value, document, names=key == "properties" and not names)
        for key, value in node.items()
        if names or key not in PROSE
    }


def schema_of(body):
    return body.get("content", {}).get("application/json", {}).get("schema")


def operations(document):
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            if isinstance(operation, dict) and operation.get("operationId") in OPERATIONS:
                whole = inlined(operation, document)
                yield {
                    "id": whole["operationId"],
                    "method": method.upper(),
                    "path": path,
                    "query": {
                        p["name"]: p["schema"] for p in whole.get("parameters", []) if p["in"] == "query"
                    },
                    "request": schema_of(whole.get("requestBody", {})),
                    "replies": {
                        code: schema_of(one) for code, one in whole["responses"].items() if code < "3"
                    },
                }


def main(folder):
    rest = read(folder, "openapi", "generated/api.github.com.json")
    (folder / "rest.json").write_text(json.dumps(list(operations(rest))))
    hooks = read(folder, "openapi-webhooks", "generated/api.github.com.json")
    for name, hook in hooks["webhooks"].items():
        if name.replace("-", "_").startswith(EVENTS):
            schema = schema_of(inlined(hook["post"]["requestBody"], hooks))
            (folder / f"hook-{name}.json").write_text(json.dumps(schema))
    samples = read(folder, "webhooks-examples", "api.github.com/index.json")
    wanted = {one["name"]: one["examples"] for one in samples if one["name"] in EVENTS}
    (folder / "samples.json").write_text(json.dumps(wanted))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
