"""Reads a pickle without importing or calling anything that it names.

This is a machine of its own for the opcodes that checkpoints use. A name is looked up in a given table of stand-ins,
and what the machine builds is plain: numbers, text, tuples, lists, dictionaries with text keys, and `Span`s. Long bytes
stay in the file, so an array inside a pickle can be mapped.
"""

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from opcli.storage.raw import Bytes

BUDGET = 256 << 20  # bytes of memory that a pickle's objects may take, as the machine estimates it
OPCODE_COST = 64  # bytes
ITEM_COST = 512  # bytes
HOLDERS = tuple, list, dict
LONGEST_TEXT = 64 << 10  # bytes; longer text is left in the file
LONGEST_NAME = 256  # bytes
LONGEST_NUMBER = 128  # bytes
BUFFER = 64 << 10  # bytes


class ForeignName(Exception):
    """The pickle names something that has no stand-in."""


class TooLarge(Exception):
    """The pickle is beyond a limit."""


@dataclass(frozen=True)
class Span:
    """Bytes or text that lie in the file."""

    data: Bytes
    offset: int
    size: int
    is_text: bool = False

    def head(self, size: int) -> bytes:
        return self.data.view(self.offset, min(size, self.size)).tobytes()


@dataclass(frozen=True)
class Name:
    """What stands for a name in a pickle. Without `build`, it is only a mark."""

    text: str
    build: Callable[..., Any] | None = None


class Stateful:
    """A stand-in that a pickle completes after it has made it."""

    def set_state(self, state: Any) -> None:
        raise NotImplementedError


def text_of(value: Any) -> Any:
    """Short bytes as text, since Python 2 wrote its text as bytes. Anything else is returned as it is."""
    is_short = isinstance(value, Span) and value.size <= LONGEST_NAME
    return value.head(LONGEST_NAME).decode(errors="replace") if is_short else value


def key_of(key: Any) -> str:
    """Keys become text at once, so nothing that a file has built is ever hashed."""
    if type(key) is str:
        return key
    parts = [text_of(part) for part in (key if type(key) is tuple and len(key) <= 8 else [key])]
    if not all(part is None or isinstance(part, str | int | float) for part in parts):
        raise ValueError("a dictionary has a key that is neither text nor a number")
    if len(name := ",".join(map(str, parts))) > LONGEST_NAME:
        raise TooLarge(f"it has a key of {len(name):,} characters")
    return name


NUMBERS = {b"K": "<B", b"M": "<H", b"J": "<i", b"G": ">d"}
CONSTANTS = {b"N": None, b"\x88": True, b"\x89": False, b")": ()}
EMPTY: dict[bytes, Callable[[], Any]] = {b"}": dict, b"]": list, b"\x8f": list}  # a set is kept as a list
TUPLES = {b"\x85": 1, b"\x86": 2, b"\x87": 3}
# For each of these opcodes, the bytes of the length or of the number that follows it.
TEXTS = {b"\x8c": 1, b"X": 4, b"\x8d": 8}
BYTES = {b"C": 1, b"B": 4, b"\x8e": 8, b"\x96": 8, b"U": 1, b"T": 4}
LONGS = {b"\x8a": 1, b"\x8b": 4}
PUTS = {b"q": 1, b"r": 4}
GETS = {b"h": 1, b"j": 4}
IGNORED = {b"\x80": 1, b"\x95": 8}  # the protocol, and the size of a frame


class Machine:
    def __init__(self, data: Bytes, names: Mapping[str, Name], persistent: Callable[[Any], Any]) -> None:
        """`persistent` gives the object for a persistent id."""
        self.position = 0
        self._data = data
        self._names = names
        self._persistent = persistent
        self._budget = BUDGET
        self._buffer = b""
        self._buffer_start = 0
        self._stack: list[Any] = []
        self._outer: list[list[Any]] = []
        """The stack before each mark."""
        self._memo: dict[int, Any] = {}

    def _spend(self, size: int) -> None:
        self._budget -= size
        if self._budget < 0:
            raise TooLarge("it holds more Python objects than opcli reads. Save long lists as tensors")

    def _skip(self, size: int) -> int:
        """Returns where the skipped bytes begin."""
        if self.position + size > self._data.size:
            raise ValueError("its pickle ends early")
        self.position += size
        return self.position - size

    def _take(self, size: int) -> bytes:
        start = self._skip(size)
        if self.position > self._buffer_start + len(self._buffer):
            self._buffer = self._data.view(start, min(max(size, BUFFER), self._data.size - start)).tobytes()
            self._buffer_start = start
        return self._buffer[start - self._buffer_start : self.position - self._buffer_start]

    def _count(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def _line(self) -> str:
        line = b""
        while (byte := self._take(1)) != b"\n":
            line += byte
            if len(line) > LONGEST_NAME:
                raise ValueError("its pickle has a line without an end")
        self._spend(OPCODE_COST * len(line))
        return line.decode(errors="replace")

    def _text(self, size: int) -> str | Span:
        if size > LONGEST_TEXT:
            return Span(self._data, self._skip(size), size, is_text=True)
        self._spend(4 * size)
        return self._take(size).decode(errors="surrogatepass")

    def _named(self, module: Any, member: Any) -> Name:
        if not (isinstance(module, str) and isinstance(member, str)):
            raise ValueError("its pickle has a name that is not text")
        name = f"{module}.{member}"
        if name not in self._names:
            raise ForeignName(name[:LONGEST_NAME])
        return self._names[name]

    def _since_mark(self) -> list[Any]:
        items = self._stack
        self._stack = self._outer.pop()
        return items

    def _set_items(self, items: list[Any]) -> None:
        target = self._stack[-1]
        if type(target) is not dict or len(items) % 2:
            raise ValueError("its pickle sets items of something that is no dictionary")
        for key, value in zip(map(key_of, items[::2]), items[1::2], strict=True):
            self._spend(len(key))
            if key in target:
                raise ValueError(f"a dictionary has two keys that both read as {key}")
            target[key] = value

    def _append(self, items: list[Any]) -> None:
        if type(self._stack[-1]) is not list:
            raise ValueError("its pickle appends to something that is no list")
        self._stack[-1] += items

    def _reduce(self, arguments: Any, name: Any) -> Any:
        if not isinstance(name, Name) or type(arguments) is not tuple:
            raise ValueError("its pickle calls something that is no function")
        if name.build is None:
            raise ForeignName(name.text)
        for each in (arguments, *arguments):  # a stand-in may copy them
            self._spend(len(each) * (OPCODE_COST if type(each) is tuple else ITEM_COST) if type(each) in HOLDERS else 0)
        try:
            return name.build(*arguments)
        except TypeError as error:
            raise ValueError(f"its pickle calls {name.text} with the wrong arguments") from error

    def _build(self, state: Any) -> None:
        """The state of anything else, such as the `_metadata` of a state dict, holds no data."""
        if isinstance(self._stack[-1], Stateful):
            self._stack[-1].set_state(state)

    def _value(self, code: bytes) -> Any:
        """The value that an opcode pushes."""
        pop = self._stack.pop
        if code in GETS:
            return self._memo[self._count(GETS[code])]
        if code in NUMBERS:
            return struct.unpack(NUMBERS[code], self._take(struct.calcsize(NUMBERS[code])))[0]
        if code in CONSTANTS:
            return CONSTANTS[code]
        if code in TEXTS:
            return self._text(self._count(TEXTS[code]))
        if code in TUPLES:
            return tuple(reversed([pop() for _ in range(TUPLES[code])]))
        if code in (b"t", b"\x91"):  # a tuple, or a frozen set
            return tuple(self._since_mark())
        if code == b"R":
            return self._reduce(pop(), pop())
        if code in EMPTY:
            return EMPTY[code]()
        if code in BYTES:
            size = self._count(BYTES[code])
            self._spend(OPCODE_COST)
            return Span(self._data, self._skip(size), size)
        if code in LONGS:
            if (size := self._count(LONGS[code])) > LONGEST_NUMBER:
                raise TooLarge(f"it holds a number of {size:,} bytes")
            self._spend(size)
            return int.from_bytes(self._take(size), "little", signed=True)
        if code == b"I":  # Python 2 wrote its integers of 64 bits as text
            return int(self._line())
        if code == b"c":
            return self._named(self._line(), self._line())
        if code == b"\x93":
            member = pop()
            return self._named(pop(), member)
        if code == b"Q":
            return self._persistent(pop())
        raise ValueError(f"its pickle has the opcode {code!r}, which no checkpoint uses")

    def _step(self, code: bytes) -> None:
        if code in PUTS:
            self._memo[self._count(PUTS[code])] = self._stack[-1]
        elif code == b"\x94":
            self._memo[len(self._memo)] = self._stack[-1]
        elif code == b"(":
            self._outer.append(self._stack)
            self._stack = []
        elif code in (b"u", b"s"):
            self._set_items(self._since_mark() if code == b"u" else [self._stack.pop(-2), self._stack.pop()])
        elif code in (b"e", b"\x90", b"a"):
            self._append([self._stack.pop()] if code == b"a" else self._since_mark())
        elif code == b"b":
            self._build(self._stack.pop())
        elif code in IGNORED:
            self._skip(IGNORED[code])
        elif code == b"\x81":  # an instance of a class, which no stand-in is
            raise ForeignName(getattr(self._stack[-2], "text", "a class"))
        else:
            value = self._value(code)
            self._stack.append(value)

    def load(self) -> Any:
        """The next pickle's object."""
        self._stack.clear()
        self._outer.clear()
        self._memo.clear()
        try:
            while (code := self._take(1)) != b".":
                self._spend(OPCODE_COST)
                self._step(code)
            return self._stack.pop()
        except LookupError as error:
            raise ValueError("its pickle refers to something that is not there") from error
