import json


def bench(name, command, format="jsonl", **more):
    lines = {"name": name, "command": command, "format": format} | more
    return "[[bench]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in lines.items())


def figures(project, file, unit="ms", **values):
    rows = [{"name": name, "value": value, "unit": unit} for name, value in values.items()]
    project.write(file, "".join(json.dumps(row) + "\n" for row in rows))
