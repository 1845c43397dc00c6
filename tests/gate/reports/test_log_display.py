from io import StringIO

from rich.console import Console

from gate.reports.progress import LogDisplay


def test_each_warning_is_printed_once():
    output = StringIO()
    display = LogDisplay(Console(file=output, color_system=None))

    for message in ("stale build", "no such kernel", "stale build"):
        display.warn(message)

    assert output.getvalue() == "warning: stale build\nwarning: no such kernel\n"
