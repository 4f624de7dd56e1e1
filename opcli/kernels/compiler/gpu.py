"""Compiles a kernel to PTX with numba-cuda, behind an entry that deals the items out to the teams of a grid.

A block is [team, teams]: `threadIdx.x` is a thread's rank, and `threadIdx.y` its team. A team of more than a warp
has its block to itself.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cuda
from numba.core import cgutils, types
from numba.extending import intrinsic

from opcli.kernels.compiler import lanes, memory
from opcli.kernels.compiler.matrix import GLOBAL_MEMORY, address, numba_type
from opcli.kernels.compiler.numba_cuda_internals import compiling_for
from opcli.kernels.compiler.vector import I32, I64
from opcli.kernels.signature import Kernel, Translator

WARP = 32
MOST_THREADS = 1024
SHARED = 3  # the address space


def _lane_by_lane(function: Callable[[float], float]) -> Any:
    def typer(typing: Any, x: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            scalar = context.get_function(function, x.dtype(x.dtype))
            result = args[0]
            for at in map(I32, range(x.lanes)):
                result = builder.insert_element(result, scalar(builder, [builder.extract_element(args[0], at)]), at)
            return result

        return x(x), emit

    return intrinsic(typer)


def _assembly(builder: Any, text: str, constraints: str, result: Any, *args: Any) -> Any:
    code = ir.InlineAsm(ir.FunctionType(result, [arg.type for arg in args]), text, constraints, side_effect=True)
    return builder.call(code, args)


@intrinsic
def atomic_add(typing: Any, array: Any, row: Any, column: Any, value: Any) -> Any:
    kind, register = {"int32": ("s32", "r"), "float32": ("f32", "f"), "float64": ("f64", "d")}.get(
        array.stored, ("u64", "l")
    )

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        at = builder.ptrtoint(address(builder, array, *args[:3]), I64)
        text = f"atom.global.add.{kind} $0, [$1], $2;"
        constraints = f"={register},l,{register},~{{memory}}"
        return _assembly(builder, text, constraints, args[3].type, at, args[3])

    return array.dtype(array, types.int64, types.int64, array.dtype), emit


@intrinsic
def set_bit(typing: Any, words: Any, position: Any) -> Any:
    """It looks first, as atomics on the word of a frequent bit would queue up."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        at = builder.ptrtoint(address(builder, words, args[0], builder.ashr(args[1], I64(5)), I64(0)), I64)
        bit = builder.shl(I32(1), builder.and_(builder.trunc(args[1], I32), I32(31)))
        seen = _assembly(builder, "ld.volatile.global.b32 $0, [$1];", "=r,l,~{memory}", I32, at)
        with builder.if_then(builder.icmp_unsigned("==", builder.and_(seen, bit), I32(0))):
            _assembly(builder, "atom.global.or.b32 $0, [$1], $2;", "=r,l,r,~{memory}", I32, at, bit)

    return types.void(words, types.int64), emit


@intrinsic
def _board(typing: Any, value: Any) -> Any:
    """Shared memory with a place for each thread's `value`. numba-cuda's own would clash between specialisations."""
    result = types.CPointer(types.unliteral(value))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if "board" not in builder.module.globals:
            board = ir.GlobalVariable(builder.module, ir.ArrayType(I64, MOST_THREADS), "board", addrspace=SHARED)
            board.linkage = "linkonce_odr"
            board.initializer = ir.Constant(board.value_type, ir.Undefined)
        generic = builder.addrspacecast(builder.module.globals["board"], ir.ArrayType(I64, MOST_THREADS).as_pointer())
        return builder.bitcast(generic, context.get_value_type(result))

    return result(value), emit


@cuda.jit(device=True)
def _team_mask() -> Any:
    size = np.uint32(cuda.blockDim.x)
    return np.uint32(np.uint32(0xFFFFFFFF) >> np.uint32(WARP - size) << np.uint32(cuda.laneid & -size))


@cuda.jit(device=True)
def exchange(value: Any, partner: int) -> Any:
    if cuda.blockDim.x <= WARP:
        return cuda.shfl_sync(_team_mask(), value, np.int32(cuda.laneid - cuda.threadIdx.x + partner))
    board = _board(value)
    board[cuda.threadIdx.x] = value
    cuda.syncthreads()  # so that no thread reads a place before its partner has written it
    theirs = board[partner]
    cuda.syncthreads()  # so that no thread's next exchange overwrites a place before it has been read
    return theirs


@cuda.jit(device=True)
def team_barrier() -> None:
    if cuda.blockDim.x <= WARP:
        cuda.syncwarp(_team_mask())
    else:
        cuda.syncthreads()


@cache
def _translator(count: int) -> Translator:
    load_whole = memory.load_whole
    simple = {
        "team": lambda: np.int64(cuda.blockDim.x),
        "rank": lambda: np.int64(cuda.threadIdx.x),
        "matching": lambda value: np.int64(np.uint32(cuda.match_any_sync(0xFFFFFFFF, np.int64(value)))),
        "for_sums": lambda values: values,
        "popcount": lambda bits: np.int64(cuda.popc(np.uint32(bits))),
        "load": lambda array, row, column, fill=0: load_whole(array, row, column),
    }
    functions = {"exp_nonpositive": math.exp, "expm1_nonpositive": math.expm1, "log": math.log}
    functions |= dict.fromkeys(("log1p", "log1p_unit"), math.log1p)
    device = cuda.jit(device=True)
    bodies = vars(memory) | vars(lanes) | {"exchange": exchange, "team_barrier": team_barrier}
    bodies |= {"atomic_add": atomic_add, "set_bit": set_bit}
    bodies |= {name: device(body) for name, body in simple.items()}
    bodies |= {name: _lane_by_lane(function) for name, function in functions.items()}
    return Translator(bodies, {"LANES": count, "ON_GPU": True}, device)


@intrinsic
def _note(typing: Any, fault: Any, item: Any, bad: Any) -> Any:
    """Tell the host of a bad item. Of several, any one may be the last to be written."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if bad != types.none:
            with cgutils.if_unlikely(builder, args[2]):
                builder.store(args[1], builder.inttoptr(args[0], I64.as_pointer(GLOBAL_MEMORY)))

    return types.void(types.int64, types.int64, bad), emit


def ptx(kernel: Kernel, described: Sequence[Any], count: int, threads: int, capability: tuple[int, int]) -> bytes:
    """The entry takes (items, the address of the fault, the kernel's arguments), in blocks of up to `threads`."""
    body = _translator(count).called(kernel)

    def entry(items: int, fault: int, args: tuple[Any, ...]) -> None:
        item = np.int64(cuda.blockIdx.x) * cuda.blockDim.y + cuda.threadIdx.y
        while item < items:
            _note(fault, item, body(item, *args))
            item += np.int64(cuda.gridDim.x) * cuda.blockDim.y

    signature = types.int64, types.int64, types.Tuple([numba_type(each, count) for each in described])
    with compiling_for(capability):
        code = cuda.compile_ptx(entry, signature, cc=capability, launch_bounds=threads)[0]
    mangled = code.partition(".entry ")[2].partition("(")[0]
    return code.replace(mangled, f"opcli_{kernel.__name__}").encode()
