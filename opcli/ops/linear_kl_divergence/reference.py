"""linear-kl-divergence in plain float64 NumPy: both sets of logits in full, and then kl-divergence's reference."""

from opcli.ops.case import Attrs, Tensors
from opcli.ops.kl_divergence import reference as divergence
from opcli.ops.linear_cross_entropy.reference import logits, own_logits, through_head


def _with_logits(t: Tensors, attrs: Attrs) -> Tensors:
    target = logits(
        t["TargetX"], t["TargetW"], t.get("TargetBias"), attrs["target_logit_scale"], attrs["target_softcap"]
    )
    return t | {"Logits": own_logits(t, attrs), "TargetLogits": target}


def forward(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    return divergence.forward(_with_logits(t, attrs), attrs, compat)


def gradient(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    return through_head(t, attrs, divergence.gradient(_with_logits(t, attrs), attrs, compat)["Logits@GRAD"])
