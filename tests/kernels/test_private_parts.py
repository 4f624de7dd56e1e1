"""Each test fails when a private part of another library that opcli uses has moved."""

import ctypes
import inspect
from pathlib import Path

import numpy as np
import pytest

from opcli.kernels.compiler import layout


def field(owner, offset, kind=ctypes.c_ssize_t):
    return kind.from_address(id(owner) + offset).value


@pytest.mark.floors
def test_numpys_structures():
    array = np.zeros((3, 5), ">i2")
    assert field(array, layout.TYPE) == id(np.ndarray)
    assert field(array, layout.DATA) == array.ctypes.data
    assert field(array, layout.NDIM, ctypes.c_int) == 2
    assert list((ctypes.c_ssize_t * 2).from_address(field(array, layout.SHAPE))) == [3, 5]
    assert field(array, layout.DESCRIPTOR) == id(array.dtype)
    letters = [field(array.dtype, at, ctypes.c_char) for at in (layout.KIND, layout.CHAR, layout.BYTE_ORDER)]
    assert letters == [b"i", b"h", b">"] and field(array.dtype, layout.ITEMSIZE) == 2
    both = layout.C_CONTIGUOUS | layout.ALIGNED
    others = array.T, np.frombuffer(bytes(9), "f8", offset=1)
    flags = [field(each, layout.FLAGS, ctypes.c_int) & both for each in (array, *others)]
    assert flags == [both, layout.ALIGNED, layout.C_CONTIGUOUS]


def test_numba_cuda_asks_for_the_card_where_opcli_answers():
    dispatcher = pytest.importorskip("numba.cuda.dispatcher")
    from opcli.kernels.compiler.numba_cuda_internals import compiling_for

    before = dispatcher.get_current_device
    with compiling_for((9, 0)):
        assert dispatcher.get_current_device().compute_capability == (9, 0)
    assert dispatcher.get_current_device is before
    assert "get_current_device" in inspect.getsource(dispatcher.CUDADispatcher.compile_device)


@pytest.mark.floors
def test_numbas_generator_keeps_constants_near_the_code():
    from llvmlite import ir
    from numba.core.compiler_lock import global_compiler_lock

    from opcli.kernels.compiler.numba_internals import object_library

    library = object_library("constant")
    function = ir.Function(module := library.create_ir_module("constant"), ir.FunctionType(ir.DoubleType(), []), "f")
    ir.IRBuilder(function.append_basic_block()).ret(ir.DoubleType()(1.2345))
    with global_compiler_lock:
        library.add_ir_module(module)
        assert library.emit_native_object() and "movabs" not in library.get_asm_str()


def test_pytorchs_stream_handle_and_donated_buffers(monkeypatch):
    torch = pytest.importorskip("torch")
    from torch._functorch import config

    from opcli.devices import torch_internals

    if torch.cuda.is_available():
        assert torch_internals.current_stream(0) == torch.cuda.current_stream(0).cuda_stream
    stubs = Path(torch.__file__).with_name("_C") / "__init__.pyi"  # a build for the CPU only declares it
    assert "def _cuda_getCurrentRawStream(" in stubs.read_text()
    monkeypatch.setattr(config, "donated_buffer", True)
    torch_internals.allow_repeated_backward()
    assert config.donated_buffer is False
