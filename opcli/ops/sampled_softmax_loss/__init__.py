"""sampled-softmax-loss: sample-logits and softmax-cross-entropy in one, without the logits of the other classes."""

import numpy as np

from opcli.errors import InputError
from opcli.host import Array
from opcli.ops.declare import SPARSE, Operator, Tensor
from opcli.ops.job import Block, Job
from opcli.ops.losses import CLASS_BIAS, CLASS_ROWS, FEATURES, as_loss
from opcli.ops.plan import Inferred, Specs
from opcli.ops.sampling import LABELS, SAMPLING, drawn, sampled_columns


def infer(specs: Specs) -> Inferred:
    if specs["NT"] == 0:
        raise InputError("Labels has no columns, so there is no loss")
    return Inferred({"NT+S": sampled_columns(specs)}, scratch=48 * specs["NT"])


def table_rows(job: Job, block: Block) -> Array:
    labels, ignored = block.targets
    return np.append(labels[labels != ignored], drawn(job)[0])


OPERATOR = as_loss(
    Operator(
        name="sampled-softmax-loss",
        summary="The softmax loss over each row's labels and shared log-uniform negatives.",
        formula="""\
Loss = softmax-cross-entropy(sample-logits(X·Wᵀ + Bias, Labels))
Only the rows of W for the labels and the negatives are used.""",
        inputs=(FEATURES, CLASS_ROWS, CLASS_BIAS, LABELS),
        outputs=(Tensor("Loss", "N 1", "the loss"),),
        attributes=(*SAMPLING, SPARSE),
        sparse="W",
        infer=infer,
        table_rows=table_rows,
    )
)
