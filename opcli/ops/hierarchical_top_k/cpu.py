"""hierarchical-top-k on the CPU: a depth-first search, with the best classes so far in a heap.

A path only loses probability, so a node that is behind the k-th best class is dropped. The search follows the likeliest
few branches until it has k classes. After that it takes a vector of nodes at a time.
"""

import math
from typing import NamedTuple

import numpy as np

from opcli.kernels import LANES
from opcli.kernels.launch import Threads
from opcli.kernels.primitives import Matrix, load_whole, prefetch, present, store_whole
from opcli.kernels.signature import scratch
from opcli.kernels.tiles import four_products
from opcli.ops.hierarchical_sigmoid.paths import Model, softplus_and_loss
from opcli.ops.hierarchical_top_k.links import NOTHING, link
from opcli.ops.job import Block, Pass

Z, LOSS_OF_0, LOSS_OF_1 = range(3)
SCORED = 4  # nodes for each pass over a row of X


class Tree(NamedTuple):
    links: Matrix
    """None for the default tree."""
    root: int
    classes: int


class Entries(NamedTuple):
    """Nodes or classes, each with the loss of the path to it."""

    numbers: Matrix
    losses: Matrix


class Search(NamedTuple):
    stack: Entries
    batch: Entries
    steps: Matrix
    """For each node of the batch: Z, LOSS_OF_0 and LOSS_OF_1."""
    best: Entries
    """A heap of k classes, with the worst at its top."""


def _is_worse(loss: float, label: int, other_loss: float, other_label: int) -> bool:
    return loss > other_loss or (loss == other_loss and label > other_label)


def _replace_worst(best: Entries, size: int, loss: float, label: int) -> None:
    labels, losses = best
    at = 0
    while 2 * at + 1 < size:
        child = 2 * at + 1
        if child + 1 < size and _is_worse(losses[child + 1], labels[child + 1], losses[child], labels[child]):
            child += 1
        if not _is_worse(losses[child], labels[child], loss, label):
            break
        labels[at], losses[at] = labels[child], losses[child]
        at = child
    labels[at], losses[at] = label, loss


def _score(i: int, model: Model, nodes: Matrix, count: int, steps: Matrix) -> None:
    last = count - 1
    for at in range(0, count, SCORED):
        rows = nodes[at], nodes[min(at + 1, last)], nodes[min(at + 2, last)], nodes[min(at + 3, last)]
        steps[Z, at], steps[Z, at + 1], steps[Z, at + 2], steps[Z, at + 3] = four_products(model.x, i, model.w, rows)
    for at in range(count if present(model.bias) else 0):
        steps[Z, at] = steps[Z, at] + model.bias[nodes[at], 0]
    z = load_whole(steps, Z, 0)
    of_0, of_1 = softplus_and_loss(z, z == z)
    store_whole(steps, LOSS_OF_0, 0, of_0)
    store_whole(steps, LOSS_OF_1, 0, of_1)


def _child(tree: Tree, node: int, bit: int) -> int:
    if present(tree.links):
        return tree.links[node, bit]
    position = 2 * (node + 1) + bit
    return position - 1 if position < tree.classes else -1 - (position - tree.classes)


def _search(i: int, model: Model, tree: Tree, search: Search) -> bool:
    """Fill the heap. Returns False if a node's score is NaN."""
    stack, batch, steps, best = search
    wanted = best.numbers.shape[1]
    for at in range(wanted):
        best.numbers[at], best.losses[at] = -1, math.inf
    stack.numbers[0], stack.losses[0] = tree.root, 0.0
    height = 1
    while height:
        count = 0
        most = LANES if best.losses[0] < math.inf else SCORED
        while height and count < most:
            height -= 1
            batch.numbers[count], batch.losses[count] = stack.numbers[height], stack.losses[height]
            count += stack.losses[height] <= best.losses[0]
        _score(i, model, batch.numbers, count, steps)
        for at in range(count - 1, -1, -1):
            if math.isnan(steps[Z, at]):
                return False
            likelier = int(steps[Z, at] > 0)
            for bit in (1 - likelier, likelier):
                child = _child(tree, batch.numbers[at], bit)
                loss = batch.losses[at] + steps[LOSS_OF_0 + bit, at]
                if child >= 0:
                    prefetch(model.w, child, 0)
                    stack.numbers[height], stack.losses[height] = child, loss
                    height += loss <= best.losses[0]
                elif child != NOTHING and _is_worse(best.losses[0], best.numbers[0], loss, -1 - child):
                    _replace_worst(best, wanted, loss, -1 - child)
    return True


def top_k(start: int, stop: int, model: Model, tree: Tree, search: Search, classes: Matrix, logs: Matrix) -> int:
    best = search.best
    for at in range(LANES):
        search.steps[Z, at] = 0
    for i in range(start, stop):
        is_found = _search(i, model, tree, search)
        for size in range(classes.shape[1] - 1, -1, -1):
            classes[i, size] = best.numbers[0] if is_found else -1
            logs[i, size] = -best.losses[0] if is_found else math.nan
            _replace_worst(best, size, best.losses[size], best.numbers[size])
    return -1


def _entries(count: int) -> Entries:
    return Entries(scratch(1, count, np.int64), scratch(1, count, np.float64))


class Forward(Pass[Threads]):
    tree: Tree | None = None

    def _tree(self, block: Block) -> Tree:
        if "ClassPathTable" not in block:
            return Tree(None, 0, self.plan["C"])
        table = block["ClassPathTable"]
        first_path = table[0][table[0] >= 0]
        upwards = len(first_path) > 0 and bool((table[:, 0] != table[0, 0]).any())
        root = int(first_path[-1 if upwards else 0]) if len(first_path) else -1
        links = np.full((self.plan["R"], 3), NOTHING)
        self.launcher.run(link, 1, 0, table, block["ClassPathCode"], root, upwards, links)
        return Tree(links, root, self.plan["C"])

    def __call__(self, block: Block) -> None:
        plan = self.plan
        self.tree = self.tree or self._tree(block)
        model = Model(block["X"], block["W"], block.get("Bias"), False)
        # The stack holds the children of at most one batch for each depth.
        stack = _entries(2 * LANES * (plan["L"] + 1))
        search = Search(stack, _entries(LANES), scratch(3, LANES, plan.dtype), _entries(plan["k"]))
        cost = 4 * (plan["L"] + plan["k"]) * (256 + plan["D"] * plan.dtype.itemsize)
        self.launcher.run(
            top_k, len(block.rows), cost, model, self.tree, search, block["Classes"], block["LogProbabilities"]
        )
