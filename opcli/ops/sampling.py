"""What the operators that draw negative classes declare and check alike."""

import zlib
from dataclasses import replace

from opcli.errors import InputError, Option
from opcli.host import Array
from opcli.kernels import HUGE, Sample
from opcli.ops.attributes import Attribute
from opcli.ops.job import Job
from opcli.ops.losses import LABEL
from opcli.ops.plan import Plan
from opcli.ops.specs import Size, Specs
from opcli.ops.tensors import Aliases


def derive_seed(labels: Array) -> int:
    """It fits Paddle's int32, and is never 0, which Paddle takes for no seed."""
    return zlib.crc32(labels.astype("<i8").data) % (2**31 - 1) + 1


LABELS = replace(LABEL, name="Labels", shape="N NT", help="the true classes", aliases=Aliases(("Label",)))
NUM_SAMPLES = Attribute("num_samples", int, None, "The number of negative classes, S.", least=1)
SAMPLING = (
    Attribute("seed", int, None, "The sampler's seed.  [default: derived from the labels]", derive=derive_seed),
    Attribute("uniq", bool, True, "Sample without replacement."),
    Attribute("remove_accidental_hits", bool, True, "Mask a negative that is one of the row's labels."),
)


def sampled_columns(specs: Specs) -> Size:
    """NT + S, once it is checked that the list can be drawn."""
    samples = specs.attribute("num_samples")
    classes, origin = specs.sizes["K"]
    if classes == 0:
        raise InputError(f"there are no classes to sample from ({origin})")
    if specs.attrs["uniq"] and samples > classes:
        raise InputError(
            f"num_samples is {samples}, but there are only {classes} distinct classes ({origin}). Lower ",
            Option("num_samples"),
            ", or give ",
            Option("uniq", False),
        )
    return Size(specs["NT"] + samples, "the labels and num_samples")


def hit_penalty(plan: Plan) -> float:
    """What is subtracted from the logit of a negative that is one of its row's labels."""
    return HUGE if plan.attrs["remove_accidental_hits"] else 0.0


def sample_of(job: Job) -> Sample:
    return Sample(job.plan["K"], job.attrs["num_samples"], job.attrs["seed"], job.attrs["uniq"])


def drawn(job: Job) -> Array:
    from opcli.kernels import sampler

    return sampler.draw(sample_of(job))[0]
