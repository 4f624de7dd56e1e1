"""Each page's examples run and print what the page shows, and its links lead somewhere."""

import os
import re

import pytest
from examples import blocks, run_examples
from helpers import ROOT, SAMPLES

from opcli import ops

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), SAMPLES / "README.md"])


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page.read_text())], ids=lambda page: page.name)
@pytest.mark.thorough
def test_examples(page, here):
    run_examples(page.read_text())


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert os.path.exists(target), f"{page.name}: {path}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
            slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in slugs, f"{page.name}: {path}#{anchor}"


def test_every_operator_is_described():
    described = re.findall(r"^## (.*)", (ROOT / "docs" / "operators.md").read_text(), re.M)
    assert sorted(described) == [operator.name for operator in ops.operators()]
