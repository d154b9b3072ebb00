"""Formats the results of warming as a table, as JSON, or as a JUnit report."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import orjson

from service.cli.warming.warmer import WarmResult

BAD_STATES = ("missing", "failed")


def table(results: Sequence[WarmResult]) -> str:
    rows = [f"{each.state:10}{each.item.target:11}{each.item.path}  {each.detail}".rstrip() for each in results]
    totals = ", ".join(f"{count} {state}" for state, count in Counter(each.state for each in results).items())
    return "\n".join([*map(_printable, rows), totals or "no modules"])


def as_json(results: Sequence[WarmResult]) -> bytes:
    modules = [
        {
            "path": _printable(str(each.item.path)),
            "target": each.item.target,
            "state": each.state,
            "detail": each.detail,
        }
        for each in results
    ]
    return orjson.dumps({"modules": modules}, option=orjson.OPT_INDENT_2)


def save_junit(path: Path, results: Sequence[WarmResult]) -> None:
    failures = sum(each.state in BAD_STATES for each in results)
    suite = ElementTree.Element("testsuite", name="hlokiln warm", tests=str(len(results)), failures=str(failures))
    for each in results:
        name = _printable(str(each.item.path))
        case = ElementTree.SubElement(suite, "testcase", classname=each.item.target, name=name)
        if each.state in BAD_STATES:
            ElementTree.SubElement(case, "failure", message=_printable(each.detail or each.state))
    ElementTree.ElementTree(suite).write(path, encoding="utf-8", xml_declaration=True)


def _printable(text: str) -> str:
    """Escape control characters. An error can quote them from a module, and they would corrupt XML or a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
