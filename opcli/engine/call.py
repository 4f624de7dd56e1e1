"""From arrays to arrays.

A call is bound and compiled only if no earlier call's `Recipe` fits it. Either way a recipe then runs it, so what it
gives does not depend on earlier calls.
"""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

from numpy import ndarray

from opcli.devices import open_device
from opcli.engine.bind import Inputs, bind
from opcli.engine.prepare import compiled, with_labels
from opcli.engine.request import Request
from opcli.engine.run import blocks, results, tables
from opcli.engine.run.blocks import Bound
from opcli.engine.run.loop import run_job
from opcli.engine.run.whole import run_whole
from opcli.errors import InputError, UnusedWarning
from opcli.host import Shape
from opcli.host.memory import parse_size
from opcli.kernels.axes import moved_to_end
from opcli.kernels.launch import HOST, Threads
from opcli.ops.job import Job
from opcli.storage.arrays import Arrays, ArraySink, as_array
from opcli.storage.files import Files
from opcli.storage.moved import Moved
from opcli.storage.offsets import checked_levels, count_sequences, held_levels
from opcli.storage.source import ArraySource, bits_as_bfloat16
from opcli.storage.spelling import level_name

BUDGET = 8 << 30  # arrays that need no conversion cost nothing to slice, so blocks may be large
MOST_CALLERS = 256
MOST_SIGNATURES = 256
MOST_RECIPES = 32
EXACT = frozenset((int, bool, str, type(None)))
"""Equal values of one of these types are the same. 0.0 and −0.0 are not."""


def _in_blocks(bound: Bound, resident: Any) -> dict[str, Any]:
    request = bound.request
    device = open_device(request.device, request.threads, resident)
    if device.budget and resident is None and request.memory == BUDGET:
        bound = bound._replace(request=replace(request, memory=device.budget))
    with device:
        bound = tables.narrowed(with_labels(bound))
        sink = ArraySink(results.layouts_of(bound), device.launcher if resident else HOST)
        run_job(bound, device, sink)
        return sink.arrays()


@cache
def _foreign() -> Any:
    """Imported at the first call on a GPU."""
    from opcli.devices import foreign

    return foreign


class Recipe:
    """A program, where a call's tensors go in it, and all that binding saw of them. It holds none of their data."""

    def __init__(self, request: Request, inputs: Inputs, container: Arrays) -> None:
        program, job = compiled(request, inputs)
        self.program = program
        self.found = job.found
        self.unused = inputs.unused_tensors
        self._request = request
        self._cpu = Threads(request.threads)
        self._last: tuple[list[Shape], Job | None] = [], None
        """The shapes that the guards last passed."""
        levels = {level_name(request.operator.inputs[0].name, at): each for at, each in enumerate(inputs.lod_members)}
        members = {**inputs.members, **levels}
        self._members = [(name, member.name, member.source.dtype) for name, member in members.items()]
        """For each input and each level of the LoD: its name, its key in the call, and its type."""
        self._probes = [(probe._replace(members=()), [each.name for each in probe.members]) for probe in inputs.probes]
        found = [probe.gives for probe in inputs.probes if probe.gives]
        self._forms = {name: level.form for name, level in zip(found or levels, inputs.lod, strict=True)}
        self._shapes = [member.source.shape for member in members.values()] if inputs.is_for_one_shape else None
        stored = inputs.stored
        self._bfloat16 = [name for name, each in inputs.members.items() if stored[name].dtype != each.source.dtype]
        self._moved = [name for name, source in stored.items() if isinstance(source, Moved)]
        probed = [member for probe in inputs.probes for member in probe.members]
        self._others = container.looks(but=[member.name for member in (*members.values(), *probed)])
        sources = Bound.of(request, program, job, inputs.stored, []).sources
        self._each_row, self._each_sequence = blocks.item_bytes(program, program.whole, sources)
        converted = (name for name in program.tables if sources[name].dtype != program.inputs[name].dtype)
        self._budget = request.memory - sum(sources[name].nbytes for name in converted)

    def run(self, tensors: Mapping[str, Any], derived: dict[str, Any], resident: Any) -> dict[str, Any] | None:
        """The results, or None if the recipe does not fit. `resident` is the launcher for the tensors' GPU, if any."""
        for key, look, seen in self._others:
            if look(key, tensors[key]) != seen:
                return None
        arrays = {}
        shapes = []
        for name, key, dtype in self._members:
            if type(array := tensors[key]) is not ndarray:
                array = as_array(key, array, self._request.device)
            if array.dtype is not dtype and array.dtype != dtype:
                return None
            arrays[name] = array
            shapes.append(array.shape)
        for name in self._bfloat16:
            arrays[name] = bits_as_bfloat16(arrays[name])
        for name in self._moved:
            if arrays[name].ndim != self.program.axes + 1:
                return None
            launcher = self._cpu if type(arrays[name]) is ndarray else resident
            arrays[name] = moved_to_end(launcher, arrays[name], self.program.class_axis or 0)
        if self._probes and not self._probe(tensors, arrays):
            return None
        levels = []
        for name in self._forms:
            levels.append((arrays[name], self._forms[name]))
        program = self.program
        last_shapes, job = self._last
        if job is None or shapes != last_shapes or self._probes:
            if self._shapes not in (None, shapes):
                return None
            if not (counts := program.measure(arrays, count_sequences(*levels[-1]) if levels else None)):
                return None
            job = Job(program, *counts, program.attrs, self.found)
            self._last = shapes, job
        if derived:
            job = Job(program, job.lead, job.rows, job.sequences, {**program.attrs, **derived}, job.found)
        rows = job.rows
        launcher = self._cpu if self._request.device == "cpu" else resident
        if launcher is None or rows * self._each_row + job.sequences * self._each_sequence > self._budget:
            return _in_blocks(self._bound(job, arrays), resident)
        try:
            is_checked = program.checks_offsets and job.sequences > 0
            lod = held_levels(levels, rows, launcher, is_checked) if levels else []
            return run_whole(program, job, arrays, lod, launcher)
        except Exception:
            self._bound(job, arrays)  # which refuses bad offsets, and they come first
            raise

    def _probe(self, tensors: Mapping[str, Any], arrays: dict[str, Any]) -> bool:
        """Whether each probe finds what it did before. The offsets that one finds are added to `arrays`."""
        for probe, keys in self._probes:
            try:
                found = probe.look(*(ArraySource(key, as_array(key, tensors[key])) for key in keys))
            except InputError:
                return False
            if type(found) is not type(probe.found) or (not probe.gives and found != probe.found):
                return False
            if probe.gives:
                arrays[probe.gives] = found
        return True

    def _bound(self, job: Job, arrays: Mapping[str, Any]) -> Bound:
        keys = {name: key for name, key, _ in self._members}
        stored = {name: ArraySource(keys.get(name, name), array) for name, array in arrays.items()}
        levels = [(stored.pop(name), form) for name, form in self._forms.items()]
        lod = checked_levels(self.program.operator.inputs[0].name, job.rows, levels)
        return Bound.of(self._request, self.program, job, stored, lod)


class Caller:
    """`opcli.run` with all its arguments but the tensors and the attributes."""

    def __init__(self, request: Request, warns: bool) -> None:
        self._request = request
        self._warns = warns
        self._declared = {attribute.name: attribute for attribute in request.operator.attributes}
        self._recipes: dict[tuple[Any, ...], list[Recipe]] = {}

    def __call__(self, tensors: Mapping[str, Any], flags: Mapping[str, Any], resident: Any = None) -> dict[str, Any]:
        if type(tensors) is not dict and not isinstance(tensors, Mapping):
            raise InputError(f"the tensors must be a mapping from names to arrays, not {type(tensors).__name__}")
        if self._request.device == "gpu" and resident is None:
            tensors, resident = _foreign().adopt(tensors)
            if resident:
                return _foreign().in_place(resident, self, tensors, flags, resident)
        derived = {}
        signature: tuple[Any, ...] = tuple(tensors)
        for name, value in flags.items():
            attribute = self._declared.get(name)
            if attribute and attribute.derive and value is not None:  # each job brings it, so a program serves any
                derived[name] = attribute.from_flag(value)
                value = "derived"
            elif type(value) not in EXACT:
                value = repr(attribute.from_flag(value)) if attribute else None
            signature += ((name, type(flags[name]), value),)
        for recipe in self._recipes.get(signature, ()):
            if (outputs := recipe.run(tensors, derived, resident)) is not None:
                unused = recipe.unused
                break
        else:
            outputs, unused = self._first_call(tensors, flags, resident, signature)
        if unused and self._warns and (unused := [name for name in unused if name not in self._request.ignore]):
            warnings.warn(UnusedWarning.of(unused), stacklevel=5 if resident else 3)
        return outputs

    def _first_call(
        self, tensors: Mapping[str, Any], flags: Mapping[str, Any], resident: Any, signature: tuple[Any, ...]
    ) -> tuple[dict[str, Any], list[str]]:
        request = replace(self._request, flags=flags)
        with Files() as files:
            inputs = bind(request, container := Arrays(tensors, request.device), files)
            if not inputs.is_repeatable:  # as when a table lies in files, which each call opens anew
                bound = Bound.of(request, *compiled(request, inputs), inputs.stored, inputs.lod)
                return _in_blocks(bound, resident), [name for name in inputs.unused_tensors if name in tensors]
        recipe = Recipe(replace(request, flags={}), inputs, container)
        if len(self._recipes) >= MOST_SIGNATURES:
            self._recipes.clear()
        if recipe.found is None:
            self._recipes[signature] = [recipe, *self._recipes.get(signature, ())][:MOST_RECIPES]
        outputs = recipe.run(tensors, {}, resident)
        assert outputs is not None
        return outputs, recipe.unused


@lru_cache(MOST_CALLERS, typed=True)
def caller(operator: str, *, memory: str | int | None = None, warns: bool = True, **options: Any) -> Caller:
    """`options` are fields of `Request`."""
    return Caller(Request(operator, memory=BUDGET if memory is None else parse_size(memory), **options), warns)


def run(request: Request, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """For the checks and the benchmark, which know that some of their tensors are not used."""
    options = {name: getattr(request, name) for name in ("grad", "grad_ones", "device", "threads", "compat")}
    return caller(request.name, warns=False, **options)(tensors, request.flags)
