"""sampled-softmax-loss: sample-logits and softmax-cross-entropy in one, without the logits of the other classes."""

from dataclasses import replace

import numpy as np

from opcli.errors import InputError
from opcli.host import Array
from opcli.ops.declare import SPARSE, HeadNames, Operator
from opcli.ops.job import Block, Job
from opcli.ops.losses import CLASS_BIAS, CLASS_ROWS, FEATURES, as_loss
from opcli.ops.sampling import LABELS, NUM_SAMPLES, SAMPLING, drawn, sampled_columns
from opcli.ops.specs import Inferred, Specs
from opcli.ops.tensors import Numerics, Table, Tensor


def infer(specs: Specs) -> Inferred:
    if specs["NT"] == 0:
        raise InputError("Labels has no columns, so there is no loss")
    return Inferred({"NT+S": sampled_columns(specs)}, scratch=48 * specs["NT"], is_likelihood=False)


def table_rows(job: Job, block: Block) -> Array:
    labels, ignored = block.targets
    return np.append(labels[labels != ignored], drawn(job))


OPERATOR = as_loss(
    Operator(
        name="sampled-softmax-loss",
        summary="The softmax loss over each row's labels and shared log-uniform negatives.",
        formula="""\
Loss = softmax-cross-entropy(sample-logits(X·Wᵀ + Bias, Labels))
Only the rows of W for the labels and the negatives are used.""",
        inputs=(
            FEATURES,
            replace(CLASS_ROWS, table=Table(table_rows, sparse=True)),
            replace(CLASS_BIAS, table=Table(table_rows)),
            LABELS,
        ),
        outputs=(Tensor("Loss", "N 1", "the loss", numerics=Numerics(is_log=True)),),
        attributes=(NUM_SAMPLES, *SAMPLING, SPARSE),
        heads=(HeadNames(),),
        infer=infer,
    )
)
