"""Runs a page's examples in order, and checks that they print what it shows. `...` stands for any text.

A block whose first line is a comment that names a file is saved under that name. `sh` blocks install opcli or need a
card or a store, and are not run here. After a command that ends in `# figures vary`, any figure or bar may differ.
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
from helpers import COMMAND, SAMPLES, environment

FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
FIGURES = re.compile(r"(?:\s*(?:(?<![\w.])<?\d[\d.,]*(?: m?s\b|[kMG%×])?|[█-▏]+|threads?\b|\.\.\.))+")


def run_session(text):
    for entry in re.split(r"^\$ ", text.replace("\\\n", ""), flags=re.M)[1:]:
        command, _, shown = entry.partition("\n")
        shown = FIGURES.sub("...", shown) if command.endswith("# figures vary") else shown
        path = shlex.quote(os.path.dirname(sys.executable))
        script = f'PATH={path}:$PATH; opcli() {{ {shlex.join(COMMAND)} "$@"; }}; {command}'
        done = subprocess.run(["sh", "-c", script], env=environment(COLUMNS=120), capture_output=True, text=True)
        assert done.returncode == int(command.partition("# exits with ")[2] or 0), command + done.stdout + done.stderr
        assert doctest.OutputChecker().check_output(shown or "...", done.stdout, FLAGS), f"{command}\n{done.stdout}"


def blocks(text):
    return re.findall(r"^```(python|pycon|console|c)\n(.*?)^```", text, re.M | re.S)


def run_examples(page):
    """`page` is its text."""
    if "import torch" in page and not os.environ.get("CI"):
        pytest.importorskip("torch")
    shutil.copytree(SAMPLES, "sample_data")
    names = {}
    for kind, text in blocks(page):
        if named := re.match(r"(?:#|//) (\w+\.(?:py|c))\n", text):
            Path(named[1]).write_text(text)
        elif kind == "python":
            exec(text, names)
        elif kind == "pycon":
            examples = doctest.DocTestParser().get_doctest(text, names, "example", None, 0)
            assert not doctest.DocTestRunner(optionflags=FLAGS).run(examples).failed
        else:
            run_session(text)
