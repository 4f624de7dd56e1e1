"""PyTorch and NumPy, set up to compute what an operator does."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opcli.bench.machine import wall
from opcli.bench.subjects import Subject
from opcli.errors import InputError
from opcli.host import Array

PEERS = "torch", "numpy"


@dataclass
class Contender:
    timed: Callable[[], float]
    """Runs it once, and gives the seconds."""
    results: Callable[[], list[Array]]
    """The main output, or the gradients in the order of the inputs."""


def require(peer: str, device: str) -> None:
    if peer == "numpy" and device == "gpu":
        raise InputError("NumPy does not run on a GPU. Give --against torch")
    try:
        module = importlib.import_module(peer)
    except ImportError as error:
        raise InputError("--against torch needs PyTorch: install opcli with the extra [torch]") from error
    if device == "gpu" and not module.cuda.is_available():
        raise InputError("this PyTorch cannot use a GPU, so it is no peer for --device gpu")


def _numpy(subject: Subject, grad: bool, threads: int) -> Contender | None:
    from threadpoolctl import ThreadpoolController

    make = getattr(subject.operator.module("bench"), "with_numpy", None)
    peer, blas = make and make(subject.tensors, subject.attrs), ThreadpoolController()
    if not peer or (grad and not peer.gradient):
        return None
    call: Callable[[], list[Array]] = peer.gradient if grad else lambda: [peer.forward()]

    def timed() -> float:
        with blas.limit(limits=threads), np.errstate(all="ignore"):
            return wall(call)

    return Contender(timed, call)


def _torch(subject: Subject, grad: bool, threads: int, device: str) -> Contender | None:
    torch: Any = importlib.import_module("torch")
    torch.set_num_threads(threads)
    operator, place = subject.operator, "cuda" if device == "gpu" else "cpu"
    tensors = {name: torch.as_tensor(value, device=place) for name, value in subject.tensors.items()}
    leaves = [tensors[t.name].requires_grad_(grad) for t in operator.inputs if t.grad and t.name in tensors]
    make = getattr(operator.module("bench"), "with_torch", None)
    if not (peer := make and make(torch, tensors, subject.attrs)):
        return None

    def call() -> Any:
        return (
            torch.autograd.grad(peer.forward(), leaves, tensors[operator.incoming.name]) if grad else [peer.forward()]
        )

    def on_gpu() -> float:
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        call()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) / 1e3

    return Contender(on_gpu if device == "gpu" else lambda: wall(call), lambda: [r.cpu().numpy() for r in call()])


def contender(peer: str, subject: Subject, grad: bool, threads: int, device: str) -> Contender | None:
    """None where the peer has no fair way to do it."""
    return _torch(subject, grad, threads, device) if peer == "torch" else _numpy(subject, grad, threads)
