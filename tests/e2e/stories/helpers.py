"""What the stories share. Their benchmark commands print fixed figures, so no verdict depends on speed."""

import json
import os
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

REPORTS = Path(__file__).with_name("reports")


def reads(text, name, **commits):
    """Hold a report to reports/NAME.txt, which UPDATE_REPORTS=1 rewrites. Keywords name commits."""
    for label, commit in commits.items():
        text = text.replace(commit, label.upper()).replace(commit[:7], f"{label.upper():7}")
    text = re.sub(r"\([\d,]+ days ago\)", "(NN days ago)", text)
    for day in (datetime.now(UTC).date() - timedelta(days) for days in (0, 1)):  # midnight may pass
        text = re.sub(rf"{day}( \((today|1 day ago)\))?", lambda found: "TODAY".ljust(len(found[0])), text)
    path = REPORTS / f"{name}.txt"
    if os.environ.get("UPDATE_REPORTS"):
        path.write_text(re.sub(r" +$", "", text, flags=re.M).rstrip() + "\n")
    assert _lines(text) == _lines(path.read_text())


def _lines(text):
    """Without ages, which a date in this machine's future does not get, or the widths of columns."""
    return [" ".join(line.split()) for line in text.replace("(NN days ago)", "").strip().splitlines()]


def findings(ran):
    """A comparison's report up to its closing notes, which tell of this machine."""
    return ran.out.partition("\nCompared ")[0]


def part(text, first, last=None):
    """From the line that starts with `first`, up to the next that starts with `last`."""
    rest = text[re.search(f"^{re.escape(first)}", text, re.M).start() :]
    return rest.partition(f"\n{last}")[0] if last else rest


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)
