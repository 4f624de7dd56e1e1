"""What the operators that draw negative classes declare and check alike."""

from typing import TYPE_CHECKING

from opcli.ops.declare import Attribute, Kind, Tensor
from opcli.ops.job import Job

if TYPE_CHECKING:
    from opcli.kernels.sampler import Draw

LABELS = Tensor("Labels", "N NT", "the true classes", Kind.INDEX, also=("Label",), below="K")
SAMPLING = (
    Attribute("num_samples", int, None, "The number of negative classes, S.", least=1),
    Attribute("seed", int, 0, "The sampler's seed."),
    Attribute("uniq", bool, True, "Sample without replacement."),
    Attribute("remove_accidental_hits", bool, True, "Mask a negative that is one of the row's labels."),
)


def plan_draw(job: Job) -> int:
    """Check that the list can be drawn, and return its length."""
    samples, (classes, origin) = job.attribute("num_samples"), job.sizes["K"]
    if classes == 0:
        raise job.refusal(f"there are no classes to sample from ({origin})")
    if job.attrs["uniq"] and samples > classes:
        raise job.refusal(
            f"num_samples is {samples}, but there are only {classes} distinct classes ({origin}). "
            "Lower --num-samples, or give --no-uniq"
        )
    return samples


def drawn(job: Job) -> "Draw":
    from opcli.kernels.launch import Threads
    from opcli.kernels.sampler import draw

    settings = job["K"], job.attrs["num_samples"], job.attrs["seed"], job.attrs["uniq"]
    return job.once("draw", lambda: draw(Threads(1, job.clock), *settings))
