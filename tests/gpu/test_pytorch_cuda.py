"""A CUDA build of PyTorch on the runner. Its allocator, streams and copies work there, but none of its own kernels."""

import numpy as np
import pytest
from helpers import assert_close, operators_on
from ptx.runner import Runner
from ptx.stubs import installed

from opcli.checks.conformance import Conformance, cases_of
from opcli.checks.problem import dense
from opcli.checks.reference import reference

torch = pytest.importorskip("torch")
if not torch.version.cuda:
    pytest.skip("this PyTorch is built for the CPU alone", allow_module_level=True)


def on_host(tensor):
    if tensor.is_sparse:
        whole = np.zeros(tensor.shape, "f4")
        whole[on_host(tensor._indices())[0]] = on_host(tensor._values())
        return whole
    return tensor.detach().cpu().numpy()


def assert_step_is_right(operator, case):
    from opcli.torch import run

    problem = Conformance(operator, case, "float32").problem()
    tensors = {name: torch.from_numpy(np.array(value)).cuda() for name, value in problem.tensors.items()}
    dy = tensors.pop(operator.incoming.name)
    leaves = {t.name: tensors[t.name].requires_grad_() for t in operator.inputs if t.grad and t.name in tensors}
    out = run(operator.name, tensors, **problem.attrs)[operator.differentiated]
    found = dict(zip(leaves, map(on_host, torch.autograd.grad(out, list(leaves.values()), dy)), strict=True))
    expected = {name: dense(reference(problem, True), f"{name}@GRAD") for name in leaves}
    assert_close(
        found | {"": on_host(out)}, expected | {"": reference(problem, False)[operator.differentiated]}, slack=10
    )


def test_steps_take_all_their_memory_from_pytorch():
    """One test, as PyTorch keeps its memory and streams for as long as the process lives."""
    with installed(Runner()) as runner:
        for stream in torch.cuda.current_stream(), torch.cuda.Stream():
            for operator in (each for each in operators_on("cuda") if each.differentiated):
                first, *others = cases_of(operator)
                for case in [first, *[each for each in others if each.attrs.get("is_sparse")][:1]]:
                    with torch.cuda.stream(stream):
                        assert_step_is_right(operator, case)
        assert not any(stream.freed for stream in runner.streams)
