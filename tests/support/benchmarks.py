"""`[[bench]]` commands that print fixed values, and the report of their comparison."""

import json


def bench(name, command, format="jsonl", **more):
    lines = {"name": name, "command": command, "format": format} | more
    return "[[bench]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in lines.items())


def figures(project, file, unit="ms", **values):
    rows = [{"name": name, "value": value, "unit": unit} for name, value in values.items()]
    project.write(file, "".join(json.dumps(row) + "\n" for row in rows))


def report_of(ran):
    """A comparison's report, without the last section, which names the commits and the machine."""
    return ran.out.rpartition("Compared ")[0].strip()
