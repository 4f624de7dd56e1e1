"""From arrays to arrays.

A call is bound and compiled only if no earlier call's `Recipe` fits it. Either way a recipe then runs it, so what it
gives does not depend on earlier calls.
"""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from opcli.devices import open_device
from opcli.engine.bind import Inputs, attributes, bind
from opcli.engine.plan.program import ROW, SEQUENCE
from opcli.engine.prepare import compiled, with_labels
from opcli.engine.request import Request
from opcli.engine.run import blocks, results, survey, tables
from opcli.engine.run.blocks import Bound
from opcli.engine.run.loop import run_job
from opcli.engine.run.whole import run_whole
from opcli.errors import InputError, UnusedWarning
from opcli.host import BFLOAT16, memory
from opcli.host.memory import parse_size
from opcli.kernels.launch import HOST, Threads
from opcli.ops.job import Job
from opcli.storage.arrays import Arrays, ArraySink, as_array, fingerprint
from opcli.storage.files import Files
from opcli.storage.offsets import checked_levels, count_sequences, held_levels
from opcli.storage.source import ArraySource, Source

BUDGET = 8 << 30  # arrays that need no conversion cost nothing to slice, so blocks may be large
MOST_CALLERS, MOST_SIGNATURES, MOST_RECIPES = 256, 256, 32
PLAIN = frozenset((int, float, bool, str, type(None)))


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


class Recipe:
    """A program, where a call's tensors go in it, and all that binding saw of them. It holds none of their data."""

    def __init__(self, request: Request, inputs: Inputs, container: Arrays) -> None:
        self.request = request
        self.program, job = compiled(request, inputs)
        self.found = job.found
        self.unused = [name for name in inputs.unused_tensors if name not in request.ignore]
        self._inputs = [
            (name, member.name, member.source.dtype, inputs.stored[name].dtype is not member.source.dtype)
            for name, member in inputs.members.items()
        ]
        self._levels = [(member.name, member.source.dtype) for member in inputs.lod_members]
        self._forms = [level.form for level in inputs.lod]
        used = [member.name for member in (*inputs.members.values(), *inputs.lod_members)]
        self._seen = container.fingerprints(but=used) if self.found is None else {}
        self._cpu = Threads(request.threads)
        self._reads_labels = survey.looks_at_labels(self.program)
        sources = Bound.of(request, self.program, job, inputs.stored, []).sources
        self._each_row, self._each_sequence = blocks.item_bytes(self.program, self.program.whole, sources)
        self._result_bytes = [
            sum(blocks.row_bytes(slot) for slot in self.program.whole.writes.values() if slot.tensor.role is role)
            for role in (ROW, SEQUENCE)
        ]
        converted = (name for name in self.program.tables if sources[name].dtype != self.program.inputs[name].dtype)
        self._budget = request.memory - sum(sources[name].nbytes for name in converted)

    def match(
        self, tensors: Mapping[str, Any], attrs: Mapping[str, Any]
    ) -> tuple[Job, dict[str, Any], list[Any]] | None:
        """The job, the arrays and the stored LoD of a call that the recipe fits."""
        arrays = {}
        for name, key, dtype, is_bfloat16 in self._inputs:
            array = tensors[key]
            if type(array) is not np.ndarray:
                array = as_array(key, array, self.request.device)
            if array.dtype != dtype:
                return None
            arrays[name] = array.astype("=u2", copy=False).view(BFLOAT16) if is_bfloat16 else array
        levels = []
        for key, dtype in self._levels:
            level = tensors[key]
            levels.append(level if type(level) is np.ndarray else as_array(key, level, self.request.device))
            if levels[-1].dtype != dtype:
                return None
        for key, (with_values, seen) in self._seen.items():
            if fingerprint(key, tensors[key], with_values) != seen:
                return None
        counts = self.program.measure(arrays, count_sequences(levels[-1], self._forms[-1]) if levels else None)
        return counts and (Job(self.program, *counts, attrs, found=self.found), arrays, levels)

    def _lod(self, job: Job, levels: list[Any]) -> list[Any]:
        stored = [
            (ArraySource(key, level), form)
            for (key, _), level, form in zip(self._levels, levels, self._forms, strict=True)
        ]
        return checked_levels(self.program.operator.inputs[0].name, job.rows, stored)

    def _whole(self, job: Job, arrays: dict[str, Any], levels: list[Any], launcher: Any) -> dict[str, Any]:
        try:
            lod = held_levels(levels, self._forms, job.rows, launcher) if levels else []
            return run_whole(self.program, job, arrays, lod, launcher, self._reads_labels)
        except Exception:
            self._lod(job, levels)  # bad offsets are the first thing to refuse
            raise

    def run(self, job: Job, arrays: dict[str, Any], levels: list[Any], resident: Any) -> dict[str, Any]:
        """`resident` is the launcher for the tensors' GPU, if they are on one."""
        rows = job.rows
        if rows * self._each_row + job.sequences * self._each_sequence <= self._budget:
            if self.request.device == "cpu":
                memory.require(rows * self._result_bytes[0] + job.sequences * self._result_bytes[1], "the result")
                return self._whole(job, arrays, levels, self._cpu)
            if resident:
                from opcli.devices.gpu import in_place

                with in_place(resident):
                    return self._whole(job, arrays, levels, resident)
        stored: dict[str, Source] = {name: ArraySource(key, arrays[name]) for name, key, _, _ in self._inputs}
        return _in_blocks(Bound.of(self.request, self.program, job, stored, self._lod(job, levels)), resident)


class Caller:
    """`opcli.run` with all its arguments but the tensors and the attributes."""

    def __init__(self, request: Request, warns: bool) -> None:
        self._request = request
        self._warns = warns
        self._declared = {attribute.name: attribute for attribute in request.operator.attributes}
        self._recipes: dict[tuple[str, ...], list[Recipe]] = {}

    def __call__(self, given: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
        if type(given) is not dict and not isinstance(given, Mapping):
            raise InputError(f"the tensors must be a mapping from names to arrays, not {type(given).__name__}")
        tensors = {name: value for name, value in given.items() if value is not None}
        resident = None
        if self._request.device == "gpu":
            from opcli.devices.foreign import adopt

            tensors, resident = adopt(tensors)
        fixed, derived = self._split(flags)
        signature = (repr(fixed), *derived, "", *tensors)
        for recipe in self._recipes.get(signature, ()):
            try:
                if found := recipe.match(
                    tensors, {**recipe.program.attrs, **derived} if derived else recipe.program.attrs
                ):
                    break
            except InputError:  # binding words it
                continue
        else:
            request = replace(self._request, flags=fixed | derived)
            with Files() as files:
                inputs = bind(request, container := Arrays(tensors, request.device), files)
                if len(inputs.members) < len(inputs.stored):  # a table lies in shards
                    outputs = _in_blocks(
                        Bound.of(request, *compiled(request, inputs), inputs.stored, inputs.lod), resident
                    )
                    return self._with_warning(
                        outputs, [name for name in inputs.unused_tensors if name not in request.ignore]
                    )
                recipe = Recipe(request, inputs, container)
            self._keep(signature, recipe)
            found = recipe.match(tensors, recipe.program.attrs)
        assert found
        outputs = recipe.run(*found, resident)
        return self._with_warning(outputs, recipe.unused) if recipe.unused else outputs

    def _split(self, flags: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The attributes that a program depends on, as plain values; and those that each job brings itself."""
        fixed: dict[str, Any] = {}
        derived: dict[str, Any] = {}
        for name, value in flags.items():
            attribute = self._declared.get(name)
            if attribute and value is not None and (attribute.derive or type(value) not in PLAIN):
                (derived if attribute.derive else fixed)[name] = attributes.from_flag(attribute, value)
            else:
                fixed[name] = value
        return fixed, derived

    def _keep(self, signature: tuple[str, ...], recipe: Recipe) -> None:
        if len(self._recipes) >= MOST_SIGNATURES:
            self._recipes.clear()
        if recipe.found is None:
            self._recipes[signature] = [recipe, *self._recipes.get(signature, ())][:MOST_RECIPES]

    def _with_warning(self, outputs: dict[str, Any], unused: list[str]) -> dict[str, Any]:
        if unused and self._warns:
            warnings.warn(f"opcli.run() does not use {', '.join(unused)}", UnusedWarning, stacklevel=4)
        return outputs


@lru_cache(MOST_CALLERS, typed=True)
def caller(operator: str, *, memory: str | int | None = None, warns: bool = True, **options: Any) -> Caller:
    """`options` are fields of `Request`."""
    return Caller(Request(operator, memory=BUDGET if memory is None else parse_size(memory), **options), warns)


def run(request: Request, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """For the checks and the benchmark, which know that some of their tensors are not used."""
    options = {name: getattr(request, name) for name in ("grad", "grad_ones", "device", "threads", "compat")}
    return caller(request.name, warns=False, **options)(tensors, request.flags)
