"""linear-kl-divergence: kl-divergence between two linear layers, without the logits of either."""

from dataclasses import replace

from opcli.ops import kl_divergence
from opcli.ops.declare import HeadNames, Operator
from opcli.ops.linear_cross_entropy import MOST_ROWS
from opcli.ops.losses import CLASS_BIAS, CLASS_ROWS, FEATURES, LOGIT_SCALE, SOFTCAP, as_loss
from opcli.ops.specs import Inferred, Specs
from opcli.ops.tensors import Numerics, Role, Tensor

TARGET = HeadNames("target_model", "TargetX", "TargetW", "TargetBias", "target_logit_scale", "target_softcap")


def infer(specs: Specs) -> Inferred:
    columns = (2 if specs.grad else 1) * specs["D"] + specs["E"]  # of the rows that count, and of their gradient
    return kl_divergence.infer(specs)._replace(scratch=96 + columns * specs.dtype.itemsize, most_rows=MOST_ROWS)


OPERATOR = as_loss(
    Operator(
        name="linear-kl-divergence",
        summary="The KL divergence between the softmaxes of two linear layers, whose logits never exist.",
        formula="""\
Loss = kl-divergence(X·Wᵀ + Bias, TargetX·TargetWᵀ + TargetBias)
Each side has its own scale and cap, as in linear-cross-entropy. Both tables stream.""",
        inputs=(
            FEATURES,
            replace(CLASS_ROWS, role=Role.TILED),
            CLASS_BIAS,
            Tensor(TARGET.features, "N E", "the target's features"),
            Tensor(TARGET.weight, "K E", "the target's row for each class", role=Role.TILED),
            replace(CLASS_BIAS, name=TARGET.bias, help="the target's bias", grad=False, bias_of=TARGET.weight),
        ),
        outputs=(kl_divergence.LOSS, replace(kl_divergence.SAME_TOP, numerics=Numerics(is_ranked=True))),
        attributes=(
            LOGIT_SCALE,
            SOFTCAP,
            replace(LOGIT_SCALE, name=TARGET.scale, help="The target's logit_scale.", affects_result=False),
            replace(SOFTCAP, name=TARGET.cap, help="The target's softcap.", affects_result=False),
        ),
        means=kl_divergence.MEANS,
        has_percentiles=True,
        heads=(HeadNames(), TARGET),
        infer=infer,
    )
)
