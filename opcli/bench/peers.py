"""PyTorch, NumPy and a user's port, set up to compute what an operator does."""

import importlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from opcli.checks.function import Function, results_of
from opcli.checks.judge import judge, question
from opcli.checks.port import InProcess
from opcli.checks.problem import Problem
from opcli.errors import InputError
from opcli.host import Array
from opcli.ops.tensors import Kind

LIBRARIES = "torch", "numpy"


class Way(NamedTuple):
    name: str
    call: Callable[[], Any]
    """Returns the main output, or the gradients in the order of the inputs, once they are complete."""
    to_array: Callable[[Any], Array] = np.asarray


def require(peer: str, device: str) -> None:
    if peer == "numpy" and device == "gpu":
        raise InputError("NumPy does not run on a GPU. Give --against torch")
    try:
        module = importlib.import_module(peer)
    except ImportError as error:
        raise InputError("--against torch needs PyTorch: install opcli with the extra [torch]") from error
    if device == "gpu" and not module.cuda.is_available():
        raise InputError("this PyTorch cannot use a GPU, so it is no peer for --device gpu")


def with_port(function: Function, problem: Problem, grad: bool) -> tuple[str, Way]:
    """What `verify` finds wrong with the port on this problem, if anything, and its call."""
    asked = question("", replace(problem, is_large=True), grad)
    outcome = judge(InProcess(function), asked)
    tensors, attrs, direction = asked.arguments()
    return outcome.detail, Way("", lambda: results_of(function, dict(tensors), dict(attrs), direction))


def with_numpy(problem: Problem, grad: bool, threads: int) -> Iterator[Way]:
    from threadpoolctl import ThreadpoolController

    make = getattr(problem.operator.module("bench"), "with_numpy", None)
    is_half = any(value.dtype.itemsize == 2 for value in problem.tensors.values())  # NumPy has no arithmetic for it
    peer: Any = make(problem.tensors, problem.attrs) if make and not is_half else None
    blas = ThreadpoolController()

    def call() -> list[Array]:
        with blas.limit(limits=threads), np.errstate(all="ignore"):
            return peer.gradient() if grad else [peer.forward()]

    if peer and (peer.gradient or not grad):
        yield Way("numpy", call)


def _differentiated(
    torch: Any, forward: Callable[[], Any], leaves: list[Any], dy: Any, again: bool
) -> Callable[[], list[Any]]:
    """The forward pass is part of the call only if `again`."""
    kept = None if again else forward()
    cast = dy.to((forward() if kept is None else kept).dtype)

    def call() -> list[Any]:
        gradients = torch.autograd.grad(forward() if again else kept, leaves, cast, retain_graph=not again)
        return [each.coalesce() if each.is_sparse else each for each in gradients]

    return call


def with_torch(problem: Problem, grad: bool, threads: int, device: str, compiles: bool) -> Iterator[Way]:
    """Each way that the operator's folder knows. A 16-bit job is computed in 16 bits, which favours PyTorch."""
    import torch

    from opcli.devices.torch_internals import allow_repeated_backward
    from opcli.torch.call import as_tensor

    torch.set_num_threads(threads)
    allow_repeated_backward()
    operator = problem.operator
    make = getattr(operator.module("bench"), "with_torch", None)
    tensors = {
        name: as_tensor(value).to("cuda" if device == "gpu" else "cpu") for name, value in problem.tensors.items()
    }
    leaves = [tensors[t.name].requires_grad_(grad) for t in operator.inputs if t.grad and t.name in tensors]
    if not (peer := make and make(torch, tensors, problem.attrs)):
        return
    forwards = [("eager", way) for way in (peer.forward, peer.other) if way]
    if compiles and peer.compiles:
        torch.compiler.reset()
        forwards.append(("compiled", torch.compile(peer.forward)))
    # Where opcli's gradient repeats none of the forward pass, PyTorch's is timed without it too.
    read = problem.bound(grad).program.whole.reads
    again = any(tensor.kind is Kind.FLOAT and tensor.name in read for tensor in operator.inputs)

    def to_array(result: Any) -> Array:
        dtype = torch.promote_types(result.dtype, torch.float32) if result.is_floating_point() else result.dtype
        return result.to_dense().cpu().to(dtype).numpy()

    for name, forward in forwards:
        compute = _differentiated(torch, forward, leaves, tensors[operator.incoming.name], again) if grad else forward

        def call(compute: Callable[[], Any] = compute) -> Any:
            results = compute()
            if device == "gpu":
                torch.cuda.synchronize()
            return results if grad else [results]

        yield Way(name, call, to_array)
