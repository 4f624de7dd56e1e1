"""The operations that kernels may use besides arithmetic. These are declarations: each device supplies the bodies.

Reading an array, as `x[i, j]` or with a load, widens float16 and bfloat16 to float32, and writing one rounds. Nothing
checks bounds, and a negative index does not wrap around. `x[i]` counts through all the entries, row by row. A scalar
beside a vector takes the vector's type.
"""

from typing import Any, TypeAlias

Matrix: TypeAlias = Any
"""An array as a kernel sees it."""
Vector: TypeAlias = Any


def present(array: Matrix) -> Any:
    """Whether an optional array is given. It is known at compile time, so the other branch costs nothing."""


def type_of(array: Matrix) -> Any:
    """The type in which the array's entries are computed. `type_of(x)(0)` keeps float64 out of a float32 kernel."""


def as_row(array: Matrix) -> Any:
    """All the entries of an array as one row."""


def as_bits(array: Matrix) -> Any:
    """The same memory as integers of the same size, so that a copy converts nothing. CPU only."""


# Vectors. `for column in range(0, width, LANES)` with `load` and `store` serves every width. A GPU launch chooses
# lanes that divide the width.


def load(array: Matrix, row: int, column: int, fill: Any = 0) -> Vector:
    """`array[row, column:column + LANES]`, with `fill` past the end of the row."""


def load_whole(array: Matrix, row: int, column: int) -> Vector:
    """As `load`, for a vector that is known to lie inside the array."""


def load_at(array: Matrix, row: int, columns: Matrix, first: int) -> Vector:
    """The entries of a row in the columns `columns[first:first + LANES]`. CPU only."""


def store(array: Matrix, row: int, column: int, value: Any) -> None:
    """`array[row, column:column + LANES] = value`, rounded to the array's type, up to the end of the row."""


def store_whole(array: Matrix, row: int, column: int, value: Any) -> None:
    """As `store`, for a vector that is known to lie inside the array."""


def store_over(array: Matrix, row: int, column: int, value: Any, stop: int) -> None:
    """As `store`, where all that follows up to the row `stop` is yet to be written, and so may be overwritten.

    Stopping at the end of a row takes a masked store, which costs tens of cycles on many processors.
    """


def store_first(array: Matrix, row: int, column: int, value: Any, count: int) -> None:
    """As `store_whole`, for the first `count` lanes at most. They may pass the end of the row. CPU only."""


def load_strip(array: Matrix, row: int, column: int) -> Vector:
    """As `load`, in a CPU launch with the lanes of `strip_lanes`, and with no test of where the row ends.

    What would pass that end moves back, so it repeats some columns. If the row is under 16 wide, the further lanes
    hold anything.
    """


def add_strip(array: Matrix, row: int, column: int, weight: Any, sums: Vector) -> Vector:
    """`fma(load_strip(array, row, column), weight, sums)`, a part at a time, so that only the sums take registers."""


def store_strip(array: Matrix, row: int, column: int, value: Any, stop: int) -> None:
    """As `store_over`, to the places that `load_strip` reads."""


def stream(array: Matrix, row: int, column: int, value: Any) -> None:
    """As `store_whole`, past the cache, so that the line is not read first. It begins at `until_aligned`."""


def until_aligned(array: Matrix, row: int, column: int) -> Any:
    """The number of entries from `array[row, column]` to the next multiple of 64 bytes."""


def prefetch(array: Matrix, row: int, column: int) -> None:
    """Start to fetch an entry. Any position is harmless, also one outside the array."""


def prefetch_vector(array: Matrix, row: int, column: int) -> None:
    """As `prefetch`, for a vector."""


def prefetch_strip(array: Matrix, row: int, column: int) -> None:
    """As `prefetch`, for every cache line that `load_strip` reads."""


def cast(value: Any, like: Any) -> Vector:
    """A scalar or vector as a vector of an array's computed type; or a vector in a type such as np.float64."""


def for_sums(values: Vector) -> Vector:
    """In the type in which a thread adds up its share of a row.

    The CPU's one thread has all of it, and takes float64. A GPU's has little, and most cards are slow in float64.
    """


def positions(like: Matrix) -> Vector:
    """0, 1, ... LANES − 1, as int32."""


def lane(vector: Vector, position: int) -> Any:
    """One entry."""


def where(mask: Vector, yes: Any, no: Any) -> Vector:
    """Each lane from `yes` or from `no`, of which at least one is a vector."""


def fma(a: Any, b: Any, c: Vector) -> Vector:
    """`a * b + c`, in the type of `c`, and fused where the machine can."""


def add_pair_products(pairs: Vector, pair: int, sums: Vector) -> Vector:
    """`sums` plus the dot product of each lane's two bfloat16 with those of `pair`. It needs AVX512-BF16."""


def any_of(mask: Vector) -> Any:
    """Whether a lane is true."""


def count_of(mask: Vector) -> Any:
    """The number of true lanes. CPU only."""


def first_of(mask: Vector) -> Any:
    """The first true lane, or 64. CPU only."""


def last_of(mask: Vector) -> Any:
    """The last true lane, or −1. CPU only."""


def sum_of_parts(vector: Vector) -> Vector:
    """A strip, folded into one vector of the usual length. CPU only."""


def rotated(vector: Vector, position: int) -> Vector:
    """The lanes from `position` on, and then the first ones. CPU only."""


def hidden(value: int) -> Any:
    """`value`, where the compiler cannot see it. A loop whose counter passes through here is not unrolled."""


def total(vector: Vector) -> Any:
    """The sum of the lanes."""


def totals(a: Vector, b: Vector, c: Vector, d: Vector) -> Any:
    """The `total` of four vectors as a tuple, in under half the instructions of four calls. CPU only."""


def largest(vector: Vector) -> Any:
    """The largest lane of a vector that holds no NaN."""


def exp_nonpositive(x: Vector) -> Vector:
    """exp(x) for x ≤ 0 or NaN. Results below the smallest normal number may be 0."""


def exp_moderate(x: Vector) -> Vector:
    """As `exp_nonpositive`, for x ≤ 80. CPU only."""


def log(x: Vector) -> Vector:
    """The natural logarithm."""


def log1p(x: Vector) -> Vector:
    """log(1 + x) for finite x."""


def log1p_unit(x: Vector) -> Vector:
    """log(1 + x) for x in [−1/2, 1] or NaN."""


def expm1_nonpositive(x: Vector) -> Vector:
    """exp(x) − 1 for x ≤ 0 or NaN."""


def copy_strided(to: int, to_step: int, source: int, source_step: int, size: int, count: int) -> None:
    """Copy `count` runs of `size` bytes between two addresses. CPU only."""


def transpose(to: int, to_step: int, sources: Matrix, offset: int, like: Matrix) -> None:
    """Copy LANES × LANES entries of the type of `like`. Column k lies at `sources[k] + offset`. CPU only."""


def turn_square(source: Matrix, row: int, column: int, to: Matrix, to_row: int, to_column: int) -> None:
    """Copy 16 × 16 entries, with the rows as columns. CPU only."""


# Teams. On a GPU, a team of threads runs each item together. On the CPU a team is one thread.


def team() -> Any:
    """The threads in the team."""


def rank() -> Any:
    """This thread's number in its team."""


def exchange(value: Any, partner: int) -> Any:
    """The scalar that the thread of rank `partner` passes. The whole team, a power of two, must call it."""


def team_barrier() -> None:
    """Wait for the team, after which its threads see each other's writes."""


def matching(value: int) -> Any:
    """A bit for each rank that passes the same integer, in a team of a whole warp. GPU only."""


def popcount(bits: int) -> Any:
    """The number of bits that are set among the low 32. GPU only."""


def set_bit(words: Matrix, position: int) -> None:
    """Set a bit of a vector of int32, in which other threads set bits too. GPU only."""


def atomic_add(array: Matrix, row: int, column: int, value: Any) -> Any:
    """Add to an entry that other threads add to, and return what it held. On the CPU it is an int64."""


# What the CPU's threads share a kernel with: see `crew.py`. Atomic steps are sequentially consistent.


def atomic_read(array: Matrix, row: int, column: int) -> Any:
    """An int64 that other threads change."""


def compare_and_swap(array: Matrix, row: int, column: int, old: int, new: int) -> Any:
    """Write `new` if the entry holds `old`, and return whether it did."""


def nanoseconds() -> Any:
    """The time on a clock that never goes back."""


def yield_core() -> None:
    """Let any other thread run that waits for this core."""


def acquire(lock: int) -> None:
    """Sleep until the lock at this address is free, and take it."""


def release(lock: int) -> None:
    """Free a lock, whichever thread took it."""


def run_parcel(parcel: Matrix, start: int, stop: int) -> Any:
    """Run a range of the kernel that `native.call` has packed, and return what that call would."""
