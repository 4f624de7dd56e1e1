"""From a request and its input to a job: bind the names, compile, and look at the labels."""

from functools import partial
from typing import NamedTuple

from opcli.engine.bind import Inputs, bind, naming
from opcli.engine.bind.axis import counting_from
from opcli.engine.plan.compiler import compile_program
from opcli.engine.plan.program import Program
from opcli.engine.request import Request
from opcli.engine.run import blocks, survey, tables
from opcli.engine.run.blocks import Bound
from opcli.ops.job import Job
from opcli.storage.container import Container
from opcli.storage.files import Files


class Prepared(NamedTuple):
    inputs: Inputs
    bound: Bound

    def narrowed(self) -> "Prepared":
        return self._replace(bound=tables.narrowed(self.bound))


def compiled(request: Request, inputs: Inputs) -> tuple[Program, Job]:
    """The program for these inputs, and their job as far as it is known without their labels."""
    levels = tuple(level.sequences for level in inputs.lod)
    with naming(inputs.label), counting_from(inputs.options.class_axis):
        surveyed = request.operator.survey(inputs.specs, inputs.values)
        program = compile_program(request.operator, inputs.specs, inputs.options, levels, surveyed.sizes)
    counts = program.measure(inputs.stored, levels[-1] if levels else None)
    assert counts
    return program, Job(program, *counts, program.attrs, surveyed.found)


def with_labels(bound: Bound) -> Bound:
    return bound._replace(job=survey.with_labels(bound.program, bound.job, partial(blocks.of_indices, bound)))


def prepare(request: Request, main: Container | None, files: Files) -> Prepared:
    with files.blaming_changes():
        inputs = bind(request, main, files)
        return Prepared(inputs, with_labels(Bound.of(request, *compiled(request, inputs), inputs.stored, inputs.lod)))
