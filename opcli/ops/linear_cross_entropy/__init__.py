"""linear-cross-entropy: the exact softmax loss of a linear layer, without its logits."""

from dataclasses import replace

from opcli.errors import InputError
from opcli.ops import metrics
from opcli.ops.declare import HeadNames, Operator
from opcli.ops.losses import CLASS_BIAS, CLASS_ROWS, FEATURES, LABEL, LOGIT_SCALE, SMOOTHING, SOFTCAP, as_loss
from opcli.ops.specs import Inferred, Specs
from opcli.ops.tensors import Role, Tensor

MOST_ROWS = 4096  # enough to pay for a sweep over W, and few enough for workers to share a file evenly


def infer(specs: Specs) -> Inferred:
    if specs["K"] == 0 and specs.has_rows:
        raise InputError("W has no rows, so there is no loss")
    copies = 2 if specs.grad else 1  # of the rows that count, and of their gradient
    inferred = Inferred(
        scratch=96 + copies * specs["D"] * specs.dtype.itemsize,
        most_rows=MOST_ROWS,
        gives=("Loss",),
        is_likelihood=not specs.attrs["label_smoothing"],
    )
    return metrics.with_metrics(inferred, specs)


OPERATOR = as_loss(
    Operator(
        name="linear-cross-entropy",
        summary="The softmax loss of X·Wᵀ + Bias, whose logits never exist.",
        formula="""\
z    = logit_scale·(X·Wᵀ + Bias), and with a softcap c, c·tanh(z/c)
Loss = softmax-cross-entropy(z, Label)
W streams, so it may exceed memory.""",
        inputs=(FEATURES, replace(CLASS_ROWS, role=Role.TILED), CLASS_BIAS, LABEL),
        outputs=(Tensor("Loss", "N 1", "the loss"), *metrics.OUTPUTS),
        means=metrics.MEANS,
        attributes=(LOGIT_SCALE, SOFTCAP, SMOOTHING, metrics.METRICS),
        heads=(HeadNames(),),
        infer=infer,
    )
)
