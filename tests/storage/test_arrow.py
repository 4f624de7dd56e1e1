"""Columns of Parquet and Arrow."""

import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from files import write_table
from helpers import cli, refused, run, save, survives_damage

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.floors]


@pytest.mark.parametrize("name", ["in.parquet", "in.feather", "in.arrows"])
@pytest.mark.parametrize("memory", [1, "1M"])
class TestColumns:
    def test_lists_are_lod(self, name, memory):
        rows = pa.array([[[9.0, 9]], [[1, 2], [3, 4]], None, [], [[5, 9]]]).slice(1)
        source = write_table(name, {"X": rows, "text": ["a", None, "c", "d"]})
        assert run("sequence-pool", source, "--memory", memory)["Out"].tolist() == [[2, 3], [0, 0], [0, 0], [5, 9]]

    def test_nested_lists_are_levels(self, name, memory):
        results = run(
            "sequence-pool",
            write_table(name, {"X": [[[1.0, 2], [3]], [], [[4, 5, 6]]]}),
            "--pooltype",
            "sum",
            "--memory",
            memory,
        )
        assert (results["Out"].tolist(), results["Out@LOD0"].tolist()) == ([3, 3, 15], [0, 2, 2, 3])

    def test_lists_of_one_length_are_an_axis_unless_they_must_be_the_lod(self, name, memory):
        source = write_table(name, {"X": [[0.25, 0.75], [0.5, 0.5], [1.0, 0]], "Label": [1, 0, 0]})
        np.testing.assert_allclose(run("cross-entropy", source, "--memory", memory)["Y"][:, 0], -np.log([0.75, 0.5, 1]))
        assert run("sequence-pool", source, "--pooltype", "max", "--memory", memory)["Out"].tolist() == [0.75, 0.5, 1]

    def test_a_null_value_is_refused(self, name, memory):
        source = write_table(name, {"X": [[1.0], [2, 3], [], [4, None]]})
        refused("sequence-pool", source, "--memory", memory, saying="null value in row 3")
        (tensor,) = cli("inspect", source, "--json").json["groups"][0]["tensors"]
        assert "null" in tensor["note"] and not tensor["damaged"]

    def test_a_permuted_tensor(self, name, memory):
        stored = np.arange(72.0).reshape(3, 2, 3, 4)
        kind = pa.fixed_shape_tensor(pa.float64(), [2, 3, 4], permutation=[2, 0, 1])
        column = pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(stored.ravel(), 24))
        source = write_table(name, {"X": column})
        results = run("sequence-pool", source, "-i", f"lod={save('l.npz', {'lod': [0, 1, 2, 3]})}", "--memory", memory)
        np.testing.assert_array_equal(results["Out"], stored.transpose(0, 3, 1, 2))

    def test_a_column_among_nested_ones(self, name, memory):
        columns = {"a": [{"b": 1, "c": [1, 2]}] * 3, "X.y": [[1]] * 3, "X": [[1.0, 3], [], [5]]}
        assert run("sequence-pool", write_table(name, columns), "--memory", memory)["Out"].tolist() == [2, 0, 5]


ROWS = [[1.0, 3], None, [5], [7, 8, 9]]
KINDS = {
    "list_view": lambda: pa.array(ROWS, pa.list_view(pa.float32())),
    "large_list_view": lambda: pa.array(ROWS, pa.large_list_view(pa.float32())),
    "overlapping views": lambda: pa.ListViewArray.from_arrays([4, 0, 0, 1], [2, 0, 1, 3], [5.0, 7, 8, 9, 1, 3]),
    "runs": lambda: pa.ListArray.from_arrays([0, 2, 2, 3, 6], pa.RunEndEncodedArray.from_arrays([2, 3, 6], [2, 5, 8])),
    "dictionary": lambda: pa.ListArray.from_arrays([0, 2, 2, 3, 6], pa.array([1, 3, 5, 7, 8, 9]).dictionary_encode()),
}


@pytest.mark.parametrize("kind", KINDS)
def test_other_ways_to_store_lists(kind):
    assert run("sequence-pool", write_table("in.arrows", {"X": KINDS[kind]()}))["Out"].tolist() == [2, 0, 5, 8]


@pytest.mark.parametrize("version", [pa.ipc.MetadataVersion.V4, pa.ipc.MetadataVersion.V5])
def test_a_stream_without_continuation_markers(version):
    table = pa.table({"X": ROWS})
    options = pa.ipc.IpcWriteOptions(use_legacy_format=True, metadata_version=version)
    with pa.ipc.new_stream("in", table.schema, options=options) as writer:
        writer.write_table(table)
    assert run("sequence-pool", "in")["Out"].tolist() == [2, 0, 5, 8]


@pytest.mark.parametrize(
    "metadata", [{"PANDAS_ATTRS": '{"pooltype": "SUM"}'}, {"pandas": '{"attributes": {"pooltype": "SUM"}}'}]
)
def test_a_data_frames_attrs(metadata):
    pq.write_table(pa.table({"X": ROWS}, metadata=metadata), "in.parquet")
    assert run("sequence-pool", "in.parquet")["Out"].tolist() == [4, 0, 5, 24]


@pytest.mark.parametrize("count", [34, 49])
def test_a_column_that_decodes_short(count):
    pq.write_table(pa.table({"X": [[1.0, 2], [3], [4, 5]] * 10}), "in.parquet", use_dictionary=False, compression=None)
    data = bytearray(Path("in.parquet").read_bytes())
    data[data.index(bytes([0x15, 2 * 50]), 4) + 1] = 2 * count  # the page's count of values
    Path("in.parquet").write_bytes(data)
    refused("sequence-pool", "in.parquet", saying="damaged")


def test_a_page_that_fails_its_checksum():
    pq.write_table(pa.table({"X": ROWS}), "in.parquet", compression=None, write_page_checksum=True)
    Path("in.parquet").write_bytes(Path("in.parquet").read_bytes().replace(struct.pack("d", 7), bytes(8), 1))
    refused("sequence-pool", "in.parquet", saying="damaged")


def test_no_damage_ends_the_process():
    columns = {"X": [[[1.0, 2]], [], [[3, 4], [5, 6]]], "Label": [1, 2, 3]}
    outcomes = survives_damage(write_table("in.parquet", columns), write_table("in.arrows", columns), trials=1500)
    assert min(outcomes["read"], outcomes["refused"]) > 300
