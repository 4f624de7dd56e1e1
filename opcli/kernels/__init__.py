"""What the operators' kernels are built from: the compiler's front end, vectors and shared primitives."""

HUGE = 1e20  # stands in for an infinity, as in Paddle's TolerableValue


class Fault(Exception):
    """A kernel met input that it must not use. The engine works out what to tell the user."""

    def __init__(self, item: int) -> None:
        super().__init__(f"a kernel refused item {item}")
        self.item = item
