"""Formats a parity report as text or as JUnit XML."""

from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from quantmill.cli.display.escaping import escape_string
from quantmill.formats.errors import FileError

_MAX_PRINTED_MISMATCHES = 20


def print_parity(report: dict[str, Any]) -> None:
    names = (
        f"{entry['name']} on {entry['device']}{' (emulated)' if entry['emulated'] else ''}"
        for entry in report["backends"]
    )
    lines = [
        f"backends: {', '.join(names)}",
        *(f"skipped: {entry['case']}: {entry['reason']}" for entry in report["skipped"]),
        *(f"problem: {entry}" for entry in report["problems"]),
        *(
            f"mismatch: {entry['case']}: {_describe_mismatch(entry)}"
            for entry in report["mismatches"][:_MAX_PRINTED_MISMATCHES]
        ),
        f"{'ok' if report['ok'] else 'FAILED'}: {report['cases']} cases, {len(report['mismatches'])} mismatches",
    ]
    print(*map(escape_string, lines), sep="\n")


def write_junit(report: dict[str, Any], path: Path) -> None:
    suite = ElementTree.Element("testsuite", name="quantmill parity")

    def add_test_case(name: str, outcome: str, messages: list[str]) -> None:
        case = ElementTree.SubElement(suite, "testcase", classname="parity", name=escape_string(name))
        if messages:
            ElementTree.SubElement(case, outcome, message=escape_string("; ".join(messages)))

    add_test_case("the comparison is meaningful", "failure", report["problems"])
    for result in report["results"]:
        mismatches = (
            [] if result["ok"] else [entry for entry in report["mismatches"] if entry["case"] == result["case"]]
        )
        add_test_case(result["case"], "failure", list(map(_describe_mismatch, mismatches)))
    for entry in report["skipped"]:
        add_test_case(entry["case"], "skipped", [entry["reason"]])
    counts = {"tests": "testcase", "failures": "testcase/failure", "skipped": "testcase/skipped"}
    suite.attrib |= {name: str(len(suite.findall(pattern))) for name, pattern in counts.items()}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        ElementTree.ElementTree(suite).write(path, encoding="utf-8", xml_declaration=True)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}") from None


def _describe_mismatch(mismatch: dict[str, Any]) -> str:
    description = mismatch.get("error") or (
        "{count} of its {part} differ; at {index}, where the input is {input}, it gave {got} for {expected}".format(
            **mismatch
        )
    )
    return f"{mismatch['backend']} on {mismatch['device']}: {description}. Reproduce with: {mismatch['reproduce']}"
