"""Makes a failing input smaller while it still fails: first its rows, and then its columns."""

import math
from collections.abc import Callable
from dataclasses import replace

from opcli.checks.problem import Problem, excerpt
from opcli.ops.tensors import Role
from opcli.storage.spelling import levels_in

MOST_TRIES = 48
FREE_AXES = "D", "..."  # no index points along these


def _narrowed(problem: Problem, grad: bool, width: int) -> Problem:
    wide = [
        t.name for t in problem.operator.reads(grad) if t.name in problem.tensors and t.shape.split()[-1] in FREE_AXES
    ]
    return problem.holding({name: problem.tensors[name][..., :width].copy() for name in wide})


def shrunk(problem: Problem, grad: bool, fails: Callable[[Problem], bool]) -> Problem:
    problem = replace(problem, tensors=problem.inputs(grad))
    tries = iter(range(MOST_TRIES))
    bound = problem.bound(grad)
    operator = problem.operator
    unit = math.prod(bound.job.lead[1:]) or 1
    start = 0
    stop = bound.job.lead[0]
    step = (
        stop // 2
        if operator.inputs[0].role is Role.ROW and len(levels_in(problem.tensors, operator.inputs[0].name)) < 2
        else 0
    )
    while step and next(tries, None) is not None:
        for first, last in ((start, stop - step), (start + step, stop)):
            smaller = replace(excerpt(bound, range(first * unit, last * unit)), is_large=problem.is_large)
            if fails(smaller):
                problem = smaller
                start = first
                stop = last
                break
        else:
            step //= 2
        step = min(step, (stop - start) // 2)
    wide = [t.name for t in operator.inputs if t.name in problem.tensors and t.shape.split()[-1] in FREE_AXES]
    width = problem.tensors[wide[0]].shape[-1] if wide and problem.tensors[wide[0]].ndim > bound.job.plan.axes else 0
    step = width // 2
    while step:
        if fails(smaller := _narrowed(problem, grad, width - step)):
            problem = smaller
            width -= step
        step //= 2
    return problem
