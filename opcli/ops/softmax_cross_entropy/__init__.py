"""softmax-cross-entropy: the loss of logits at one or more hard labels, or at soft ones."""

from dataclasses import replace

from opcli.errors import InputError
from opcli.ops import metrics
from opcli.ops.attributes import Attribute
from opcli.ops.declare import Operator
from opcli.ops.losses import (
    AXIS,
    LABEL,
    SCORES,
    SMOOTHING,
    SOFT_LABEL,
    as_loss,
    refuse_negative_labels,
    select_soft_label,
)
from opcli.ops.specs import Inferred, Node, Specs
from opcli.ops.tensors import Tensor

PADDLES_DEPTH = 64.0  # Paddle takes a logit that is further below its row's largest to be this far below
SOFTMAX = Tensor("Softmax", "N K", "each row's softmax, if it counts or not", optional=True, on_request=True)
STABLE_MODE = Attribute("numeric_stable_mode", bool, None, "Paddle's. It changes nothing: the result is always stable.")


def infer(specs: Specs) -> Inferred:
    if not specs.attrs["soft_label"] and specs["NT"] == 0:
        raise InputError("Label has no columns, so there is no loss")
    if specs["K"] == 0 and specs.has_rows:
        raise InputError("Logits has no columns, so there is no loss")
    is_one_label = not specs.attrs["soft_label"] and specs["NT"] == 1
    inferred = Inferred(
        is_likelihood=is_one_label and not specs.attrs["label_smoothing"],
        scratch=specs["K"] * specs.dtype.itemsize if specs.compat else 0,
        after=(Node("Softmax", ("Logits",), (SOFTMAX.name,)),),
    )
    return metrics.with_metrics(inferred, specs, is_one_label)


OPERATOR = as_loss(
    Operator(
        name="softmax-cross-entropy",
        aliases=("softmax-with-cross-entropy",),
        summary="The cross-entropy of each row's softmax, from its logits.",
        formula="""\
Loss[i]        = logsumexp(Logits[i]) − mean of Logits[i, Label[i]]
Logits@GRAD[i] = Loss@GRAD[i]·(softmax(Logits[i]) − 1/NT at each label)
With soft_label, Loss[i] = −Σ Label[i]·log softmax(Logits[i]).
With label_smoothing ε, a class weighs (1 − ε)·its weight + ε/K.""",
        inputs=(
            Tensor("Logits", "N K", "a score for every class; else SampledLogits", grad=True, numerics=SCORES),
            replace(LABEL, shape="N NT", help="the true classes; or SampledLabels"),
        ),
        outputs=(Tensor("Loss", "N 1", "the loss"), SOFTMAX, *metrics.OUTPUTS),
        means=metrics.MEANS,
        attributes=(SOFT_LABEL, SMOOTHING, AXIS, STABLE_MODE, metrics.METRICS),
        class_axis=AXIS.name,
        stand_ins={"Logits": "SampledLogits", "Label": "SampledLabels"},
        select=select_soft_label,
        infer=infer,
        explain=refuse_negative_labels,
    )
)
