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


def drifting(project, losses, folder="."):
    """A release, and then a commit for each loss. Returns those commits."""
    project.write(f"{folder}/gate.toml", bench("speed", "cat figures"))
    commits, time_ms = [], 100.0
    for loss in (0, *losses):
        time_ms *= 1 + loss
        figures(project, f"{folder}/figures", decode=time_ms, prefill=500)
        commits.append(project.commit())
    project.git("tag", "v1.0", commits[0])
    return commits[1:]
