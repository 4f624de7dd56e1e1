"""The ways to run a port: as a command, or as a function, here or in a child process."""

import contextlib
import queue
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any, NamedTuple

from opcli.checks.children import Children, ending, tail
from opcli.checks.conformance import DIRECTIONS
from opcli.checks.export import write_case
from opcli.checks.function import Failed, Function, results_of
from opcli.checks.problem import Problem
from opcli.errors import InputError
from opcli.ops.case import Tensors
from opcli.storage.arrays import Arrays
from opcli.storage.container import Container
from opcli.storage.files import Files

SERVER = """
import sys
from multiprocessing.connection import Connection
from opcli.checks.function import serve
place, descriptor = sys.argv[1:]
del sys.argv[1:]
serve(place, Connection(int(descriptor)))
"""
LEAST_LOADING = 60.0  # seconds for a function's imports, whatever the limit for a case
POLL = 0.1  # seconds


class Question(NamedTuple):
    """All that a port is told."""

    name: str
    problem: Problem
    tensors: Tensors
    grad: bool

    def arguments(self) -> tuple[Tensors, dict[str, Any], str]:
        """For a function, which may change them."""
        tensors = {name: value.copy() for name, value in self.tensors.items()}
        return tensors, self.problem.settled().attrs, DIRECTIONS[self.grad]


def _timed_out(seconds: float, stderr: str = "") -> Failed:
    return Failed("timed out", f"it gave no answer in {seconds:g} s", stderr)


class Port:
    def open(self) -> None:
        pass

    def close(self) -> None:
        pass

    def answering(self, question: Question) -> contextlib.AbstractContextManager[Container]:
        """The port's results. It raises `Failed` if there are none."""
        raise NotImplementedError


class InProcess(Port):
    """A call here cannot be stopped, so one that is over the limit fails when it returns."""

    def __init__(self, function: Function, timeout: float | None = None) -> None:
        self._function = function
        self._timeout = timeout

    @contextlib.contextmanager
    def answering(self, question: Question) -> Iterator[Container]:
        arguments = question.arguments()
        start = time.monotonic()
        results = results_of(self._function, *arguments)
        if self._timeout and time.monotonic() - start > self._timeout:
            raise _timed_out(self._timeout)
        yield Arrays(results)


class _WithChildren(Port):
    def open(self) -> None:
        self._children = Children()

    def close(self) -> None:
        self._children.close()


class Command(_WithChildren):
    def __init__(self, command: Sequence[str], timeout: float) -> None:
        for field in ("{input}", "{output}"):
            if not any(field in word for word in command):
                raise InputError(f"the command needs {field}, as in: opcli verify OP -- ./port {{input}} {{output}}")
        self._command = command
        self._timeout = timeout

    def _run(self, source: Path, direction: str) -> Path:
        """The file that the port wrote for this input."""
        output = source.with_name("output.h5")
        words = list(self._command)
        for field, value in (("{direction}", direction), ("{input}", source), ("{output}", output)):
            words = [word.replace(field, str(value)) for word in words]
        with open(source.with_name("stderr"), "w+b") as errors:
            child = self._children.start(words, errors)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(self._timeout)
            status = child.returncode
            self._children.end(child)
            said = tail(errors)
        if status is None:
            raise _timed_out(self._timeout, said)
        if status:
            raise Failed("crashed", ending(status), said)
        for path in (output, *sorted(source.parent.glob("output.*"))):  # np.savez adds an extension of its own
            if path.exists():
                return path
        raise Failed("no output", "it wrote nothing to {output}", said)

    @contextlib.contextmanager
    def answering(self, question: Question) -> Iterator[Container]:
        scratch = tempfile.TemporaryDirectory(dir=self._children.folder, ignore_cleanup_errors=True)
        with scratch as folder, Files() as files:
            write_case(source := Path(folder, "input.h5"), question.name, question.problem, question.tensors)
            path = self._run(source, DIRECTIONS[question.grad])
            try:
                yield files.file(path)
            except InputError as error:
                raise Failed("no output", str(error).replace(str(path), "its output")) from error


class _Server:
    """A child process that has loaded the function."""

    def __init__(self, children: Children, place: str, timeout: float) -> None:
        self._children = children
        self._errors = open(children.folder / f"stderr-{id(self)}", "a+b")  # noqa: SIM115 (`close` does)
        self._pipe, theirs = Pipe()
        with theirs:
            words = [sys.executable, "-X", "faulthandler", "-c", SERVER, place, str(theirs.fileno())]
            self._child = children.start(words, self._errors, pass_fds=[theirs.fileno()])
        try:
            refusal = self._receive(max(timeout, LEAST_LOADING))
        except Failed as failure:
            raise InputError(f"{place} cannot be loaded: {failure.detail}\n{failure.stderr}".strip()) from failure
        if refusal:
            self.close()
            raise refusal

    def _receive(self, seconds: float) -> Any:
        """Without an answer, the child is ended. One that has forked can die and leave its pipe open."""
        until = time.monotonic() + seconds
        with contextlib.suppress(EOFError, OSError):
            while self._child.poll() is None and time.monotonic() < until:
                if self._pipe.poll(POLL):
                    return self._pipe.recv()
            if self._pipe.poll():
                return self._pipe.recv()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(max(until - time.monotonic(), 0))
        status = self._child.returncode
        said = tail(self._errors)
        self.close()
        raise _timed_out(seconds, said) if status is None else Failed("crashed", ending(status), said)

    def call(self, question: Question, seconds: float) -> Tensors | Failed:
        self._errors.truncate(0)
        with contextlib.suppress(OSError):  # it has died, and the wait for its answer says how
            self._pipe.send(question.arguments())
        return self._receive(seconds)

    def close(self) -> None:
        self._children.end(self._child)
        self._pipe.close()
        self._errors.close()


class InChild(_WithChildren):
    """Each job has a child, which is started again only after it has died or timed out."""

    def __init__(self, place: str, timeout: float) -> None:
        self._place = place
        self._timeout = timeout
        self._idle = queue.SimpleQueue[_Server]()

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get().close()
        super().close()

    @contextlib.contextmanager
    def answering(self, question: Question) -> Iterator[Container]:
        try:
            server = self._idle.get_nowait()
        except queue.Empty:
            server = _Server(self._children, self._place, self._timeout)
        answer = server.call(question, self._timeout)
        self._idle.put(server)
        if isinstance(answer, Failed):
            raise answer
        yield Arrays(answer)
