"""huffman-tree: the tree on which hierarchical-sigmoid's paths are shortest, for given class counts."""

import math
from collections.abc import Callable, Mapping

from opcli.errors import InputError
from opcli.host import Array
from opcli.ops.declare import Operator
from opcli.ops.specs import Size, Spec, Survey
from opcli.ops.tensors import Kind, Numerics, Role, Tensor


def survey(inputs: Mapping[str, Spec], read: Callable[[str], Array]) -> Survey:
    from opcli.ops.huffman_tree.cpu import build

    counts = read("Counts").ravel().astype("f8")
    if len(counts) < 2:
        raise InputError(f"Counts has {len(counts)} entries, and a tree needs at least 2 classes")
    if (bad := ~((counts >= 0) & (counts < math.inf))).any():
        raise InputError(f"Counts[{bad.argmax()}] is {counts[bad.argmax()]:g}, but a count is finite and 0 or more")
    tree = build(counts)
    return Survey({"L": Size(int(tree.depths.max()), "the longest path")}, tree)


OPERATOR = Operator(
    name="huffman-tree",
    summary="An optimal prefix code for class counts, as tables for hierarchical-sigmoid.",
    formula="""\
Node k, from 0 to C − 2, joins the two lightest trees that are left: the
lighter has the bit 0, the other 1. On ties a class goes before a node, and a
lower number before a higher. Paths run from the root, and are padded with −1.""",
    inputs=(Tensor("Counts", "C", "how often each class occurs", role=Role.WHOLE, numerics=Numerics(counts=True)),),
    outputs=(
        Tensor("ClassPathTable", "C L", "each class's nodes", Kind.INDEX),
        Tensor("ClassPathCode", "C L", "each class's bits", Kind.INDEX),
    ),
    survey=survey,
)
