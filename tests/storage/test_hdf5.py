"""HDF5 files of unusual kinds."""

import resource

import h5py
import numpy as np
import pytest
from helpers import POOL, POOLED, cli, finish, refused, run, save, spawn

pytestmark = pytest.mark.usefixtures("here")


def test_netcdf_values_are_unpacked():
    with h5py.File(save("in.nc", {"X": np.int16([[10, -999], [30, 40]]), "lod": [0, 2]}), "r+") as file:
        file["X"].attrs.update(scale_factor=[0.5], add_offset=[1.0], _FillValue=np.int16([-999]))
    np.testing.assert_array_equal(run("sequence-pool", "in.nc")["Out"], [[11, np.nan]])


def test_more_virtual_sources_than_descriptors():
    layout = h5py.VirtualLayout((90, 2), "f4")
    for i in range(90):
        layout[i : i + 1] = h5py.VirtualSource(
            str(save(f"{i}.h5", {"X": np.float32([[1, np.nan if i == 89 else 1]])})), "X", (1, 2)
        )
    with h5py.File("in.h5", "w") as file:
        file.create_virtual_dataset("X", layout)
    process = spawn(
        "inspect", "in.h5", "--check-finite", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    )
    assert "ulimit" in finish(process, 2).err
    assert "X[89, 1]" in cli("inspect", "in.h5", "--check-finite", status=1).out


def test_a_type_that_cannot_be_read_is_no_damage_and_spoils_nothing_else():
    with h5py.File(save("in.h5", POOL), "r+") as file:
        h5py.h5d.create(file.id, b"when", h5py.h5t.UNIX_D32LE, h5py.h5s.create_simple((2,)))
        file["csr/data"], file["csr/indices"], file["csr/indptr"] = [1.0], [0], [0, 1]
    assert run("sequence-pool", "in.h5")["Out"].tolist() == POOLED and "damaged" not in cli("inspect", "in.h5").out
    refused("sequence-pool", "in.h5", "-i", "X=csr", saying="sparse matrix")
