"""sample-logits: the logits of the true classes and of sampled negatives, corrected for the sampling."""

from dataclasses import replace

import numpy as np

from opcli.ops.declare import Attribute, Kind, Operator, Role, Tensor
from opcli.ops.job import Block, Job, refuse_first
from opcli.ops.sampling import LABELS, SAMPLING, plan_draw

CUSTOMIZED = "CustomizedSamples", "CustomizedProbabilities"
SAMPLES = Tensor("Samples", "N NT+S", "each row's labels, then the negatives", Kind.INDEX, below="K")
LOGITS_DIM = Tensor("LogitsDim", "*", "the shape of Logits", Kind.INDEX, Role.WHOLE)
LABELS_DIM = Tensor("LabelsDim", "*", "the shape of Labels", Kind.INDEX, Role.WHOLE)


def choose(job: Job) -> None:
    if job.attrs["use_customized_samples"] is None:
        job.attrs["use_customized_samples"] = any(name in job for name in CUSTOMIZED)
    if not job.attrs["use_customized_samples"]:
        job.drop(*CUSTOMIZED)
    if "Samples" in job:
        job.needed.discard("Labels")
        if "LogitsDim" in job:
            job.needed.discard("Logits")
    else:
        job.needed.update(CUSTOMIZED if job.attrs["use_customized_samples"] else ())


def _stored_shape(job: Job, name: str, columns: str) -> None:
    shape = job.given[name].shape
    if len(shape) == 3 and shape[2] == 0:  # Paddle keeps the shape in an empty tensor
        sizes = list(shape[:2])
    else:
        sizes = job.read(name).ravel().tolist() if np.prod(shape) == 2 else []
    if len(sizes) != 2 or min(sizes) < 0:
        raise job.refusal(f"{name} must hold two sizes, [N, {columns}], but it holds {sizes or list(shape)}")
    job.fix("N", sizes[0], f"the rows in {name}")
    job.fix(columns, sizes[1], f"the columns in {name}")


def plan(job: Job) -> None:
    for name, columns in (("LogitsDim", "K"), ("LabelsDim", "NT")):
        if name in job:
            _stored_shape(job, name, columns)
            job.unread.add(name)
    if "NT+S" not in job.sizes:
        job.fix("NT+S", job["NT"] + plan_draw(job), "the labels and num_samples")
    elif "NT" in job.sizes:
        if job["NT+S"] < job["NT"]:
            raise job.refusal(f"{job.sizes['NT+S'].origin} must begin with the {job['NT']} of Labels")
        if job.attrs["num_samples"] is None and job["NT+S"] > job["NT"]:
            job.attrs["num_samples"] = job["NT+S"] - job["NT"]
        job.fix("NT+S", job["NT"] + (job.attrs["num_samples"] or 0), "the labels and num_samples")
    job.picks["Logits"] = job.picks["Logits@GRAD"] = job["NT+S"]
    if job.grad:
        job.unread |= {"Logits", "CustomizedProbabilities"}
        job.unread |= {"Labels", "CustomizedSamples"} if "Samples" in job else set()
    else:
        job.constants["LogitsDim"] = np.array([job["N"], job["K"]], np.int64)
        job.constants["LabelsDim"] = np.array([job["N"], job["NT"]], np.int64)


def own_classes(job: Job) -> tuple[str, bool]:
    """For the gradient: the tensor with each row's own classes, and whether it must be checked against Labels."""
    name = next(name for name in ("Samples", "CustomizedSamples", "Labels") if name in job)
    return name, name == "CustomizedSamples"


def explain(job: Job, block: Block, row: int) -> None:
    differs = block["CustomizedSamples"][:, : job["NT"]] != block["Labels"]
    refuse_first(job, block, "CustomizedSamples", differs, f", but its first {job['NT']} column(s) must equal Labels")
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
    inputs=(
        Tensor("Logits", "N K", "a score for every class", grad=True),
        LABELS,
        replace(SAMPLES, name=CUSTOMIZED[0], help="your own Samples, labels first", optional=True),
        Tensor(CUSTOMIZED[1], "N NT+S", "their Q", optional=True),
    ),
    outputs=(
        SAMPLES,
        Tensor("Probabilities", "N NT+S", "Q of each sample"),
        Tensor("SampledLogits", "N NT+S", "the corrected logits"),
        Tensor("SampledLabels", "N NT", "the labels' columns in SampledLogits", Kind.INDEX),
        LOGITS_DIM,
        LABELS_DIM,
    ),
    stored=tuple(replace(tensor, optional=True) for tensor in (SAMPLES, LOGITS_DIM, LABELS_DIM)),
    attributes=(
        *SAMPLING,
        Attribute("use_customized_samples", bool, None, "Use CustomizedSamples. By default, if they are there."),
    ),
    differentiated="SampledLogits",
    choose=choose,
    plan=plan,
    explain=explain,
)
