"""From bound names to a job that is ready to stream: open the sources, describe them, plan, and look at the labels."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from opcli.engine import attributes, blocks, labels, tables, unhonoured
from opcli.engine.attributes import Setting
from opcli.engine.bind import Binding
from opcli.engine.bind_lod import Found, find_lod
from opcli.engine.blocks import Bound
from opcli.engine.convert import INT64, convert, float_type
from opcli.engine.names import Member
from opcli.engine.offsets import Level, Offsets, Regular, checked_levels
from opcli.engine.planning import make_plan
from opcli.engine.prefetch import open_shards
from opcli.engine.shapes import SEQUENCES, fit, leading_axes
from opcli.errors import InputError
from opcli.host import Array, widened
from opcli.host.memory import format_size
from opcli.ops.declare import MASK, Kind, Role, Tensor
from opcli.ops.job import Job
from opcli.ops.plan import Size, Spec, Specs, agreed
from opcli.storage.source import ArraySource, Source, as_bfloat16
from opcli.storage.spelling import Form, level_name
from opcli.storage.versions import Version

MOST_UNWRITTEN = 256 * 10**9  # bytes of fill values that are still worth streaming


class Prepared(NamedTuple):
    bound: Bound
    stored: Mapping[str, Source]
    """The inputs as they are stored."""
    members: Mapping[str, Member]
    """Where each tensor, and each level of the LoD, was found."""
    settings: Mapping[str, Setting]
    unused_tensors: list[str]
    unused_attributes: list[str]
    files: set[Version]
    """Every file that the run reads."""


def check_written(source: Source) -> None:
    if source.nbytes > MOST_UNWRITTEN and source.unwritten() > MOST_UNWRITTEN:
        raise InputError(
            f"{source.label} claims the shape {list(source.shape)}, but {format_size(source.unwritten())} "
            "of it was never written to the file"
        )


def as_meant(source: Source, uint16: str | None) -> Source:
    """Float data that is stored as uint16, as what the user says that it is."""
    if (source.dtype.kind, source.dtype.itemsize) != ("u", 2) or uint16 == "integer":
        return source
    if uint16 is None:
        raise InputError(
            f"{source.label} is uint16, which is how Paddle and NumPy hand out bfloat16. "
            "Say which it is, with --uint16 bfloat16 or --uint16 integer"
        )
    return as_bfloat16(source)


@contextmanager
def _naming(label: str) -> Iterator[None]:
    """Operators know nothing of files, so the input's name is put before what they refuse."""
    try:
        yield
    except InputError as error:
        if label and label not in str(error):
            error.args = (f"{label}: {error}",)
        raise


def _open(binding: Binding, tensors: Mapping[str, Tensor], shards: Mapping[str, Source]) -> dict[str, Source]:
    sources = {}
    for name, tensor in tensors.items():
        if name not in shards and name not in binding.members:
            if not tensor.optional:
                raise binding.missing(tensor)
            continue
        source = shards[name] if name in shards else binding.members[name].source
        if source.sparse:
            raise InputError(f"{source.label} is row-sparse (a SelectedRows), and {name} must be dense")
        sources[name] = (
            as_meant(source, binding.request.uint16) if tensor.kind is Kind.FLOAT and not tensor.counts else source
        )
    return sources


def _specs(sources: Mapping[str, Source]) -> dict[str, Spec]:
    return {name: Spec(source.label, source.shape, source.dtype) for name, source in sources.items()}


def _lod(binding: Binding, sources: dict[str, Source], attrs: Mapping[str, Any]) -> tuple[list[Found], int]:
    """The data's LoD, and its leading axes. Lists of one length become a LoD in `sources` if one is needed."""
    operator = binding.request.operator
    data = operator.inputs[0]
    found = find_lod(binding, data.name, sources[data.name].lod) if data.lod else []
    by_rows = [t.name for t in operator.reads(binding.request.grad) if t.name in sources and t.role is Role.ROW]
    if found:
        sources |= {name: sources[name].ragged() for name in by_rows if sources[name].rows != sources[data.name].rows}
    axes = leading_axes(operator, _specs(sources), attrs, bool(found))
    if operator.pools and axes == 1 and not found:
        sources |= {name: sources[name].ragged() for name in by_rows}
        if not (found := find_lod(binding, data.name, sources[data.name].lod)):
            offsets = replace(
                data, name=level_name(data.name, 0), help="the LoD offsets, such as [0, 3, 5]", also=(), otherwise=()
            )
            raise binding.missing(offsets, f". A padded batch [B, T, ...] needs a {MASK.name} [B, T] instead")
    if found and axes > 1:
        batch, first = sources[data.name].rows, found[0]
        if not (
            MASK.name in sources
            and first.form is Form.LENGTHS
            and first.source.nbytes == batch * first.source.dtype.itemsize
        ):
            way_out = f"--ignore {first.member.name if first.member else level_name(data.name, 0)}"
            raise InputError(
                f"{first.source.label} cuts rows into sequences, but {data.name} has the shape "
                f"{list(sources[data.name].shape)} "
                f"of a padded batch. Give its padding as a {MASK.name} [B, T], and {way_out}"
            )
        return [], axes  # the mask says the same, and more
    return found, axes


def _read_whole(tensor: Tensor, source: Source) -> Array:
    values = source.whole().reshape(-1, 1)
    source.verify()
    return widened(values) if tensor.kind is Kind.FLOAT else convert(values, INT64, source.label, source.shape)


def prepare(binding: Binding) -> Prepared:
    request, operator, label = binding.request, binding.request.operator, binding.main.label if binding.main else ""
    settings = attributes.resolve(request, binding.containers)
    attrs = {name: setting.value for name, setting in settings.items()}
    shards, recorded = open_shards(binding, attrs)
    attrs, given = (
        attrs | recorded,
        frozenset(name for name, setting in settings.items() if setting.origin != "default"),
    )
    with _naming(label):
        changes = dict(operator.select(frozenset((*binding.members, *shards)), attrs, given))
    changes |= {operator.incoming.name: None} if request.grad_ones else {}
    tensors = {t.name: chosen for t in operator.reads(request.grad) if (chosen := changes.get(t.name, t))}
    stored = _open(binding, tensors, shards)
    data = operator.inputs[0].name
    found, axes = _lod(binding, stored, attrs)
    members = {name: binding.members[name] for name in stored if name not in shards}
    members |= {level_name(data, at): level.member for at, level in enumerate(found) if level.member}
    files = unhonoured.check(binding, members, set(members.values()), len(stored[data].shape) if data in stored else 2)
    for source in (
        *(level.source for level in found),
        *(each for name, each in stored.items() if tensors[name].role is Role.ROW),
    ):
        check_written(source)
    lod: list[Offsets] = checked_levels(data, stored[data].rows, [level[:2] for level in found]) if found else []
    for name, source in stored.items():
        if lod and source.lod and name != data and tensors[name].role is Role.ROW:
            lod[-1].require_equal(Offsets(source.lod[-1], Form.OFFSETS, source.rows))
    inputs, floats = _specs(stored), [name for name in stored if tensors[name].kind is Kind.FLOAT]
    forward = [name for name in floats if any(name == tensor.name for tensor in operator.inputs)]
    with _naming(label):
        batch = lod[-1].sequences if lod else stored[data].rows if operator.pools else None
        shapes = fit(
            operator,
            tensors,
            inputs,
            axes,
            {} if batch is None else {SEQUENCES: Size(batch, f"the sequences of {data}")},
        )
        dtype = float_type([inputs[name].dtype for name in forward or floats])
        specs = Specs(operator.name, request.grad, request.compat == "paddle", attrs, inputs, shapes.sizes, dtype)
        survey = operator.survey(specs, lambda name: _read_whole(tensors[name], stored[name]))
        plan = make_plan(request, tensors, replace(specs, sizes=agreed(specs.sizes, survey.sizes)), shapes, len(lod))
    cuts: Level = lod[-1] if lod else Regular(*blocks.regular(shapes.lead))
    job = Job(plan, shapes.lead, cuts.sequences, plan.attrs, None, survey.found)
    sources = {name: source.merged(shapes.merges[name]) for name, source in stored.items()}
    if request.grad_ones:
        slot = plan.inputs[operator.incoming.name]
        shape = job.rows if slot.tensor.role is Role.ROW else job.sequences, slot.width
        sources[slot.tensor.name] = ArraySource(f"{slot.label} (ones)", np.broadcast_to(np.ones((), dtype), shape))
    bound = Bound(request, job, sources, lod, cuts)
    bound = bound._replace(job=labels.settle(job, lambda: blocks.of_indices(bound)))
    for name, value in bound.job.attrs.items():
        if value is not settings[name].value and settings[name].origin == "default":
            settings[name] = Setting(value, "labels" if name in plan.derived else "tensors" if value else "default")
        settings[name] = settings[name]._replace(value=value)
    holders = (*binding.containers, *(member.container for member in binding.explicit.values()))
    files |= {holder.version for holder in holders if holder.version}
    files = files.union(*(source.files for source in (*stored.values(), *(level.source for level in lod))))
    binding.files.admit(files)
    return Prepared(bound, stored, members, settings, *binding.unused(set(members.values())), files)


def with_table_rows(bound: Bound) -> Bound:
    """Find the rows in use, if the gradient is to be sparse or a table is remote or over the budget."""
    plan = bound.job.plan
    held = [
        bound.sources[name]
        for step in plan.steps
        for name, slot in step.reads.items()
        if slot.tensor.role is Role.TABLE
    ]
    large = any(each.remote or (each.nbytes > bound.request.memory and not each.in_memory) for each in held)
    for name, slot in plan.outputs.items():
        if slot.tensor.role is Role.TABLE and not bound.sources[name.removesuffix("@GRAD")].in_memory:
            large |= slot.shape[0] * slot.width * slot.dtype.itemsize > bound.request.memory
    if plan.operator.table_rows is None or not (plan.sparse or large):
        return bound
    return bound._replace(job=tables.narrowed(bound.job, blocks.of_indices(bound)))
