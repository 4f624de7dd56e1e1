"""huffman-tree on the CPU. Each join depends on the one before, so there is no GPU version.

Classes are numbered 0..C−1 and node k as C + k. An edge is 2·k + bit, for the node k above.
"""

from typing import NamedTuple

import numpy as np

from opcli.host import Array, memory
from opcli.kernels.launch import HOST, Threads
from opcli.ops.job import Block, Pass


class Tree(NamedTuple):
    edges: Array  # [2C − 1]
    depths: Array  # [2C − 1]


def join(start: int, stop: int, order: Array, counts: Array, weights: Array, edges: Array, depths: Array) -> None:
    """`counts` ascend, and so do the nodes' `weights` as they are made: the lightest tree heads one of two queues."""
    classes = len(order)
    leaf = 0
    inner = 0
    for node in range(start, stop):
        for bit in range(2):
            if leaf < classes and (inner == node or counts[leaf] <= weights[inner]):
                edges[order[leaf]] = 2 * node + bit
                weights[node] += counts[leaf]
                leaf += 1
            else:
                edges[classes + inner] = 2 * node + bit
                weights[node] += weights[inner]
                inner += 1
    for item in range(2 * stop - 1, -1, -1):  # downwards from the root, which is the last item
        depths[item] = depths[classes + (edges[item] >> 1)] + 1


def write_paths(start: int, stop: int, first: int, edges: Array, depths: Array, table: Array, code: Array) -> None:
    classes = (len(edges) + 1) // 2
    for i in range(start, stop):
        item = first + i
        for j in range(table.shape[1] - 1, -1, -1):
            if j >= depths[first + i]:
                table[i, j] = code[i, j] = -1
            else:
                table[i, j] = edges[item] >> 1
                code[i, j] = edges[item] & 1
                item = classes + table[i, j]


def build(counts: Array) -> Tree:
    classes = len(counts)
    memory.require(64 * classes, f"a tree of {classes:,} classes")
    order = np.argsort(counts, kind="stable")
    edges, depths = np.zeros((2, 2 * classes - 1), np.int64)
    ascending = counts[order]
    HOST.run(join, classes - 1, 0, order, ascending, np.zeros(classes - 1), edges, depths)
    return Tree(edges, depths)


class Forward(Pass[Threads]):
    def __call__(self, block: Block) -> None:
        args = block.rows.start, *self.job.found, block["ClassPathTable"], block["ClassPathCode"]
        self.launcher.run(write_paths, len(block.rows), 64 * self.plan["L"], *args)
