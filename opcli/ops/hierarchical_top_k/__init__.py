"""hierarchical-top-k: the most probable classes of a hierarchical-sigmoid model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from opcli.errors import InputError, Option
from opcli.ops.attributes import Attribute
from opcli.ops.declare import Changes, Operator, required
from opcli.ops.hierarchical_sigmoid import BY_CLASS, NUM_CLASSES, default_tree, refuse_bad_steps, tree
from opcli.ops.job import Block, Job
from opcli.ops.losses import CLASS_BIAS, CLASS_ROWS, FEATURES
from opcli.ops.specs import Inferred, Size, Specs
from opcli.ops.tensors import Kind, Numerics, Tensor


def select(names: frozenset[str], attrs: Mapping[str, Any], given: frozenset[str]) -> Changes:
    return required(*tree(names))


def infer(specs: Specs) -> Inferred:
    sizes = {"C": specs.sizes["C"]} if tree(specs.inputs) else default_tree(specs)
    if (wanted := specs.attrs["k"]) > sizes["C"].value:
        raise InputError(f"k is {wanted}, but there are only {sizes['C'].value} classes. Lower ", Option("k"))
    return Inferred({**sizes, "k": Size(wanted, "k")})


def explain(job: Job, block: Block, label: int) -> None:
    refuse_bad_steps(job, block, BY_CLASS)
    raise InputError(
        f"{job.plan.inputs['ClassPathTable'].label}[{label}] does not lead to a leaf of its own in the tree of the "
        "classes before it. The paths must form one binary tree, and run either all from its root or all to it"
    )


OPERATOR = Operator(
    name="hierarchical-top-k",
    summary="Each row's k most probable classes under hierarchical-sigmoid.",
    formula="""\
LogProbabilities[i, j] = −hierarchical-sigmoid(X[i], Label = Classes[i, j])
Classes[i] are the k classes for which that is largest: best first, and the
lower class on a tie. The search drops a branch that cannot beat the k-th best.""",
    inputs=(
        replace(FEATURES, grad=False, lod=slice(None)),
        replace(CLASS_ROWS, shape="R D", help="a row for each node", grad=False),
        replace(CLASS_BIAS, shape="R 1", help="a bias for each node", grad=False, numerics=Numerics()),
        *BY_CLASS,
    ),
    outputs=(
        Tensor("LogProbabilities", "N k", "of the classes", numerics=Numerics(cancels=False), lod=slice(None)),
        Tensor(
            "Classes",
            "N k",
            "the most probable classes",
            Kind.INDEX,
            lod=slice(None),
            numerics=Numerics(is_ranked=True),
        ),
    ),
    attributes=(Attribute("k", int, 1, "The classes to give for each row.", least=1), NUM_CLASSES),
    select=select,
    infer=infer,
    explain=explain,
)
