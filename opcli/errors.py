"""What bad input raises."""


class InputError(ValueError):
    """The input cannot be evaluated. The message names the cause and, where there is one, the fix."""


class Damaged(InputError):
    """A file's bytes break the rules of its format."""


class NotNumbers(InputError):
    """A member is whole, but is not a tensor of real numbers."""

    def __init__(self, message: str, text: bool = False) -> None:
        super().__init__(message)
        self.text = text
        """It holds no numbers at all, so a check loses nothing by passing over it."""


class MissingAttribute(InputError):
    """The tensors fit as far as they were checked, and an attribute without a default is not given."""

    def __init__(self, message: object, name: str = "") -> None:
        super().__init__(str(message))
        self.name = name


class UnusedWarning(UserWarning):
    """A tensor that was given takes no part in the result."""


class UnknownFormat(InputError):
    """A file is in no format that opcli reads."""

    def __init__(self, message: str, may_hold_tensors: bool = False) -> None:
        super().__init__(message)
        self.may_hold_tensors = may_hold_tensors
