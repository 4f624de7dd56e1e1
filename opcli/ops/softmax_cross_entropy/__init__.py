"""softmax-cross-entropy: the loss of logits at one or more hard labels, or at soft ones."""

from dataclasses import replace

from opcli.errors import InputError
from opcli.ops import metrics
from opcli.ops.declare import Operator
from opcli.ops.losses import LABEL, SMOOTHING, SOFT_LABEL, as_loss, refuse_negative_labels, select_soft_label
from opcli.ops.plan import Inferred, Specs
from opcli.ops.tensors import Tensor


def infer(specs: Specs) -> Inferred:
    if not specs.attrs["soft_label"] and specs["NT"] == 0:
        raise InputError("Label has no columns, so there is no loss")
    if specs["K"] == 0 and specs.has_rows:
        raise InputError("Logits has no columns, so there is no loss")
    is_one_label = not specs.attrs["soft_label"] and specs["NT"] == 1
    inferred = Inferred(is_likelihood=is_one_label and not specs.attrs["label_smoothing"])
    return metrics.with_metrics(inferred, specs, is_one_label)


OPERATOR = as_loss(
    Operator(
        name="softmax-cross-entropy",
        summary="The cross-entropy of each row's softmax, from its logits.",
        formula="""\
Loss[i]        = logsumexp(Logits[i]) − mean of Logits[i, Label[i]]
Logits@GRAD[i] = Loss@GRAD[i]·(softmax(Logits[i]) − 1/NT at each label)
With soft_label, Loss[i] = −Σ Label[i]·log softmax(Logits[i]).
With label_smoothing ε, a class weighs (1 − ε)·its weight + ε/K.""",
        inputs=(
            Tensor("Logits", "N K", "a score for every class; else SampledLogits", grad=True),
            replace(LABEL, shape="N NT", help="the true classes; or SampledLabels"),
        ),
        outputs=(Tensor("Loss", "N 1", "the loss"), *metrics.OUTPUTS),
        means=metrics.MEANS,
        attributes=(SOFT_LABEL, SMOOTHING, metrics.METRICS),
        stand_ins={"Logits": "SampledLogits", "Label": "SampledLabels"},
        select=select_soft_label,
        infer=infer,
        explain=refuse_negative_labels,
    )
)
