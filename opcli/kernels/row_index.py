"""Where a table's row lies when only some of its rows are held."""

import numpy as np

from opcli.host import Array
from opcli.kernels.jit import helper


def row_index(held: Array | None, height: int) -> tuple[Array, Array, int]:
    """The arguments of `locate` for the ascending rows `held`, or for a whole table if there are none.

    Rows fall into buckets by their high bits, about one a bucket, so the index follows the rows in size.
    """
    if held is None:
        return np.empty(0, np.int64), np.empty(0, np.int64), 0
    shift = (height // (4 * len(held) + 1024)).bit_length()
    return held, np.append(0, np.bincount(held >> shift, minlength=(height >> shift) + 1).cumsum()), shift


@helper
def locate(row: int, held: Array, buckets: Array, shift: int) -> int:
    if len(buckets) == 0:
        return row
    low, high = buckets[row >> shift], buckets[(row >> shift) + 1]
    while high - low > 1:
        middle = (low + high) >> 1
        if held[middle] <= row:
            low = middle
        else:
            high = middle
    return low if low < high and held[low] == row else -1
