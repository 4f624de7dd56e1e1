"""Finds a job's tensors and attributes under any of their spellings, and refuses what would be left behind."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from opcli.engine.bind import attributes, model, unhonoured
from opcli.engine.bind.attributes import Setting
from opcli.engine.bind.axis import class_axis, with_classes_last
from opcli.engine.bind.labels import INPUT_IDS, Labels, is_named
from opcli.engine.bind.lod import Rows, bind_lod, imply_rows
from opcli.engine.bind.shards import open_shards
from opcli.engine.bind.tensors import Binding, Probe
from opcli.engine.plan.compiler import Options, declarations
from opcli.engine.request import Request
from opcli.errors import InputError, Option
from opcli.host import INT64, Array, widened
from opcli.ops.losses import LOSS_MASK, SHIFT, missing_shift
from opcli.ops.specs import Spec
from opcli.ops.tensors import Kind, Role, Tensor
from opcli.storage.container import Container
from opcli.storage.convert import convert
from opcli.storage.files import Files
from opcli.storage.members import Member
from opcli.storage.offsets import Offsets
from opcli.storage.source import FirstRows, Source, as_bfloat16, check_written
from opcli.storage.versions import Version


class Inputs(NamedTuple):
    label: str
    options: Options
    settings: Mapping[str, Setting]
    tensors: Mapping[str, Tensor]
    stored: Mapping[str, Source]
    """The tensors as they are stored."""
    lod: list[Offsets]
    members: Mapping[str, Member]
    """Where each tensor was found."""
    lod_members: list[Member]
    """Where each level of the LoD was found, unless it is stored with the data."""
    unused_tensors: list[str]
    unused_attributes: list[str]
    files: set[Version]
    """Every file that the run reads."""
    containers: list[Container]
    """The input, the `--with` files, and those that tensors are bound from."""
    probes: list[Probe]
    is_repeatable: bool
    """A later call can be bound in the same way, if its probes find the same."""
    is_for_one_shape: bool
    """That call must have the same shapes, too."""

    @property
    def specs(self) -> dict[str, Spec]:
        return {name: Spec(source.label, source.shape, source.dtype) for name, source in self.stored.items()}

    def values(self, name: str) -> Array:
        """A whole tensor as a column, for an operator's survey."""
        source = self.stored[name]
        container, member = self.members[name]
        container.note_values(member)
        column = source.whole().reshape(-1, 1)
        source.verify()
        is_float = self.tensors[name].kind is Kind.FLOAT
        return widened(column) if is_float else convert(column, INT64, source.label, source.shape)


@contextmanager
def naming(label: str) -> Iterator[None]:
    """Operators know nothing of files, so the input's name is put before what they refuse."""
    try:
        yield
    except InputError as error:
        if label not in str(error):
            error.prefix(f"{label}: ")
        raise


def _checked(source: Source, tensor: Tensor, uint16: str | None) -> Source:
    """Float data that is stored as uint16 becomes what the user says that it is."""
    if source.sparse:
        raise InputError(f"{source.label} is row-sparse, and {tensor.name} must be dense")
    if tensor.role is Role.ROW:
        check_written(source)
    is_data = tensor.kind is Kind.FLOAT and not tensor.numerics.counts
    if not is_data or (source.dtype.kind, source.dtype.itemsize) != ("u", 2) or uint16 == "integer":
        return source
    if uint16 is None:
        problem = f"{source.label} is uint16, which is how Paddle and NumPy hand out bfloat16. Say which it is, with "
        raise InputError(problem, Option("uint16", "bfloat16"), " or ", Option("uint16", "integer"))
    return as_bfloat16(source)


def _require_shift(binding: Binding, rows: Rows) -> None:
    """Rows of text need `shift` said either way. For a padded batch, the operator asks itself."""
    operator = binding.request.operator
    if not (operator.label or LOSS_MASK.name in binding.members):
        return
    if rows.is_packed:
        raise missing_shift("the labels of packed rows")
    if rows.lod and rows.sources[operator.inputs[0].name].storage == "column" and not rows.members:
        raise missing_shift("labels in list columns")
    if is_named(binding.members.get(operator.label), INPUT_IDS):
        raise missing_shift(f"{INPUT_IDS} as labels")


def _sources(
    binding: Binding, tensors: Mapping[str, Tensor], shards: Mapping[str, Source], classes: Mapping[str, int]
) -> dict[str, Source]:
    stored = {}
    for name, tensor in tensors.items():
        if name in shards or name in binding.members:
            source = _checked(shards.get(name) or binding.members[name].source, tensor, binding.request.uint16)
            stored[name] = FirstRows(source, classes[name]) if source.rows > classes.get(name, source.rows) else source
        elif not tensor.optional:
            raise binding.missing(tensor)
    return stored


def bind(request: Request, main: Container | None, files: Files) -> Inputs:
    operator = request.operator
    binding = Binding(request, main, files)
    label = main.label if main else ""
    taken = model.take(binding)
    settings = attributes.resolve(request, binding.containers, taken.settings)
    if operator.loss:
        settings[SHIFT.name] = Labels(binding, settings, taken.kind).shift
    attrs = {name: setting.value for name, setting in settings.items()}
    if request.compat and request.grad and operator.pools:
        imply_rows(binding)
    shards, recorded = open_shards(binding, attrs)
    options = Options(
        attrs=attrs | recorded,
        given=frozenset(name for name, setting in settings.items() if setting.origin != "default"),
        grad=request.grad,
        grad_ones=request.grad_ones,
        compat=request.compat == "paddle",
        outputs=request.outputs,
        also=request.also,
        narrows=request.narrows,
    )
    with naming(label):
        tensors = declarations(operator, (*binding.members, *shards), options)
    members = {name: binding.members[name] for name in tensors if name in binding.members and name not in shards}
    stored = _sources(binding, tensors, shards, taken.classes)
    if (axis := class_axis(operator, stored, attrs)) is not None:
        stored = with_classes_last(stored, tensors, axis)
    rows = bind_lod(binding, stored, options.attrs)
    used = {*members.values(), *rows.members, *(probe.members[0] for probe in binding.probes if probe.gives)}
    unhonoured.check_ignored(binding)
    unhonoured.check_tables(binding, members, taken.layers)
    unhonoured.Beside(binding, used, rows, options.attrs).check()
    if operator.loss and attrs[SHIFT.name] is None and not options.compat:
        with naming(label):
            _require_shift(binding, rows)
    holders = (*binding.containers, *(member.container for member in binding.explicit.values()))
    versions = taken.files | {holder.version for holder in holders if holder.version}
    probed = (member.source for probe in binding.probes for member in probe.members)
    sources = *rows.sources.values(), *(level.source for level in rows.lod), *probed
    versions = versions.union(*(source.files for source in sources))
    files.admit(versions)
    unused_tensors, unused_attributes = binding.unused(used, taken.folders)
    binding.is_repeatable &= axis is None or not binding.probes  # a later call's probes would see the stored order
    return Inputs(
        label=label,
        options=options._replace(packed_axes=rows.axes if rows.is_packed else 0, class_axis=axis),
        settings=settings,
        tensors=tensors,
        stored=rows.sources,
        lod=rows.lod,
        members=members,
        lod_members=rows.members,
        unused_tensors=unused_tensors,
        unused_attributes=unused_attributes,
        files=versions,
        containers=list(dict.fromkeys(holders)),
        probes=binding.probes,
        is_repeatable=binding.is_repeatable and not shards and not (request.model or request.target_model),
        is_for_one_shape=binding.is_for_one_shape,
    )
