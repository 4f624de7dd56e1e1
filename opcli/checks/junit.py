"""A JUnit XML report."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from xml.etree import ElementTree

from opcli.storage.atomic import write_bytes


def write_junit(path: Path, title: str, suites: Mapping[str, Sequence[tuple[str, str]]]) -> None:
    """Each test is its name and its failure, which is empty if it passed."""

    def element(parent: ElementTree.Element, tag: str, **fields: object) -> ElementTree.Element:
        texts = {key: "".join(c if c.isprintable() else "?" for c in str(value)) for key, value in fields.items()}
        return ElementTree.SubElement(parent, tag, texts)  # XML cannot hold control characters

    root = ElementTree.Element("testsuites", name=title)
    for name, tests in suites.items():
        suite = element(
            root, "testsuite", name=name, tests=len(tests), failures=sum(bool(failure) for _, failure in tests)
        )
        for test, failure in tests:
            case = element(suite, "testcase", classname=name, name=test)
            if failure:
                element(case, "failure", message=failure)
    write_bytes(path, ElementTree.tostring(root, "utf-8", xml_declaration=True))
