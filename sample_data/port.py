"""A port of shard-index in NumPy, for `opcli verify shard-index -- python sample_data/port.py {input} {output}`."""

import sys

import h5py
import numpy as np

with h5py.File(sys.argv[1]) as case, h5py.File(sys.argv[2], "w") as results:
    x, attrs = case["X"][()], case.attrs
    shard, within = np.divmod(x, -(-attrs["index_num"] // attrs["nshards"]))
    results["Out"] = np.where(shard == attrs["shard_id"], within, attrs["ignore_value"]).astype(x.dtype)
    results.update({name.replace("X", "Out"): case[name][()] for name in case if name.startswith("X@LOD")})
