"""huffman-tree with a plain heap."""

import heapq

import numpy as np

from opcli.ops.case import Attrs, Tensors


def forward(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    classes = len(t["Counts"])
    heap = sorted((float(count), item) for item, count in enumerate(t["Counts"]))
    children = list[tuple[int, int]]()
    while len(heap) > 1:
        (lighter, zero), (heavier, one) = heapq.heappop(heap), heapq.heappop(heap)
        heapq.heappush(heap, (lighter + heavier, classes + len(children)))
        children.append((zero, one))
    paths: dict[int, list[tuple[int, int]]] = {2 * classes - 2: []}
    for node, pair in reversed(list(enumerate(children))):
        above = paths.pop(classes + node)
        paths |= {child: [*above, (node, bit)] for bit, child in enumerate(pair)}
    steps = np.full((classes, max(map(len, paths.values())), 2), -1)
    for item, path in paths.items():
        steps[item, : len(path)] = path
    return {"ClassPathTable": steps[:, :, 0].copy(), "ClassPathCode": steps[:, :, 1].copy()}
