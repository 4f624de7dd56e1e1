"""Checkpoints of PyTorch and Paddle: what they hold, and what a pickle cannot make opcli do."""

import collections
import os
import pickle
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
from files import assert_reads_as
from helpers import POOL, POOLED, ROOT, cli, refused, run, save, survives_damage

from opcli.errors import InputError
from opcli.storage import pickles, strided
from opcli.storage.formats import open_file

pytestmark = pytest.mark.usefixtures("here")
RECORDED = ROOT / "tests" / "recorded" / "checkpoints"
X = np.arange(24, dtype="f4").reshape(6, 4) / 8


@pytest.fixture
def torch():
    return __import__("torch") if os.environ.get("CI") else pytest.importorskip("torch")


def pickled(value, protocol=4):
    Path("in.pdparams").write_bytes(value if isinstance(value, bytes) else pickle.dumps(value, protocol))
    return "in.pdparams"


def rezipped(change, compression=zipfile.ZIP_STORED):
    """The recorded checkpoint, with each member's bytes passed through `change`."""
    with zipfile.ZipFile(RECORDED / "torch-zip.pt") as source, zipfile.ZipFile("in.pt", "w", compression) as target:
        for name in reversed(source.namelist()):
            target.writestr(name, change(name.partition("/")[2], source.read(name)))
    return "in.pt"


@pytest.mark.parametrize("name", ["torch-zip.pt", "torch-old.pt", "paddle-3-nested.pdparams"])
def test_dictionaries_are_groups_and_plain_values_attributes(name):
    expected = [X[:2].sum(0), X[2:].sum(0)]
    np.testing.assert_array_equal(run("sequence-pool", f"{RECORDED / name}:/step_1")["Out"], expected)


@pytest.mark.parametrize("name", ["torch-zip.pt", "torch-old.pt", "paddle-1.pdparams", "paddle-3.pdparams"])
def test_recorded_weights(name, rng):
    assert_reads_as(RECORDED / name, "weight", X, rng)


def test_a_checkpoint_that_was_zipped_again(rng):
    assert_reads_as(rezipped(lambda name, data: data, zipfile.ZIP_DEFLATED), "weight", X, rng)


def test_a_checkpoint_from_a_big_endian_machine():
    def swapped(name, data):
        if name.startswith("data/"):
            return np.frombuffer(data, "u2" if len(data) == 48 else "u4").byteswap().tobytes()
        return b"big" if name == "byteorder" else data

    cli("compare", rezipped(swapped), RECORDED / "torch-zip.pt", "--rtol", 0)


@pytest.mark.parametrize("is_zip", [True, False])
def test_views_of_shared_storage(torch, is_zip, rng, monkeypatch):
    monkeypatch.setattr(strided, "WINDOW", 256)
    views = {}
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.bool):
        storage = torch.from_numpy(rng.integers(-99, 99, 5000)).to(dtype)
        for number in range(12):
            shape = rng.integers(1, 7, rng.integers(1, 5)).tolist()
            dense = storage[number : number + np.prod(shape)].view(shape)
            views[f"{dtype} permuted {number}"] = dense.permute(rng.permutation(len(shape)).tolist())
            views[f"{dtype} any {number}"] = storage.as_strided(
                shape, rng.integers(0, 150, len(shape)).tolist(), number
            )
    torch.save(views, "in.pt", _use_new_zipfile_serialization=is_zip)
    for name, view in views.items():
        assert_reads_as("in.pt", name, view.double().numpy(), rng)


def test_a_training_checkpoint(torch):
    model = torch.nn.Sequential(torch.nn.Embedding(5, 2, sparse=True), torch.nn.Linear(2, 3))
    model(torch.tensor([3, 1, 3])).sum().backward()
    optimizer = torch.optim.Adam(model[1].parameters())
    optimizer.step()
    tagged = torch.ones(2)
    tagged.note = "an attribute of the tensor"
    state = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "train/extra": {"a/b": tagged, "wide": torch.tensor([7], dtype=torch.uint16), "empty": torch.ones(0, 3)},
        "W@GRAD": model[0].weight.grad,
        "settings": [torch.float16, torch.device("cpu"), torch.Size([2]), {1}, b"bytes", np.float64(2), 2**70],
        "counts": collections.defaultdict(list, {(1, 2): 3}),
        "eight": torch.ones(2).to(torch.float8_e4m3fn),
    }
    torch.save(state, "in.pt")
    groups = {group["group"]: group for group in cli("inspect", "in.pt", "--json").json["groups"]}
    assert [each["name"] for each in groups["in.pt:/optimizer/state/1"]["tensors"]] == ["step", "exp_avg", "exp_avg_sq"]
    assert "float8_e4m3fn" in groups["in.pt"]["tensors"][-1]["note"]
    cli("compare", "in.pt:W@GRAD", save("e.npz", {"W@GRAD": model[0].weight.grad.to_dense().numpy()}))
    cli("compare", "in.pt:/train/extra/a/b", save("e.npz", {"ones": np.ones(2, "f4")}))
    head = save("x.npz", {"X": np.ones((1, 2), "f4"), "Label": [0]})
    refused("linear-cross-entropy", head, "-i", "W=in.pt:model/1.weight", saying="1.bias")


def test_a_list_of_tensors_under_an_inputs_name_is_not_passed_over(torch):
    torch.save({"Logits": torch.ones(2, 3), "Label": torch.tensor([0, 1]), "Mask": list(torch.eye(2)[0])}, "in.pt")
    refused("softmax-cross-entropy", "in.pt", saying="Mask")


def test_one_tensor_without_checksums(torch):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.from_numpy(POOL["X"]), "x.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert run("sequence-pool", "x.pt", "--with", save("l.npz", {"lod": [0, 2, 3]}))["Out"].tolist() == POOLED


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_arrays_in_each_protocol(protocol, rng):
    arrays = {
        "long": rng.normal(size=(9000, 3)),
        "fortran": np.asfortranarray(X),
        "swapped": X.astype(">f8"),
        "truths": X > 1,
    }
    pickled({**arrays, "empty": X[:0], "objects": np.array([None])}, protocol)
    for name, array in arrays.items():
        assert_reads_as("in.pdparams", name, array, rng)
    assert open_file(Path("in.pdparams")).tensor("empty").shape == (0, 4)


def test_an_array_that_paddle_has_cut_up(rng):
    note = {"w": {"OriginShape": X.shape, "slices": ["w@@.0", "w@@.1"]}}
    pickled({"w@@.0": X.ravel()[:7], "w@@.1": X.ravel()[7:], "UnpackBigParamInfor@@": note}, 2)
    assert_reads_as("in.pdparams", "w", X, rng)


class Calls:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize(
    "value, name",
    [
        (Calls(os.mkdir, ("made",)), "mkdir"),
        (Calls(eval, ("__import__('os').mkdir('made')",)), "builtins.eval"),
        (Calls(np.ndarray, ((2,),)), "numpy.ndarray"),
        (Calls(np.load, ("made",)), "load"),
        (collections.UserDict(), "UserDict"),
    ],
)
def test_nothing_that_a_pickle_names_is_called(value, name, protocol):
    refused("sequence-pool", pickled({**POOL, "other": value}, protocol), saying=["names", name])


def test_paddles_eval_is_only_recognised():
    lod_tensor = Calls(eval, ("data", {"data": POOL["X"]}))
    assert run("sequence-pool", pickled({**POOL, "X": lod_tensor}))["Out"].tolist() == POOLED


def doubled(times):
    value = [X]
    for _ in range(times):
        value = [value, value]
    return value


BOMBS = {
    "deep": (b"\x80\2" + b"]" * 9999 + b"a" * 9998 + b".", "64 levels"),
    "itself": (b"\x80\2]q\0h\0a.", "hold themselves"),
    "doubled": (doubled(60), "members"),
    "deep key": (b"\x80\2})" + b"\x85" * 9999 + b"Ns.", "key"),
    "long": (b"\x80\2(" + b"}" * 99_999 + b"t.", "more Python objects"),
    "long number": (b"\x80\2\x8b" + struct.pack("<I", 9999) + bytes(9999) + b".", "number"),
    "boastful bytes": (b"\x80\4\x8e" + struct.pack("<Q", 2**60) + b".", "damaged"),
    "far memo": (b"\x80\2Nr\xff\xff\xff\xff.", "no tensor"),
    "two pickles": (pickle.dumps(POOL) * 2, "follow its end"),
}


@pytest.mark.parametrize("name", BOMBS)
def test_size_and_depth_are_limited(name, monkeypatch):
    monkeypatch.setattr(pickles, "BUDGET", 4 << 20)
    monkeypatch.setattr("opcli.storage.checkpoint.MOST_MEMBERS", 10_000)
    refused("sequence-pool", pickled(BOMBS[name][0]), saying=BOMBS[name][1])


@pytest.mark.parametrize(
    "old, new", [(b"K\x04K\x05K\x02\x86", b"K\x06K\x05K\x02\x86"), (b"K\x04K\x02\x86", b"K\x05K\x02\x86")]
)
def test_a_view_outside_its_storage(old, new):
    """Its offset, or its stride, is raised so that it ends just beyond."""
    source = rezipped(lambda name, data: data.replace(old, new) if name == "data.pkl" else data)
    with pytest.raises(InputError, match="does not lie inside its storage"):
        open_file(Path(source)).group("step_1").tensor("part")


def test_a_storage_that_fails_its_checksum():
    Path("in.pt").write_bytes((RECORDED / "torch-zip.pt").read_bytes().replace(X[1].tobytes(), X[2].tobytes()))
    refused("sequence-pool", "in.pt:/step_1", "-i", "X=/weight", saying="CRC-32")


def test_fuzzing():
    outcomes = survives_damage(*sorted(RECORDED.iterdir()), trials=1000)
    assert min(outcomes["read"], outcomes["refused"]) > 300
