"""Finds a job's tensors and attributes under any of their spellings, and refuses what would be left behind."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from opcli.engine.bind import attributes, unhonoured
from opcli.engine.bind.attributes import Setting
from opcli.engine.bind.lod import bind_lod
from opcli.engine.bind.shards import open_shards
from opcli.engine.bind.tensors import Binding
from opcli.engine.plan.compiler import Options, declarations
from opcli.engine.request import Request
from opcli.errors import InputError, Option
from opcli.host import INT64, Array, widened
from opcli.ops.plan import Spec
from opcli.ops.tensors import Kind, Role, Tensor
from opcli.storage.convert import convert
from opcli.storage.files import Files
from opcli.storage.members import Member
from opcli.storage.offsets import Offsets
from opcli.storage.source import Container, Source, as_bfloat16, check_written
from opcli.storage.versions import Version


@dataclass(frozen=True)
class Inputs:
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


def bind(request: Request, main: Container | None, files: Files) -> Inputs:
    binding = Binding(request, main, files)
    label = main.label if main else ""
    settings = attributes.resolve(request, binding.containers)
    attrs = {name: setting.value for name, setting in settings.items()}
    shards, recorded = open_shards(binding, attrs)
    options = Options(
        attrs=attrs | recorded,
        given=frozenset(name for name, setting in settings.items() if setting.origin != "default"),
        grad=request.grad,
        grad_ones=request.grad_ones,
        compat=request.compat == "paddle",
        outputs=request.outputs,
    )
    with naming(label):
        tensors = declarations(request.operator, (*binding.members, *shards), options)
    members = {name: binding.members[name] for name in tensors if name in binding.members and name not in shards}
    stored = {}
    for name, tensor in tensors.items():
        if name in shards or name in members:
            stored[name] = _checked(shards.get(name) or members[name].source, tensor, request.uint16)
        elif not tensor.optional:
            raise binding.missing(tensor)
    stored, lod, lod_members = bind_lod(binding, stored, options.attrs)
    used = {*members.values(), *lod_members}
    data = stored.get(request.operator.inputs[0].name)
    versions = unhonoured.check(binding, members, used, len(data.shape) if data else 2)
    holders = (*binding.containers, *(member.container for member in binding.explicit.values()))
    versions |= {holder.version for holder in holders if holder.version}
    versions = versions.union(*(source.files for source in (*stored.values(), *(level.source for level in lod))))
    files.admit(versions)
    unused_tensors, unused_attributes = binding.unused(used)
    return Inputs(
        label=label,
        options=options,
        settings=settings,
        tensors=tensors,
        stored=stored,
        lod=lod,
        members=members,
        lod_members=lod_members,
        unused_tensors=unused_tensors,
        unused_attributes=unused_attributes,
        files=versions,
    )
