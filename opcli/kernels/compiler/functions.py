"""exp, log and their kin on the CPU's vectors, accurate to a few units in the last place in either float type.

They are emitted as LLVM instructions: libm works on one number at a time, and as Numba functions each
would add to the first run's compile time. `Lanes` lets the formulas read as arithmetic all the same.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from numpy.polynomial import Chebyshev, Polynomial

from opcli.kernels import LANES
from opcli.kernels.compiler.vector import call, suffix

Operand: TypeAlias = "Lanes | float"
LN2_HIGH = 0.693145751953125  # few bits, so that its product with an exponent is exact
LN2_LOW = 1.42860682030941723212e-6
EXPM1_TAYLOR = Polynomial([1 / math.factorial(k + 1) for k in range(16)])
EXPM1_ECONOMISED = EXPM1_TAYLOR.convert(kind=Chebyshev, domain=[-0.35, 0.35]).truncate(6).convert(kind=Polynomial)


class Lanes:
    """An LLVM vector of floats. Each operation appends an instruction."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder = builder
        self.value = value
        self.single = isinstance(value.type.element, ir.FloatType)
        self.info: np.finfo[Any] = np.finfo(np.dtype("f4" if self.single else "f8"))

    def _value(self, other: Operand) -> Any:
        return other.value if isinstance(other, Lanes) else ir.Constant(self.value.type, [float(other)] * LANES)

    def _new(self, value: Any) -> "Lanes":
        return Lanes(self.builder, value)

    def __add__(self, other: Operand) -> "Lanes":
        return self._new(self.builder.fadd(self.value, self._value(other)))

    def __sub__(self, other: Operand) -> "Lanes":
        return self._new(self.builder.fsub(self.value, self._value(other)))

    def __mul__(self, other: Operand) -> "Lanes":
        return self._new(self.builder.fmul(self.value, self._value(other)))

    def __truediv__(self, other: Operand) -> "Lanes":
        return self._new(self.builder.fdiv(self.value, self._value(other)))

    def test(self, comparison: str, other: Operand) -> Any:
        return self.builder.fcmp_ordered(comparison, self.value, self._value(other))

    def choose(self, mask: Any, yes: Operand, no: Operand) -> "Lanes":
        return self._new(self.builder.select(mask, self._value(yes), self._value(no)))

    def fma(self, factor: Operand, term: Operand) -> "Lanes":
        name = f"llvm.fmuladd.{suffix(self.value.type)}"
        kind = self.value.type
        return self._new(call(self.builder, name, kind, self.value, self._value(factor), self._value(term)))

    def polynomial(self, coefficients: list[float]) -> "Lanes":
        """Coefficients in rising order."""
        result = self.fma(coefficients[-1], coefficients[-2])
        for coefficient in reversed(coefficients[:-2]):
            result = result.fma(self, coefficient)
        return result

    def integers(self, value: int) -> Any:
        return ir.Constant(ir.VectorType(ir.IntType(self.info.bits), LANES), [value] * LANES)

    def bits(self) -> Any:
        return self.builder.bitcast(self.value, self.integers(0).type)

    def from_bits(self, bits: Any) -> "Lanes":
        return self._new(self.builder.bitcast(bits, self.value.type))


def _on_vectors(formula: Callable[[Lanes], Lanes]) -> Callable[[Any], Any]:
    def typer(typing: Any, x: Any) -> Any:
        return x(x), lambda context, builder, signature, args: formula(Lanes(builder, args[0])).value

    typer.__name__ = formula.__name__
    return intrinsic(typer)


def _expm1_series(r: Lanes) -> Lanes:
    """(exp(r) − 1) / r for |r| ≤ ln 2 / 2."""
    return r.polynomial(list(EXPM1_ECONOMISED.coef if r.single else EXPM1_TAYLOR.coef[:13]))


def _atanh_series(s: Lanes, terms: int) -> Lanes:
    """2·atanh(s), which is log((1 + s) / (1 − s))."""
    return s * (s * s).polynomial([2 / (2 * k + 1) for k in range(terms)])


def _exp(x: Lanes) -> Lanes:
    """exp(x) for x ≤ 80 or NaN. Results below the smallest normal number are 0."""
    builder = x.builder
    info = x.info
    # Adding this rounds to a whole number n, and leaves the biased exponent of 2^n in the low bits.
    shifter = 1.5 * 2.0**info.nmant + (info.maxexp - 1)
    shifted = x.fma(1 / math.log(2), shifter)
    n = shifted - shifter
    r = n.fma(-LN2_LOW, n.fma(-LN2_HIGH, x))
    power = x.from_bits(builder.shl(shifted.bits(), x.integers(info.nmant)))
    return x.choose(x.test("<", math.log(info.tiny)), 0, _expm1_series(r).fma(r, 1) * power)


def _log(x: Lanes) -> Lanes:
    builder = x.builder
    info = x.info
    subnormal = x.test("<", float(info.tiny))
    normal = x.choose(subnormal, x * 2.0**info.nmant, x)
    # x = m·2^n with m in [√½, √2)
    root = int(np.array(math.sqrt(0.5), info.dtype).view(f"i{info.bits // 8}"))
    n_bits = builder.ashr(builder.sub(normal.bits(), x.integers(root)), x.integers(info.nmant))
    m = x.from_bits(builder.sub(normal.bits(), builder.shl(n_bits, x.integers(info.nmant))))
    n = Lanes(builder, builder.sitofp(n_bits, x.value.type)) - x.choose(subnormal, info.nmant, 0)
    result = n.fma(LN2_HIGH, n.fma(LN2_LOW, _atanh_series((m - 1) / (m + 1), 5 if x.single else 11)))
    result = x.choose(x.test("<", math.inf), result, x)
    return x.choose(x.test(">", 0), result, x.choose(x.test("==", 0), -math.inf, math.nan))


exp_nonpositive = exp_moderate = _on_vectors(_exp)
log = _on_vectors(_log)


@_on_vectors
def expm1_nonpositive(x: Lanes) -> Lanes:
    return x.choose(x.test(">", -math.log(2) / 2), x * _expm1_series(x), _exp(x) - 1)


@_on_vectors
def log1p_unit(x: Lanes) -> Lanes:
    """log(1 + x) for x in [−1/2, 1] or NaN."""
    return _atanh_series(x / (x + 2), 8 if x.single else 17)


@_on_vectors
def log1p(x: Lanes) -> Lanes:
    """log(1 + x) for finite x. The quotient makes up for the rounding of 1 + x."""
    rounded = x + 1
    return x.choose(rounded.test("==", 1), x, _log(rounded) * (x / (rounded - 1)))
