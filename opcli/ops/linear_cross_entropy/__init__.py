"""linear-cross-entropy: the exact softmax loss of a linear layer, without its logits."""

from dataclasses import replace

from opcli.errors import InputError
from opcli.ops.declare import Operator, Role, Tensor
from opcli.ops.losses import CLASS_BIAS, CLASS_ROWS, FEATURES, LABEL, as_loss
from opcli.ops.plan import Inferred, Specs


def infer(specs: Specs) -> Inferred:
    if specs["K"] == 0 and specs["N"]:
        raise InputError("W has no rows, so there is no loss")
    return Inferred(scratch=64 + (1 + specs.grad) * specs["D"] * specs.dtype.itemsize)


OPERATOR = as_loss(
    Operator(
        name="linear-cross-entropy",
        summary="The softmax loss of X·Wᵀ + Bias, whose logits never exist.",
        formula="""\
Loss = softmax-cross-entropy(X·Wᵀ + Bias, Label)
W streams, so it may exceed memory.""",
        inputs=(FEATURES, replace(CLASS_ROWS, role=Role.TILED), CLASS_BIAS, LABEL),
        outputs=(Tensor("Loss", "N 1", "the loss"),),
        infer=infer,
    )
)
