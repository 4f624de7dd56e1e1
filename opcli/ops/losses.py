"""What every loss declares alike, so that it takes padded batches. `engine/padding.py` does the work."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from opcli.ops.declare import MASK, Attribute, Changes, Kind, Operator, Role, Tensor

IGNORE_INDEX = Attribute("ignore_index", int, -100, "The label of a row that does not count.", decisive=True)
SHIFT = Attribute("shift", bool, None, "Score row t against label t + 1. Labels [B, T] need it said either way.")
SOFT_LABEL = Attribute("soft_label", bool, False, "Label is [N, K]: a weight for each class.", decisive=True)
SEQUENCE_LOSS = Tensor("SequenceLoss", "B 1", "each sequence's sum, in float64", role=Role.SEQUENCE, optional=True)
SEQUENCE_ROWS = Tensor("SequenceRows", "B 1", "its rows that count", Kind.INDEX, Role.SEQUENCE, optional=True)
LABEL = Tensor(
    "Label", "N 1", "the true class", Kind.INDEX, also=("Labels",), below="K", spared="ignore_index", target=True
)
FEATURES = Tensor("X", "N D", "the features", otherwise=("last_hidden_state",), grad=True)
CLASS_ROWS = Tensor("W", "K D", "a row for each class", role=Role.TABLE, grad=True)
CLASS_BIAS = Tensor("Bias", "K 1", "a bias for each class", role=Role.TABLE, optional=True, grad=True, bias_of="W")


def as_loss(operator: Operator) -> Operator:
    """`operator`, whose first input is its data and whose first output is its loss, with padding declared."""
    (data, *inputs), (loss, *outputs) = operator.inputs, operator.outputs
    return replace(
        operator,
        inputs=(replace(data, lod=slice(None)), *inputs, MASK),
        outputs=(replace(loss, lod=slice(None)), *outputs, SEQUENCE_LOSS, SEQUENCE_ROWS),
        attributes=(*operator.attributes, IGNORE_INDEX, SHIFT),
        differentiated=loss.name,
        loss=loss.name,
        label=next(tensor.name for tensor in inputs if tensor.target),
    )


def select_soft_label(names: frozenset[str], attrs: Mapping[str, Any], given: frozenset[str]) -> Changes:
    soft = replace(LABEL, shape="N K", help="a weight for each class", kind=Kind.FLOAT, below="")
    return {LABEL.name: soft} if attrs[SOFT_LABEL.name] else {}
