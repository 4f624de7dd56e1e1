"""What every loss declares alike, so that it takes padded batches. The passes that this adds are in `padding.py`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opcli.errors import MissingAttribute, Option
from opcli.host import Array
from opcli.ops.attributes import Attribute
from opcli.ops.declare import Changes, Operator
from opcli.ops.foreign import SOFTMAX_SETTINGS
from opcli.ops.job import Block, Job, counted, refuse_first
from opcli.ops.plan import Plan
from opcli.ops.specs import Inferred, Node, Specs
from opcli.ops.tensors import MASK, Aliases, Bounds, Kind, Numerics, Role, Tensor

IGNORE_INDEX = Attribute("ignore_index", int, -100, "The label of a row that does not count.", affects_result=True)
SHIFT = Attribute("shift", bool, None, "Score row t against label t + 1. Labels [B, T] need it said either way.")
SOFT_LABEL = Attribute("soft_label", bool, False, "Label is [N, K]: a weight for each class.", affects_result=True)
AXIS = Attribute("axis", int, -1, "The axis on which the classes lie.", affects_result=True)
SMOOTHING = Attribute(
    "label_smoothing",
    float,
    0.0,
    "The share of the label that is spread over all classes.",
    least=0,
    most=1,
    affects_result=True,
)
LOGIT_SCALE = Attribute("logit_scale", float, 1.0, "A factor on the logits.", most=math.inf, affects_result=True)
SOFTCAP = Attribute(
    "softcap",
    float,
    0.0,
    "A cap c makes each logit c·tanh(z/c). 0 is none.",
    least=0,
    most=math.inf,
    affects_result=True,
)
LOSS_MASK = replace(
    MASK,
    name="LossMask",
    help="0 for a label that does not count",
    aliases=Aliases(("completion_mask", "assistant_masks")),
)
SEQUENCE_LOSS = Tensor("SequenceLoss", "B 1", "each sequence's sum, in float64", role=Role.SEQUENCE, optional=True)
SEQUENCE_ROWS = Tensor("SequenceRows", "B 1", "its rows that count", Kind.INDEX, Role.SEQUENCE, optional=True)
COUNTED = Tensor("Counted", "N 1", "1 for a row that counts", Kind.INDEX, optional=True, on_request=True)
LABEL = Tensor(
    "Label",
    "N 1",
    "the true class",
    Kind.INDEX,
    target=True,
    aliases=Aliases(("Labels",)),
    bounds=Bounds("K", exempt=IGNORE_INDEX.name),
)
FEATURES = Tensor("X", "N D", "the features", grad=True, aliases=Aliases(otherwise=("last_hidden_state",)))
CLASS_ROWS = Tensor("W", "K D", "a row for each class", role=Role.TABLE, grad=True)
SCORES = Numerics(is_log=True)
CLASS_BIAS = Tensor(
    "Bias", "K 1", "a bias for each class", role=Role.TABLE, optional=True, grad=True, bias_of="W", numerics=SCORES
)
PADDING = "opcli.ops.padding"


def add_pieces(plan: Plan, pieces: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
    return {name: np.sum([piece[name] for piece in pieces], 0) for name in pieces[0]}


def missing_shift(labels: str) -> MissingAttribute:
    return MissingAttribute(
        f"{labels} do not tell whether they are shifted already. Give ",
        Option(SHIFT.name, True),
        " to score each row against the next label, as for a causal language model's own input ids, or else ",
        Option(SHIFT.name, False),
        name=SHIFT.name,
    )


def _shift(specs: Specs, targets: tuple[str, ...]) -> bool:
    is_ambiguous = specs.axes == 2 and (bool(targets) or LOSS_MASK.name in specs)
    if specs.attrs[SHIFT.name] is None and is_ambiguous and not specs.compat:
        raise missing_shift("labels [B, T]")
    return bool(specs.attrs[SHIFT.name])


def _with_padding(infer: Callable[[Specs], Inferred], loss: str, targets: tuple[str, ...], specs: Specs) -> Inferred:
    inferred = infer(specs)
    shift = _shift(specs, targets)
    sums = SEQUENCE_LOSS.name, SEQUENCE_ROWS.name
    has_sums = not specs.grad and (specs.levels > 0 or specs.axes == 2)
    return inferred._replace(
        attrs={**inferred.attrs, SHIFT.name: shift},
        dtypes={**inferred.dtypes, SEQUENCE_LOSS.name: np.dtype(np.float64)},
        omitted=inferred.omitted if has_sums else (*inferred.omitted, *sums),
        by_sequence=shift,
        ahead=(*targets, MASK.name, LOSS_MASK.name) if shift else (),
        before=(Node("FindTargets", (*targets, MASK.name, LOSS_MASK.name), (), PADDING), *inferred.before),
        after=(
            *inferred.after,
            Node("SequenceSums", (loss,), sums, PADDING, add_pieces),
            Node("MarkCounted", (loss,), (COUNTED.name,), PADDING),
        ),
    )


def as_loss(operator: Operator) -> Operator:
    """`operator`, whose first input is its data and whose first output is its loss, with padding declared."""
    data, *inputs = operator.inputs
    loss, *outputs = operator.outputs
    targets = tuple(tensor.name for tensor in inputs if tensor.target)
    return replace(
        operator,
        inputs=(replace(data, lod=slice(None)), *inputs, MASK, LOSS_MASK),
        outputs=(replace(loss, lod=slice(None)), *outputs, SEQUENCE_LOSS, SEQUENCE_ROWS, COUNTED),
        attributes=(*operator.attributes, *([IGNORE_INDEX] if targets else []), SHIFT),
        mirrored=SOFTMAX_SETTINGS,
        differentiated=loss.name,
        loss=loss.name,
        label=next(iter(targets), ""),
        soft_labels=SOFT_LABEL.name if SOFT_LABEL in operator.attributes else "",
        infer=partial(_with_padding, operator.infer, loss.name, targets),
    )


def select_soft_label(names: frozenset[str], attrs: Mapping[str, Any], given: frozenset[str]) -> Changes:
    soft = replace(LABEL, shape="N K", help="a weight for each class", kind=Kind.FLOAT, bounds=Bounds())
    return {LABEL.name: soft} if attrs[SOFT_LABEL.name] else {}


def refuse_negative_labels(job: Job, block: Block, row: int) -> None:
    reason = ", but a soft label is a weight, and never below 0. If these are a teacher's logits, save their softmax"
    refuse_first(job, block, LABEL.name, (block[LABEL.name] < 0) & counted(block), reason)
