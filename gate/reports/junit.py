"""A run as JUnit XML, for CI systems that show test results."""

import re
from xml.etree import ElementTree

from gate.engine.records import FAILING, Result, Run
from gate.reports.run import details
from gate.reports.text import messages

_COUNTED = {"failure": "failures", "error": "errors", "skipped": "skipped"}


def junit_xml(run: Run) -> str:
    root = ElementTree.Element("testsuites", name="gate", time=str(run.duration_s))
    for device in run.devices:
        suite = ElementTree.SubElement(root, "testsuite", name=_legal(f"{device.id} {device.stack.label}"))
        for result in run.results:
            if result.device == device.id:
                _add_case(suite, result)
    if run.gaps:  # a viewer that saw only passes and skips would show green
        suite = ElementTree.SubElement(root, "testsuite", name="gate")
        case = ElementTree.SubElement(suite, "testcase", classname="gate", name="the run gives an answer")
        ElementTree.SubElement(case, "error", message=_legal("; ".join(messages(run.gaps))))
    for element in (root, *root):
        element.set("tests", str(len(element.findall(".//testcase"))))
        for tag, attribute in _COUNTED.items():
            element.set(attribute, str(len(element.findall(f".//{tag}"))))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def _add_case(suite: ElementTree.Element, result: Result) -> None:
    case = ElementTree.SubElement(
        suite, "testcase", classname=result.device, name=_legal(result.test), time=str(result.duration_s)
    )
    if result.outcome != "pass":
        tag = "failure" if result.outcome in FAILING else "error" if result.outcome == "error" else "skipped"
        detail = ElementTree.SubElement(case, tag, type=result.outcome, message=_legal(result.reason or ""))
        detail.text = _legal(
            "\n".join(line for each in (result, *result.further) for line in details([each]))
        )


def _legal(text: str) -> str:
    return re.sub("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", "?", text)
