"""From the classes' paths to the tree that they form."""

from opcli.kernels.primitives import Matrix

NOTHING = -(2**62)
"""A link is a node, or −1 − class for a leaf, or this."""
PARENT = 2
"""The columns of a node's links are its two children, and 2·node + bit of its parent."""


def _length(table: Matrix, code: Matrix, label: int, height: int) -> int:
    """The steps of a class's path. It is 0 if one of them is bad."""
    length = 0
    for j in range(table.shape[1]):
        node = table[label, j]
        if node >= 0:
            if j > length or node >= height or code[label, j] >> 1 != 0:
                return 0
            length += 1
    return length


def link(start: int, stop: int, table: Matrix, code: Matrix, root: int, upwards: bool, links: Matrix) -> int:
    """One item, which links all the paths. Returns the first class that does not fit, or −1."""
    for label in range(len(table)):
        length = _length(table, code, label, len(links))
        j, step = (length - 1, -1) if upwards else (0, 1)
        if length == 0 or table[label, j] != root:
            return label
        for remaining in range(length - 1, -1, -1):
            node = table[label, j] + 0
            bit = code[label, j] + 0
            j += step
            child = table[label, j] + 0 if remaining else -1 - label
            if links[node, bit] != child:
                if links[node, bit] != NOTHING or (remaining and (child == root or links[child, PARENT] != NOTHING)):
                    return label
                links[node, bit] = child
                if remaining:
                    links[child, PARENT] = 2 * node + bit
    return -1
