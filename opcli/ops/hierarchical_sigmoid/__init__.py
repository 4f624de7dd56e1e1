"""hierarchical-sigmoid: the loss of a class as a path of binary decisions through a tree."""

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from opcli.errors import InputError, Option, ignoring
from opcli.host import Array, distinct
from opcli.ops.attributes import Attribute
from opcli.ops.declare import PREFETCH, SPARSE, Changes, Operator, required
from opcli.ops.job import Block, Job, counted, entry, refuse_first
from opcli.ops.losses import CLASS_BIAS, CLASS_ROWS, FEATURES, LABEL, as_loss
from opcli.ops.plan import Plan
from opcli.ops.specs import Inferred, Size, Specs
from opcli.ops.tensors import Bounds, Kind, Numerics, Role, Table, Tensor

CLIP = 40.0
DRIFT = 1e-3  # how far a stored PreOut may lie from the fresh one, relative to 1 + softplus(z)
CLASS = replace(LABEL, help="the class; not needed with PathTable", bounds=LABEL.bounds._replace(below="C"))
NODES = Bounds("R", padded=True)
BY_ROW = (
    Tensor("PathTable", "N L", "each row's nodes, then −1", Kind.INDEX, optional=True, bounds=NODES, target=True),
    Tensor("PathCode", "N L", "each row's bits", Kind.INDEX, optional=True, target=True),
)
BY_CLASS = (
    Tensor("ClassPathTable", "C L", "each class's nodes", Kind.INDEX, Role.WHOLE, optional=True, bounds=NODES),
    Tensor("ClassPathCode", "C L", "each class's bits", Kind.INDEX, Role.WHOLE, optional=True),
)
NUM_CLASSES = Attribute("num_classes", int, None, "The number of classes of the default tree.")
TRAINER = Attribute("trainer_id", int, None, "Paddle's. It changes nothing.")
PRE_OUT = Tensor("PreOut", "N L", "softplus(z) at each step", numerics=Numerics(cancels=False))


def tree(names: Container[str]) -> tuple[Tensor, ...]:
    """A custom tree's nodes and bits, or nothing for the default tree."""
    return next((pair for pair in (BY_ROW, BY_CLASS) if pair[0].name in names or pair[1].name in names), ())


def select(names: frozenset[str], attrs: Mapping[str, Any], given: frozenset[str]) -> Changes:
    if tree(names) is not BY_ROW:
        return required(*tree(names))
    if any(tensor.name in names for tensor in BY_CLASS):
        problem = "there are two trees, PathTable and ClassPathTable. Leave one out, as with "
        raise InputError(problem, ignoring("PathTable", "PathCode"))
    label = replace(CLASS, optional=True, bounds=Bounds())  # it only says which rows count
    return required(*BY_ROW) | {"Label": label}


def default_tree(specs: Specs) -> dict[str, Size]:
    """Its classes C, and its longest path L."""
    most = specs["R"] + 1
    classes = specs.attribute("num_classes", most, f" if all {specs['R']} rows of W are nodes of the default tree")
    if not 2 <= classes <= most:
        raise InputError(
            f"num_classes is {classes}, but the default tree over the {specs['R']} rows of W has 2 to {most} "
            "classes. Correct ",
            Option("num_classes"),
        )
    depth = Size((classes - 1).bit_length(), f"the longest path among {classes} classes")
    return {"C": Size(classes, "num_classes"), "L": depth}


def trusts_pre_out(job: Specs | Plan) -> bool:
    """Paddle's gradient reads PreOut and no Bias, so without one, z cannot be computed afresh."""
    return job.compat and PRE_OUT.name in job and "Bias" not in job


def infer(specs: Specs) -> Inferred:
    sizes = {} if tree(specs.inputs) else default_tree(specs)
    depth = (sizes or specs.sizes)["L"].value
    return Inferred(sizes, scratch=17 * depth, on_request=("Bias@GRAD",) if trusts_pre_out(specs) else ())


def _nodes(job: Job, block: Block, labels: Array) -> Array:
    if "ClassPathTable" in block:
        return block["ClassPathTable"][labels]
    return ((labels[:, None] + job.plan["C"]) >> np.arange(1, job.plan["L"] + 1)) - 1


def table_rows(job: Job, block: Block) -> Array:
    live = counted(block)[:, 0]
    return block["PathTable"][live] if "PathTable" in block else _nodes(job, block, distinct(block["Label"][live]))


def refuse_bad_steps(job: Job, block: Block, pair: tuple[Tensor, ...]) -> None:
    table, code = (tensor.name for tensor in pair)
    nodes = np.where(counted(block), block[table], -1) if pair is BY_ROW else block[table]
    stray = np.logical_or.accumulate(nodes < 0, 1) & (nodes >= 0)
    refuse_first(job, block, table, stray, ", after a negative node has ended the path")
    refuse_first(job, block, code, (nodes >= 0) & (block[code] != 0) & (block[code] != 1), ", but a bit is 0 or 1")


def explain(job: Job, block: Block, row: int) -> None:
    if pair := tree(block):
        refuse_bad_steps(job, block, pair)
    if trusts_pre_out(job.plan):
        refuse_first(job, block, "PreOut", (block["PreOut"] < 0) & counted(block), ", but a softplus is never below 0")
    nodes = block["PathTable"][row] if pair is BY_ROW else _nodes(job, block, block["Label"][row])[0]
    nodes = nodes[nodes >= 0]
    slots = np.searchsorted(job.table_rows["W"], nodes) if "W" in job.table_rows else nodes
    z = block["W"][slots].astype("f8") @ block["X"][row].astype("f8") + (
        block["Bias"][slots, 0] if "Bias" in block else 0
    )
    fresh = np.logaddexp(0, z.clip(-CLIP, CLIP))
    gap = np.abs(block["PreOut"][row, : len(z)].astype("f8") - fresh) / (1 + fresh)
    step = int(np.where(np.isnan(fresh), 0, gap).argmax())
    cause = "W, Bias or the tree differs" if "Bias" in block else "the dump has lost its Bias, or W or the tree differs"
    raise InputError(
        f"{entry(job, block, 'PreOut', row, step)}, but the inputs give {fresh[step]:.6g}: {cause} from the "
        "forward pass. Supply the right tensors, or give ",
        ignoring("PreOut"),
    )


OPERATOR = as_loss(
    Operator(
        name="hierarchical-sigmoid",
        aliases=("hsigmoid",),
        summary="The loss of each row's class along its path through a binary tree.",
        formula="""\
z      = clip(W[node]·X[i] + Bias[node], −40, 40)   at each step of the path
PreOut = softplus(z)
Out    = Σ softplus(z) − bit·z
Default tree: with c = Label + num_classes, step j has the node
(c >> (j + 1)) − 1, while that is 0 or more, and the bit (c >> j) & 1.""",
        inputs=(
            FEATURES,
            replace(
                CLASS_ROWS, shape="R D", help="a row for each node", table=Table(table_rows, sparse=True, sharded=True)
            ),
            CLASS,
            replace(CLASS_BIAS, shape="R 1", help="a bias for each node", numerics=Numerics(), table=Table(table_rows)),
            *BY_ROW,
            *BY_CLASS,
        ),
        outputs=(Tensor("Out", "N 1", "the loss", numerics=Numerics(cancels=False)), PRE_OUT),
        stored=(replace(PRE_OUT, optional=True, help="checked against the fresh softplus(z)"),),
        attributes=(NUM_CLASSES, SPARSE, *PREFETCH, TRAINER),
        select=select,
        infer=infer,
        explain=explain,
    )
)
