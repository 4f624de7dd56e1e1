"""sample-logits: the logits of the true classes and of sampled negatives, corrected for the sampling."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from opcli.errors import InputError, Option, ignoring
from opcli.host import Array
from opcli.ops.attributes import Attribute
from opcli.ops.declare import Changes, Operator, optional, required
from opcli.ops.foreign import SOFTMAX_SETTINGS
from opcli.ops.job import Block, Job, refuse_first
from opcli.ops.sampling import LABELS, NUM_SAMPLES, SAMPLING, sampled_columns
from opcli.ops.specs import Inferred, Size, Spec, Specs, Survey, agreed
from opcli.ops.tensors import Bounds, Kind, Numerics, Role, Tensor

LOGITS = Tensor("Logits", "N K", "a score for every class", grad=True)
SAMPLES = Tensor("Samples", "N NT+S", "each row's labels, then the negatives", Kind.INDEX, bounds=Bounds("K"))
CUSTOMIZED = (
    replace(
        SAMPLES, name="CustomizedSamples", help="your own Samples, labels first", optional=True, affects_result=True
    ),
    Tensor(
        "CustomizedProbabilities",
        "N NT+S",
        "their Q",
        optional=True,
        numerics=Numerics(positive=True),
        affects_result=True,
    ),
)
LOGITS_DIM = Tensor("LogitsDim", "*", "the shape of Logits", Kind.INDEX, Role.WHOLE)
LABELS_DIM = Tensor("LabelsDim", "*", "the shape of Labels", Kind.INDEX, Role.WHOLE)


def select(names: frozenset[str], attrs: Mapping[str, Any], given: frozenset[str]) -> Changes:
    customized = attrs["use_customized_samples"]
    customized = any(tensor.name in names for tensor in CUSTOMIZED) if customized is None else customized
    changes: dict[str, Tensor | None] = {} if customized else {tensor.name: None for tensor in CUSTOMIZED}
    if "Samples" in names:
        return changes | (optional(LABELS, LOGITS) if "LogitsDim" in names else optional(LABELS))
    return changes or required(*CUSTOMIZED)


def survey(inputs: Mapping[str, Spec], read: Callable[[str], Array]) -> Survey:
    found: dict[str, Size] = {}
    for name, columns in (("LogitsDim", "K"), ("LabelsDim", "NT")):
        if name in inputs:
            shape = inputs[name].shape
            is_paddles = len(shape) == 3 and shape[2] == 0  # it keeps the shape in an empty tensor
            sizes = list(shape[:2]) if is_paddles else read(name).ravel().tolist() if math.prod(shape) == 2 else []
            if len(sizes) != 2 or min(sizes) < 0:
                raise InputError(f"{name} must hold two sizes, [N, {columns}], but it holds {sizes or list(shape)}")
            stored = {"N": Size(sizes[0], f"the rows in {name}"), columns: Size(sizes[1], f"the columns in {name}")}
            found = agreed(found, stored)
    return Survey(found)


def infer(specs: Specs) -> Inferred:
    if "Samples" in specs and not specs.grad:
        problem = "the gradient would use the stored Samples, and the forward results their own. Give "
        raise InputError(problem, ignoring("Samples"), ", or name no forward result")
    samples = specs.attrs["num_samples"]
    if samples == 0 and not specs.compat:  # every Q would be 0
        raise InputError("num_samples is 0, but it must be at least 1, unless you give ", Option("compat", "paddle"))
    unread = {"LogitsDim", "LabelsDim"}
    if "NT+S" not in specs.sizes:
        columns = sampled_columns(specs)
    else:
        columns = specs.sizes["NT+S"]
        if "NT" in specs.sizes:
            if columns.value < specs["NT"]:
                raise InputError(f"{columns.origin} must begin with the {specs['NT']} of Labels")
            samples = samples or columns.value - specs["NT"] or samples
            columns = Size(specs["NT"] + (samples or 0), "the labels and num_samples")
    if "Samples" in specs or "CustomizedSamples" in specs:
        unread.add("seed")
    else:
        sampled_columns(replace(specs, attrs={**specs.attrs, "num_samples": samples}))
    if specs.grad:
        unread |= {"Logits", "CustomizedProbabilities"}
    if "Samples" in specs:
        unread |= {"Labels", "CustomizedSamples"}
    customized = specs.attrs["use_customized_samples"] or any(tensor.name in specs for tensor in CUSTOMIZED)
    return Inferred(
        {"NT+S": columns},
        {"num_samples": samples, "use_customized_samples": customized},
        picks=dict.fromkeys(("Logits", "Logits@GRAD"), max(columns.value, 1)),
        unread=unread,
    )


def explain(job: Job, block: Block, row: int) -> None:
    true = job.plan["NT"]
    differs = block["CustomizedSamples"][:, :true] != block["Labels"]
    refuse_first(job, block, "CustomizedSamples", differs, f", but its first {true} column(s) must equal Labels")
    negative = block["CustomizedProbabilities"] < 0
    refuse_first(job, block, "CustomizedProbabilities", negative, ", but a probability must be 0 or more")


OPERATOR = Operator(
    name="sample-logits",
    summary="Gather the logits of the labels and of log-uniform negatives, for a sampled softmax.",
    formula="""\
p(c) = log((c + 2) / (c + 1)) / log(K + 1);  S classes are drawn in T tries
Q(c) = S·p if T = S, else 1 − (1 − p)^T
SampledLogits = tol(Logits[i, Samples] − hit·1e20 − tol(log Q))
hit marks a negative that is one of the row's labels.""",
    inputs=(LOGITS, LABELS, *CUSTOMIZED),
    outputs=(
        SAMPLES,
        Tensor("Probabilities", "N NT+S", "Q of each sample"),
        Tensor("SampledLogits", "N NT+S", "the corrected logits", numerics=Numerics(masked=True, is_log=True)),
        Tensor("SampledLabels", "N NT", "the labels' columns in SampledLogits", Kind.INDEX),
        LOGITS_DIM,
        LABELS_DIM,
    ),
    stored=tuple(replace(tensor, optional=True) for tensor in (SAMPLES, LOGITS_DIM, LABELS_DIM)),
    attributes=(
        replace(NUM_SAMPLES, least=0),
        *SAMPLING,
        Attribute("use_customized_samples", bool, None, "Use CustomizedSamples. By default, if they are there."),
    ),
    differentiated="SampledLogits",
    label="Labels",
    instead="sampled-softmax-loss",
    select=select,
    survey=survey,
    mirrored=SOFTMAX_SETTINGS,
    infer=infer,
    explain=explain,
)
