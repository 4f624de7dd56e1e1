"""netCDF's packed and filled values, as the numbers that they stand for."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from opcli.errors import InputError
from opcli.host import Array, arithmetic_dtype, is_float, widened
from opcli.storage.source import Decoded, Source


def _numbers(source: Source, attrs: Mapping[str, Any], name: str) -> Array:
    values = np.ravel(attrs[name]) if name in attrs else np.empty(0, np.float32)
    if values.dtype.kind not in "biuf" or (len(values) > 1 and name != "missing_value"):
        raise InputError(f"{source.label} has the attribute {name}, which must be one number")
    return values


def unpacked(source: Source, attrs: Mapping[str, Any]) -> Source:
    if not attrs:
        return source
    scale, offset = (_numbers(source, attrs, name) for name in ("scale_factor", "add_offset"))
    fills = [fill for name in ("_FillValue", "missing_value") for fill in _numbers(source, attrs, name) if fill == fill]
    is_unsigned = source.dtype.kind == "i" and str(attrs.get("_Unsigned")).strip("b'").lower() == "true"

    def filled(stored: Array) -> Array:
        rounded = np.array(fills).astype(arithmetic_dtype(stored.dtype.name)) if is_float(stored.dtype) else fills
        return np.isin(widened(stored), rounded)

    # Integers that only might be filled, as labels often are, stay integers unless one is.
    if not (len(scale) or len(offset) or is_unsigned) and (
        not fills or not (is_float(source.dtype) or any(filled(each).any() for _, each in source.windows()))
    ):
        return source
    given = [each.dtype for each in (scale, offset) if len(each)]
    if is_float(source.dtype):
        given.append(source.dtype)
    dtype = np.dtype("f4" if given and all(is_float(each) and each.itemsize <= 4 for each in given) else "f8")

    def decode(stored: Array) -> Array:
        values = (stored.view(stored.dtype.str.replace("i", "u")) if is_unsigned else widened(stored)).astype(dtype)
        values *= scale.astype(dtype) if len(scale) else 1
        values += offset.astype(dtype) if len(offset) else -0.0
        if fills:
            values[filled(stored)] = np.nan
        return values

    decoded = Decoded(source, dtype, decode)
    decoded.is_direct = False
    decoded.storage = f"{source.storage}, packed as {source.dtype.name}"
    return decoded
