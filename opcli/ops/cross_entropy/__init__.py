"""cross-entropy: the loss of given probabilities."""

import numpy as np

from opcli.errors import InputError
from opcli.ops.declare import Operator
from opcli.ops.job import Block, Job, counted, entry, refuse_first
from opcli.ops.losses import LABEL, SOFT_LABEL, as_loss, refuse_negative_labels, select_soft_label
from opcli.ops.specs import Inferred, Node, Specs
from opcli.ops.tensors import Numerics, Tensor

MOST_PROBABLE = 1.01  # leaves room for the rounding of a 16-bit softmax
LOGITS = ", which is not a probability. These look like logits: apply a softmax first, or run softmax-cross-entropy"
MATCH = Tensor("MatchX", "N 1", "X at the label", optional=True, on_request=True)


def infer(specs: Specs) -> Inferred:
    if specs.attrs["soft_label"]:
        return Inferred(is_likelihood=False, omitted=(MATCH.name,))
    return Inferred(picks={"X": 1, "X@GRAD": 1}, after=(Node("Match", ("X", LABEL.name), (MATCH.name,)),))


def explain(job: Job, block: Block, row: int) -> None:
    def is_bad(values: np.ndarray) -> np.ndarray:
        return ((values < 0) | (values.astype(job.plan.dtype) > MOST_PROBABLE)) & counted(block)

    if job.attrs["soft_label"]:
        refuse_negative_labels(job, block, row)
        return refuse_first(job, block, "X", is_bad(block["X"]), LOGITS)
    labels = np.where(counted(block), block["Label"], 0)
    for first in np.flatnonzero(is_bad(np.take_along_axis(block["X"], labels, 1)))[:1].tolist():
        raise InputError(entry(job, block, "X", first, int(labels[first, 0])) + LOGITS)


OPERATOR = as_loss(
    Operator(
        name="cross-entropy",
        aliases=("onehot-cross-entropy", "cross-entropy2"),
        summary="The negative logarithm of each row's probability at its label.",
        formula="""\
Y[i]                = −tol(log X[i, Label[i]])
X@GRAD[i, Label[i]] = −tol(Y@GRAD[i] / X[i, Label[i]]), and 0 elsewhere
With soft_label, Y[i] = −Σ Label[i]·tol(log X[i]).""",
        inputs=(
            Tensor("X", "N K", "probabilities", grad=True, numerics=Numerics(positive=True, saturates=False)),
            LABEL,
        ),
        outputs=(Tensor("Y", "N 1", "the loss", like_labels=True), MATCH),
        attributes=(SOFT_LABEL,),
        select=select_soft_label,
        infer=infer,
        explain=explain,
    )
)
