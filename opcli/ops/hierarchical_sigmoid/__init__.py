"""hierarchical-sigmoid: the loss of a class as a path of binary decisions through a tree."""

from dataclasses import replace

import numpy as np

from opcli.errors import InputError
from opcli.host import Array
from opcli.ops.declare import PREFETCH, SPARSE, Attribute, Kind, Operator, Role, Tensor
from opcli.ops.job import Block, Job, entry, refuse_first

CLIP = 40.0
DRIFT = 1e-3  # how far a stored PreOut may lie from the fresh one, relative to 1 + softplus(z)
BY_ROW, BY_CLASS = ("PathTable", "PathCode"), ("ClassPathTable", "ClassPathCode")
PRE_OUT = Tensor("PreOut", "N L", "softplus(z) at each step")


def tree(job: Job) -> tuple[str, str] | None:
    """The names of a custom tree's nodes and bits."""
    return next((names for names in (BY_ROW, BY_CLASS) if any(name in job for name in names)), None)


def choose(job: Job) -> None:
    job.needed.update(tree(job) or ())
    if tree(job) == BY_ROW:
        if any(name in job for name in BY_CLASS):
            raise job.refusal(
                "there are two trees, PathTable and ClassPathTable. Leave one out, "
                "as with --ignore PathTable --ignore PathCode"
            )
        job.drop("Label")


def plan(job: Job) -> None:
    if not tree(job):
        most = job["R"] + 1
        classes = job.attribute("num_classes", f" {most} if all {job['R']} rows of W are nodes of the default tree")
        if not 2 <= classes <= most:
            raise job.refusal(
                f"num_classes is {classes}, but the default tree over the {job['R']} rows of W has 2 to {most} "
                "classes. Mend --num-classes"
            )
        job.fix("C", classes, "num_classes")
        job.fix("L", (classes - 1).bit_length(), f"the longest path among {classes} classes")
    job.scratch = 17 * job["L"]


def paths(job: Job, block: Block) -> tuple[Array, Array]:
    """Nodes and bits [N, L], for labels that are in range."""
    if tree(job) == BY_ROW:
        return block["PathTable"], block["PathCode"]
    if tree(job) == BY_CLASS:
        return block["ClassPathTable"][block["Label"][:, 0]], block["ClassPathCode"][block["Label"][:, 0]]
    code = (block["Label"] + job["C"]) >> np.arange(job["L"])
    return (code >> 1) - 1, code & 1


def table_rows(job: Job, block: Block) -> Array:
    if tree(job) == BY_ROW:
        return block["PathTable"]
    labels = np.sort(block["Label"], axis=None)
    distinct = labels[np.diff(labels, prepend=-1) > 0]
    if tree(job) == BY_CLASS:
        return block["ClassPathTable"][distinct]
    return ((distinct + job["C"]) >> np.arange(1, job["L"] + 1)[:, None]) - 1


def explain(job: Job, block: Block, row: int) -> None:
    if names := tree(job):
        nodes, bits = block[names[0]], block[names[1]]
        stray = np.logical_or.accumulate(nodes < 0, 1) & (nodes >= 0)
        refuse_first(job, block, names[0], stray, ", after a negative node has ended the path")
        refuse_first(job, block, names[1], (nodes >= 0) & (bits != 0) & (bits != 1), ", but a bit is 0 or 1")
    nodes = paths(job, block)[0][row]
    nodes = nodes[nodes >= 0]
    slots = nodes if job.table_rows is None else np.searchsorted(job.table_rows, nodes)
    z = block["W"][slots] @ block["X"][row] + (block["Bias"][slots, 0] if "Bias" in job else 0)
    fresh = np.logaddexp(0, z.clip(-CLIP, CLIP))
    gap = np.abs(block["PreOut"][row, : len(z)] - fresh) / (1 + fresh)
    step = int(np.where(np.isnan(fresh), 0, gap).argmax())
    cause = "W, Bias or the tree differs" if "Bias" in job else "the dump has lost its Bias, or W or the tree differs"
    raise InputError(
        f"{entry(job, block, 'PreOut', row, step)}, but the inputs give {fresh[step]:.6g}: {cause} from the "
        "forward pass. Supply the right tensors (--with FILE), or give --ignore PreOut"
    )


OPERATOR = Operator(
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
        Tensor("X", "N D", "the features", grad=True),
        Tensor("W", "R D", "a row for each node", role=Role.TABLE, grad=True, sharded=True),
        Tensor("Label", "N 1", "the class; not needed with PathTable", Kind.INDEX, also=("Labels",), below="C"),
        Tensor("Bias", "R 1", "a bias for each node", role=Role.TABLE, optional=True, grad=True),
        Tensor("PathTable", "N L", "each row's nodes, then −1", Kind.INDEX, optional=True, below="R", padded=True),
        Tensor("PathCode", "N L", "each row's bits", Kind.INDEX, optional=True),
        Tensor("ClassPathTable", "C L", "each class's nodes", Kind.INDEX, Role.WHOLE, True, below="R", padded=True),
        Tensor("ClassPathCode", "C L", "each class's bits", Kind.INDEX, Role.WHOLE, optional=True),
    ),
    outputs=(Tensor("Out", "N 1", "the loss"), PRE_OUT),
    stored=(replace(PRE_OUT, optional=True, help="checked against the fresh softplus(z)"),),
    attributes=(Attribute("num_classes", int, None, "The number of classes of the default tree."), SPARSE, *PREFETCH),
    differentiated="Out",
    loss="Out",
    sparse="W",
    choose=choose,
    plan=plan,
    table_rows=table_rows,
    explain=explain,
)
