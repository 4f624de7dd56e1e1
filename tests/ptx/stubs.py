"""A stub C library that calls `Api`. It is loaded as libcuda, and ahead of libcudart and libcublas.

It stays loaded, so the tests that use it have a process of their own.
"""

import ctypes
import os
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest import mock

from opcli.kernels.gpu import card, driver
from ptx.api import Api
from ptx.build import library

NO_DEVICE, UNKNOWN = 100, 999
DRIVER_VERSION = int(os.environ.get("OPCLI_TEST_DRIVER", 13000))
SOURCE = """
#include <string.h>
typedef unsigned long word;
#define STUB(name) int (*to_##name)(); int name({parameters}) {{ return to_##name({arguments}); }}
{stubs}
int cuDriverGetVersion(int *version) {{ *version = {version}; return 0; }}

/* As a driver's, it knows no function of a later version than its own. */
int cuGetProcAddress_v2(const char *name, void **found, int version, word flags, int *status) {{
#define LOOK(each) if (!strcmp(name, #each)) *found = each;
    *found = 0;
    if (version > {version}) return 1;
    LOOK(cuDriverGetVersion) {looks}
    if (status) *status = !*found;
    return 0;
}}
"""

_active = []
_ptx_of = {}


def _callback(name, function):
    def call(*args):
        if not _active:
            return 0 if name in ("cuCtxPushCurrent", "cuCtxPopCurrent", "cudaFree") else NO_DEVICE
        api = _active[-1]
        if api.is_stale() and name != "cuCtxPopCurrent":
            return 0
        try:
            return function(api, *args) or 0
        except BaseException as error:  # it cannot pass through C
            api.runner.errors.append(error)
            return UNKNOWN

    return ctypes.CFUNCTYPE(ctypes.c_int, *function.__annotations__.values())(call)


@cache
def load():
    """Returns what must stay alive."""
    callbacks = {name: _callback(name, getattr(Api, name)) for name in dir(Api) if name.startswith("cu")}
    source = SOURCE.format(
        parameters=", ".join(f"word a{at}" for at in range(20)),
        arguments=", ".join(f"a{at}" for at in range(20)),
        stubs=" ".join(f"STUB({name})" for name in callbacks),
        looks=" ".join(f"LOOK({name})" for name in callbacks),
        version=DRIVER_VERSION,
    )
    stub = ctypes.CDLL(library(source, "-Wl,-Bsymbolic,-soname,libcuda.so.1"), ctypes.RTLD_GLOBAL)
    for name, callback in callbacks.items():
        ctypes.c_void_p.in_dll(stub, f"to_{name}").value = ctypes.cast(callback, ctypes.c_void_p).value
    _replace_runtime({name: getattr(stub, name) for name in callbacks if name.startswith("cuda")})
    return callbacks


def _replace_runtime(functions):
    """cuda.bindings has libcudart linked in, and CuPy calls that through Cython's table of C functions."""
    from cuda.bindings import cyruntime

    for name in functions.keys() & cyruntime.__pyx_capi__.keys():
        ctypes.pythonapi.PyCapsule_SetPointer(ctypes.py_object(cyruntime.__pyx_capi__[name]), functions[name])


@contextmanager
def installed(runner):
    """The machine's cards are `runner`'s. All of opcli's code runs, and that of NVIDIA's Python libraries."""
    image = driver.Driver.image

    def noted(self, kernel, variant):
        _ptx_of[found := image(self, kernel, variant)] = self.ptx(kernel, variant)
        return found

    load()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, NUMBA_ENABLE_CUDASIM="0"))
        stack.enter_context(mock.patch.object(driver.Driver, "image", noted))
        stack.callback(card._card.cache_clear)
        card._card.cache_clear()
        _active.append(Api(runner, _ptx_of))
        try:
            yield runner
        finally:
            _active.pop()
            if runner.errors:
                raise runner.errors[0]
