"""sampled-softmax-loss: sample-logits and softmax-cross-entropy in one, without the logits of the other classes."""

import numpy as np

from opcli.host import Array, memory
from opcli.ops.declare import SPARSE, Operator, Role, Tensor
from opcli.ops.job import Block, Job
from opcli.ops.sampling import LABELS, SAMPLING, drawn, plan_draw


def plan(job: Job) -> None:
    if job["NT"] == 0:
        raise job.refusal("Labels has no columns, so there is no loss")
    job.fix("NT+S", job["NT"] + plan_draw(job), "the labels and num_samples")
    memory.require(job["NT+S"] * (job["D"] + 1) * (job.dtype.itemsize + 8 * job.grad), "the sampled part of W")
    job.scratch = 48 * job["NT"]


def table_rows(job: Job, block: Block) -> Array:
    return np.append(block["Labels"], drawn(job).classes)


def listed_slots(job: Job) -> Array:
    """The rows of the W that is held, for the drawn classes."""
    return drawn(job).classes if job.table_rows is None else np.searchsorted(job.table_rows, drawn(job).classes)


OPERATOR = Operator(
    name="sampled-softmax-loss",
    summary="The softmax loss over each row's labels and shared log-uniform negatives.",
    formula="""\
Loss = softmax-cross-entropy(sample-logits(X·Wᵀ + Bias, Labels))
Only the rows of W for the labels and the negatives are used.""",
    inputs=(
        Tensor("X", "N D", "the features", grad=True),
        Tensor("W", "K D", "a row for each class", role=Role.TABLE, grad=True),
        Tensor("Bias", "K 1", "a bias for each class", role=Role.TABLE, optional=True, grad=True),
        LABELS,
    ),
    outputs=(Tensor("Loss", "N 1", "the loss"),),
    attributes=(*SAMPLING, SPARSE),
    differentiated="Loss",
    loss="Loss",
    sparse="W",
    plan=plan,
    table_rows=table_rows,
)
