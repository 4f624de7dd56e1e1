"""The private parts of Numba's code generator that opcli uses. pyproject.toml caps its version."""

from functools import cache
from typing import Any

from numba.core import codegen, compiler


class _Generator(codegen.JITCPUCodegen):
    """Makes object files for this processor, and loads none of them."""

    _library_class = codegen.AOTCodeLibrary

    def _customize_tm_options(self, options: dict[str, Any]) -> None:
        """In a JIT's own code model each constant has a 64-bit address, and loops load both again on every turn."""
        super()._customize_tm_options(options)
        options.update(reloc="pic", codemodel="small")

    def _add_module(self, module: Any) -> None:
        pass

    def set_env(self, name: str, environment: Any) -> None:
        pass


class _InlinedLibrary(codegen.AOTCodeLibrary):
    """It is optimised, and turned into machine code, only as a part of the kernel that calls it."""

    def _optimize_final_module(self) -> None:
        pass

    def get_pointer_to_function(self, name: str) -> int:
        return 0


_generator = cache(lambda: _Generator("opcli"))


def object_library(name: str) -> Any:
    return _generator().create_library(name)


class InlinedOnly(compiler.Compiler):
    """The pipeline for a function that only kernels call."""

    def __init__(self, typing: Any, target: Any, library: Any, *rest: Any) -> None:
        super().__init__(typing, target, _InlinedLibrary(_generator(), "inlined"), *rest)
