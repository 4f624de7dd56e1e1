"""Checks a bound request against the operator's declaration, and settles every shape and type."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from opcli.engine import attributes
from opcli.engine.attributes import Setting
from opcli.engine.bind import Binding
from opcli.engine.bind_lod import find_lod
from opcli.engine.convert import INT64, float_type
from opcli.engine.inputs import Input, declared_shape, fit, ones, type_for
from opcli.engine.offsets import Offsets
from opcli.engine.prefetch import open_shards
from opcli.engine.request import Request
from opcli.errors import InputError
from opcli.host.clock import Clock
from opcli.host.memory import format_size
from opcli.ops.declare import GRAD, Kind, Role, Tensor
from opcli.ops.job import Job
from opcli.storage.sink import Layout
from opcli.storage.source import Source

MOST_UNWRITTEN = 256 * 10**9  # bytes of fill values that are still worth streaming
READ_AROUND = 128 << 10  # bytes that the system reads from a disk for one touched entry


@dataclass
class Plan:
    request: Request
    job: Job
    inputs: dict[str, Input]
    lod: list[Offsets]
    settings: dict[str, Setting]
    ignored: list[str] = field(default_factory=list)
    files: set[Path] = field(default_factory=set)
    """Every file that the run reads."""

    @cached_property
    def outputs(self) -> list[Tensor]:
        job = self.job
        absent = {tensor.name + GRAD for tensor in job.operator.inputs if tensor.optional and tensor.name not in job}
        return [tensor for tensor in job.operator.writes(job.grad) if tensor.name not in job.omitted | absent]

    @cached_property
    def rows(self) -> int:
        tensor = next(t for t in (*(i.tensor for i in self.inputs.values()), *self.outputs) if t.role is Role.ROW)
        return (declared_shape(tensor, self.job) or (1,))[0]

    @property
    def by_sequence(self) -> bool:
        return any(tensor.role is Role.SEQUENCE for tensor in self.job.operator.outputs)

    def read(self, *roles: Role) -> dict[str, Input]:
        return {n: i for n, i in self.inputs.items() if i.tensor.role in roles and n not in self.job.unread}

    def is_sparse(self, tensor: Tensor) -> bool:
        return self.job.sparse and tensor.name == self.job.operator.sparse + GRAD

    def layout(self, tensor: Tensor) -> Layout:
        job = self.job
        if tensor.name in job.constants:
            return Layout(job.constants[tensor.name].shape, job.constants[tensor.name].dtype)
        shape = declared_shape(tensor, job)
        dtype = job.dtypes.get(tensor.name, job.dtype if tensor.kind is Kind.FLOAT else INT64)
        if self.is_sparse(tensor):
            return Layout((job.rows_held(tensor.shape.split()[0]), *shape[1:]), dtype)
        return Layout(shape, dtype, tensor.name in job.picks or tensor.role is Role.TABLE)

    def levels(self, tensor: Tensor) -> dict[str, Offsets]:
        """The LoD that an output takes over."""
        return {f"{tensor.name}@LOD{at}": level for at, level in enumerate(self.lod[tensor.lod] if tensor.lod else ())}

    def layouts(self) -> dict[str, Layout]:
        """Everything that is written."""
        layouts = {}
        for tensor in self.outputs:
            layouts[tensor.name] = self.layout(tensor)
            layouts |= {name: Layout((level.sequences + 1,), INT64) for name, level in self.levels(tensor).items()}
            if self.is_sparse(tensor):
                layouts[f"{tensor.name}@ROWS"] = Layout((layouts[tensor.name].rows,), INT64)
                layouts[f"{tensor.name}@HEIGHT"] = Layout((), INT64)
        return layouts

    def forward_for(self, name: str) -> "Plan":
        """The forward pass that gives the one stored result `name`."""
        operator = self.job.operator
        inputs = {tensor.name: self.inputs[tensor.name] for tensor in operator.inputs if tensor.name in self.inputs}
        job = replace(self.job, grad=False, unread=set(), picks={}, omitted=self.job.omitted - {name}, recomputed="")
        return replace(self, job=job, inputs=inputs)


def _choose(binding: Binding, job: Job) -> dict[str, Source]:
    """Open the inputs that the job uses, and refuse if one is missing."""
    request, operator = binding.request, job.operator
    shards = open_shards(job, binding)
    job.present = {*binding.members, *shards}
    job.needed = {tensor.name for tensor in operator.reads(job.grad) if not tensor.optional}
    if request.grad_ones:
        job.drop(operator.incoming.name)
    operator.choose(job)
    sources = {}
    for tensor in operator.reads(job.grad):
        if tensor.name in shards:
            sources[tensor.name] = shards[tensor.name]
        elif tensor.name in job:
            sources[tensor.name] = binding.members[tensor.name].source
            binding.used.add(binding.members[tensor.name])
        elif tensor.name in job.needed:
            raise binding.missing(tensor)
    job.given = dict(sources)
    return sources


def _lod(binding: Binding, job: Job, tensor: Tensor, source: Source) -> list[Offsets]:
    levels = find_lod(binding, tensor.name)
    pooled = next((output for output in job.operator.outputs if output.role is Role.SEQUENCE), None)
    if pooled and not levels:
        raise binding.missing(replace(tensor, name=f"{tensor.name}@LOD0", help="the LoD offsets, such as [0, 3, 5]"))
    total, counted = source.rows, f"rows of {tensor.name}"
    for at, level in reversed(list(enumerate(levels))):
        check_written(level.source)
        level.check(total, counted)
        total, counted = level.sequences, f"sequences of {tensor.name}@LOD{at}"
    if pooled:
        job.fix(pooled.shape.split()[0], levels[-1].sequences, f"the sequences of {tensor.name}")
    return levels


def check_written(source: Source) -> None:
    if source.nbytes > MOST_UNWRITTEN and source.unwritten > MOST_UNWRITTEN:
        raise InputError(
            f"{source.label} claims the shape {list(source.shape)}, but {format_size(source.unwritten)} "
            "of it was never written to the file"
        )


def make_plan(binding: Binding, clock: Clock | None = None) -> Plan:
    request, operator = binding.request, binding.request.operator
    settings = attributes.resolve(request, binding.containers)
    job = Job(
        operator,
        request.grad,
        request.compat == "paddle",
        label=binding.main.label if binding.main else "",
        clock=clock or Clock(),
        attrs={name: setting.value for name, setting in settings.items()},
        defaulted={name for name, setting in settings.items() if setting.origin == "default"},
    )
    sources = _choose(binding, job)
    tensors = [tensor for tensor in operator.reads(job.grad) if tensor.name in sources]
    floats = [tensor for tensor in tensors if tensor.kind is Kind.FLOAT]
    job.dtype = float_type([sources[t.name].dtype for t in [t for t in floats if t in operator.inputs] or floats])
    plan = Plan(request, job, {}, [], settings)
    for tensor in tensors:
        source, job.shapes[tensor.name] = fit(tensor, sources[tensor.name], job)
        source.threads = request.thread_count
        plan.inputs[tensor.name] = Input(tensor, source, job.shapes[tensor.name], type_for(tensor, source.dtype, job))
        if tensor.lod:
            plan.lod = _lod(binding, job, tensor, source)
    job.read = lambda name: plan.inputs[name].whole(on_host=True)
    job.sparse = job.grad and bool(operator.sparse) and bool(job.attrs["is_sparse"])
    operator.plan(job)
    if request.grad_ones:
        incoming = operator.incoming
        job.shapes[incoming.name] = shape = declared_shape(incoming, job)
        source = ones(incoming.name, shape, job.dtype)
        plan.inputs[incoming.name] = Input(incoming, source, shape, job.dtype)
    for name, given in plan.read(Role.ROW, Role.SEQUENCE).items():
        check_written(given.source)
        given.source.scattered = name in job.picks and given.source.row_bytes > job.picks[name] * READ_AROUND
    for name, value in job.attrs.items():
        if value is not settings[name].value:
            settings[name] = Setting(value, "tensors" if settings[name].origin == "default" else settings[name].origin)
    plan.ignored = binding.unused()
    plan.files = {container.path for container in binding.containers if container.path}
    plan.files |= {member.container.path for member in binding.explicit.values() if member.container.path}
    for source in (*sources.values(), *(level.source for level in plan.lod)):
        plan.files |= source.files
    return plan
