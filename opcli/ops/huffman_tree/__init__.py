"""huffman-tree: the tree on which hierarchical-sigmoid's paths are shortest, for given class counts."""

import math
from typing import TYPE_CHECKING

from opcli.ops.declare import Kind, Operator, Role, Tensor
from opcli.ops.job import Block, Job, refuse_first

if TYPE_CHECKING:
    from opcli.ops.huffman_tree.cpu import Tree


def tree(job: Job) -> "Tree":
    def checked_and_built() -> "Tree":
        block = Block(range(job["C"]), tensors={"Counts": (counts := job.read("Counts"))})
        refuse_first(
            job, block, "Counts", ~((counts >= 0) & (counts < math.inf)), ", but a count is finite and 0 or more"
        )
        with job.clock.phase("compile"):
            from opcli.ops.huffman_tree.cpu import build
        with job.clock.phase("kernel"):
            return build(counts[:, 0], job.clock)

    return job.once("tree", checked_and_built)


def plan(job: Job) -> None:
    if job["C"] < 2:
        raise job.refusal(f"Counts has {job['C']} entries, and a tree needs at least 2 classes")
    job.fix("L", tree(job).depth, "the longest path")


OPERATOR = Operator(
    name="huffman-tree",
    summary="An optimal prefix code for class counts, as tables for hierarchical-sigmoid.",
    formula="""\
Node k, from 0 to C − 2, joins the two lightest trees that are left: the
lighter has the bit 0, the other 1. On ties a class goes before a node, and a
lower number before a higher. Paths run from the root, and are padded with −1.""",
    inputs=(Tensor("Counts", "C", "how often each class occurs", role=Role.WHOLE),),
    outputs=(
        Tensor("ClassPathTable", "C L", "each class's nodes", Kind.INDEX),
        Tensor("ClassPathCode", "C L", "each class's bits", Kind.INDEX),
    ),
    plan=plan,
)
