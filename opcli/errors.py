"""What bad input raises. An error carries its fix as data, which each interface puts into its own words."""

from typing import NamedTuple, TypeAlias


class Option(NamedTuple):
    """An option or an attribute that a message names, perhaps with a value."""

    name: str
    value: object = None

    @property
    def flag(self) -> str:
        name = self.name.replace("_", "-")
        if self.value is None or isinstance(self.value, bool):
            return f"--no-{name}" if self.value is False else f"--{name}"
        values = self.value if isinstance(self.value, list) else [self.value]
        return " ".join(f"--{name} {value}" for value in values)

    @property
    def argument(self) -> str:
        return self.name if self.value is None else f"{self.name}={self.value!r}"


class Either(NamedTuple):
    """Words that differ between the command line and Python."""

    flag: str
    argument: str = ""


Words: TypeAlias = str | Option | Either


def ignoring(*names: str) -> Option:
    return Option("ignore", list(names))


class InputError(ValueError):
    """The input cannot be evaluated. The message names the cause and, where there is one, the fix."""

    def __init__(self, *words: Words) -> None:
        super().__init__()
        self.words: tuple[Words, ...] = ()
        self.prefix(*words)

    def prefix(self, *words: Words) -> None:
        self.words = (*words, *self.words)
        self.args = ("".join(each if isinstance(each, str) else each.argument for each in self.words),)

    def for_command_line(self) -> str:
        return "".join(each if isinstance(each, str) else each.flag for each in self.words)


class Damaged(InputError):
    """A file's bytes break the rules of its format."""


class NotNumbers(InputError):
    """A member is whole, but is not a tensor of real numbers."""

    def __init__(self, message: str, text: bool = False) -> None:
        super().__init__(message)
        self.text = text
        """Whether it holds no numbers at all, so that a check loses nothing by passing over it."""


class MissingAttribute(InputError):
    """The tensors fit as far as they were checked, and an attribute without a default is not given."""

    def __init__(self, *words: Words, name: str = "") -> None:
        super().__init__(*words)
        self.name = name


class UnknownFormat(InputError):
    """A file is in no format that opcli reads."""

    def __init__(self, message: str, may_hold_tensors: bool = False) -> None:
        super().__init__(message)
        self.may_hold_tensors = may_hold_tensors


class UnusedWarning(UserWarning):
    """A tensor that was given takes no part in the result."""

    @classmethod
    def of(cls, names: list[str]) -> "UnusedWarning":
        return cls(f"opcli.run() does not use {', '.join(names)}")
