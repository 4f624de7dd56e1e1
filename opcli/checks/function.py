"""A port that is a Python function. As a program, this module serves one to its parent."""

import importlib.util
import sys
import traceback
from collections.abc import Callable, Mapping
from importlib.machinery import SourceFileLoader
from multiprocessing.connection import Connection
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from opcli.checks.children import last_lines
from opcli.errors import InputError
from opcli.host import Array

Function: TypeAlias = Callable[[dict[str, Any], dict[str, Any], str], Mapping[str, Any]]
"""From the tensors, the attributes and the direction, the results."""
MODULE = "opcli_port"


class Failed(Exception):
    """The port gave no result."""

    def __init__(self, status: str, detail: str, stderr: str = "") -> None:
        super().__init__(status, detail, stderr)
        self.status = status
        self.detail = detail
        self.stderr = stderr


def _in_words(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]


def load(place: str) -> Function:
    """FILE:NAME. As for a script, the file's folder comes first for its imports."""
    file, _, name = place.rpartition(":")
    if not file or not Path(file).is_file():
        raise InputError(f"there is no file {file}" if file else f"{place}: name a function as FILE:NAME")
    spec = importlib.util.spec_from_file_location(MODULE, file, loader=SourceFileLoader(MODULE, file))
    assert spec and spec.loader
    sys.path.insert(0, str(Path(file).resolve().parent))
    sys.modules[MODULE] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        function = attrgetter(name)(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"{place} cannot be loaded: {_in_words(error)}") from error
    if not callable(function):
        raise InputError(f"{place} is no function")
    return function


def _as_array(name: str, value: Any) -> Array:
    """A framework's tensor may lie on its device, and have a history."""
    if type(value).__module__.partition(".")[0] == "torch":
        value = value.detach().to_dense().cpu()
        return (value.float() if value.is_floating_point() and value.element_size() < 4 else value).numpy()
    if (array := np.asarray(value)).dtype.hasobject:
        raise TypeError(f"{name} is a {type(value).__name__}, not an array")
    return array


def results_of(function: Function, tensors: dict[str, Any], attrs: dict[str, Any], direction: str) -> dict[str, Array]:
    try:
        results = function(tensors, attrs, direction)
        if isinstance(results, Mapping):
            return {str(name): _as_array(name, value) for name, value in results.items() if value is not None}
    except (Exception, SystemExit) as error:
        raise Failed("crashed", _in_words(error), last_lines(traceback.format_exc())) from error
    raise Failed("no output", f"it returned a {type(results).__name__}, not a mapping from names to arrays")


def serve(place: str, parent: Connection) -> None:
    """It answers with None once the function is loaded, and then with each call's results; or with the error."""
    try:
        function = load(place)
    except InputError as error:
        return parent.send(error)
    parent.send(None)
    while True:
        try:
            parent.send(results_of(function, *parent.recv()))
        except Failed as failure:
            parent.send(failure)
