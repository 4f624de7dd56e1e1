"""Prints a pin at the declared floor of each dependency, and of those of these extras. Usage: floors.py EXTRA..."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
extras = (requirement for extra in sys.argv[1:] for requirement in project["optional-dependencies"][extra])
for requirement in (*project["dependencies"], *extras):
    assert ">=" in requirement, f"{requirement} declares no floor"
    print(requirement.replace(">=", "=="))
