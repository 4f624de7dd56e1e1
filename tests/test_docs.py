"""Each page's examples run, in order, and print what the page shows. `...` stands for any text.

A block whose first line is a comment that names a file is saved under that name. `sh` blocks install opcli or need a
card or a store, and are not run here.
"""

import doctest
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import COMMAND, ROOT, SAMPLES, environment

from opcli import ops

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), SAMPLES / "README.md"])
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def run_session(text):
    for entry in re.split(r"^\$ ", text.replace("\\\n", ""), flags=re.M)[1:]:
        command, _, shown = entry.partition("\n")
        path = shlex.quote(os.path.dirname(sys.executable))
        script = f'PATH={path}:$PATH; opcli() {{ {shlex.join(COMMAND)} "$@"; }}; {command}'
        done = subprocess.run(["sh", "-c", script], env=environment(COLUMNS=120), capture_output=True, text=True)
        assert done.returncode == int(command.partition("# exits with ")[2] or 0), command + done.stdout + done.stderr
        assert doctest.OutputChecker().check_output(shown or "...", done.stdout, FLAGS), f"{command}\n{done.stdout}"


def blocks(page):
    return re.findall(r"^```(python|pycon|console|c)\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
@pytest.mark.thorough
def test_examples(page, here):
    if "import torch" in page.read_text() and not os.environ.get("CI"):
        pytest.importorskip("torch")
    shutil.copytree(SAMPLES, "sample_data")
    names = {}
    for kind, text in blocks(page):
        if named := re.match(r"(?:#|//) (\w+\.(?:py|c))\n", text):
            Path(named[1]).write_text(text)
        elif kind == "python":
            exec(text, names)
        elif kind == "pycon":
            examples = doctest.DocTestParser().get_doctest(text, names, page.name, str(page), 0)
            assert not doctest.DocTestRunner(optionflags=FLAGS).run(examples).failed
        else:
            run_session(text)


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
