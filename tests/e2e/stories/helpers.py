"""What the stories share. Their benchmark commands print fixed values, so no verdict depends on speed."""

import json
import re


def findings(ran):
    """A comparison's report without its last section, which describes this machine."""
    return ran.out.rpartition("\n\n")[0]


def line_with(text, data):
    """The one line that holds this value."""
    (line,) = (line for line in text.splitlines() if data in line)
    return line


def part(text, first, last=None):
    """From the line that starts with `first`, up to the next that starts with `last`."""
    rest = text[re.search(f"^{re.escape(first)}", text, re.M).start() :]
    return rest.partition(f"\n{last}")[0] if last else rest


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)
