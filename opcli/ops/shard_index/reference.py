"""shard-index in plain NumPy."""

import numpy as np

from opcli.ops.case import Attrs, Tensors


def forward(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    size = (attrs["index_num"] + attrs["nshards"] - 1) // attrs["nshards"]
    shard, within = np.divmod(t["X"].astype(np.int64), size)
    out = np.where(shard == attrs["shard_id"], within, attrs["ignore_value"])
    return {"Out": out.astype(np.int32 if t["X"].dtype == np.int32 else np.int64)}
