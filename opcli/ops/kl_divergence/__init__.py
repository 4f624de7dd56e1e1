"""kl-divergence: how far each row's softmax lies from that of a target."""

from opcli.errors import InputError
from opcli.ops.declare import Mean, Operator
from opcli.ops.losses import SCORES, as_loss
from opcli.ops.specs import Inferred, Specs
from opcli.ops.tensors import Aliases, Kind, Numerics, Tensor

LOSS = Tensor("Loss", "N 1", "the divergence, in nats", numerics=Numerics(is_log=True))
SAME_TOP = Tensor("SameTop", "N 1", "1 where both have the same first largest class", Kind.INDEX)
MEANS = (Mean("same_top", "SameTop"),)


def infer(specs: Specs) -> Inferred:
    if specs["K"] == 0 and specs.has_rows:
        raise InputError("there are no classes, so there is no divergence")
    return Inferred(gives=("Loss", "SameTop"), is_likelihood=False)


OPERATOR = as_loss(
    Operator(
        name="kl-divergence",
        summary="The KL divergence of each row's softmax from a target's, from their logits.",
        formula="""\
p, q           = softmax(TargetLogits[i]), softmax(Logits[i])
Loss[i]        = Σ p·(log p − log q)
Logits@GRAD[i] = Loss@GRAD[i]·(q − p)""",
        inputs=(
            Tensor("Logits", "N K", "a score for every class", grad=True, numerics=SCORES),
            Tensor("TargetLogits", "N K", "the target's scores", aliases=Aliases(("teacher_logits",)), numerics=SCORES),
        ),
        outputs=(LOSS, SAME_TOP),
        means=MEANS,
        has_percentiles=True,
        infer=infer,
    )
)
