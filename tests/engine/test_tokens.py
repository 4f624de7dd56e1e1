"""Which rows count, and against which labels: loss masks, packed documents, shifted labels and an encoder's mask."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import SCE, W, cli, refused, run, save, token_losses
from hypothesis import given, settings
from hypothesis import strategies as st

import opcli
from opcli.engine import call
from opcli.engine.bind import labels as bound_labels
from opcli.storage import packing

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.filterwarnings("ignore::opcli.UnusedWarning")]
Z = np.random.default_rng(3).normal(size=(2, 4, 7))
Y = np.array([[3, 0, 6, 2], [5, 1, 4, 4]])
OWN, NEXT = token_losses(Z, Y), token_losses(Z, np.roll(Y, -1, 1))
MASK = np.array([[1, 1, 1, 1], [1, 1, 0, 0]])
BATCH = {"logits": Z, "labels": Y}


def assert_losses(results, expected):
    np.testing.assert_allclose(results["Loss"][..., 0], expected, 1e-12)


def documents_of(positions, mask):
    """Each document's rows in the mask, as (b, t)."""
    documents = []
    for b, row in enumerate(positions):
        documents.append([])
        for t in np.flatnonzero(mask[b]):
            if documents[-1] and row[t] <= row[documents[-1][-1][1]]:
                documents.append([])
            documents[-1].append((b, t))
    return documents


@settings(max_examples=40)
@given(seed=st.integers(0, 2**32), window=st.sampled_from([1, 3, 1000]))
def test_packed_rows_in_calls_and_files(seed, window):
    rng = np.random.default_rng(seed)
    lead = rng.integers(1, 4), rng.integers(2, 9)
    z, y = rng.normal(size=(*lead, 11)), rng.integers(2, 11, lead)
    positions = np.arange(lead[1]) - np.maximum.accumulate(np.arange(lead[1]) * (rng.random(lead) < 0.3), 1)
    mask, answers = rng.random((2, *lead)) < 0.8
    documents = documents_of(positions, mask)
    each = token_losses(z, np.roll(y, -1, 1))
    sums = [sum(each[b, t] * answers[b, t + 1] for b, t in rows if (b, t + 1) in rows) for rows in documents]
    means = [np.mean([z[row] for row in rows], 0) if rows else np.zeros(11) for rows in documents]
    layout = {"position_ids": positions, "attention_mask": mask}
    scores = layout | {"logits": z, "labels": y, "input_ids": y, "completion_mask": answers}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "WINDOW", window), patch.setattr(bound_labels, "WINDOW", window)
        for results in opcli.run(SCE, scores, shift=True), run(SCE, save("in.npz", scores), "--shift", "--memory", 500):
            np.testing.assert_allclose(results["SequenceLoss"][:, 0], sums, 1e-12)
        np.testing.assert_allclose(opcli.run("sequence-pool", layout | {"X": z})["Out"], means, 1e-12, 1e-15)


def test_a_repeated_call_finds_other_documents_without_a_new_plan(monkeypatch):
    def rows(*positions):
        tensors = BATCH | {"position_ids": np.array(positions), "input_ids": Y, "attention_mask": np.ones_like(Y)}
        return opcli.run(SCE, tensors, shift=True)["SequenceRows"].ravel().tolist()

    assert rows([0, 1, 0, 1], [0, 1, 2, 3]) == [1, 1, 3] and rows([0, 1, 2, 3], [0, 1, 2, 3]) == [3, 3]
    monkeypatch.setattr(call, "bind", pytest.fail)
    assert rows([0, 0, 1, 2], [0, 1, 2, 0]) == [0, 2, 2, 0] and rows([1, 2, 3, 4], [0, 1, 2, 3]) == [3, 3]


@pytest.mark.parametrize("name", ["cu_seqlens", "cu_seq_lens", "cu_seq_lens_q"])
def test_packed_offsets_run_over_both_axes(name):
    source = save("in.h5", BATCH | {"last_hidden_state": Z, name: np.int32([0, 3, 4, 8])})
    refused(SCE, source, saying="--shift")
    results = run(SCE, source, "--shift")
    assert_losses(results, NEXT * [[1, 1, 0, 0], [1, 1, 1, 0]])
    assert results["Loss@LOD0"].tolist() == [0, 3, 4, 8]
    cli("compare", "out.h5", "out.h5")
    np.testing.assert_allclose(run("sequence-pool", source)["Out"], [Z[0, :3].mean(0), Z[0, 3], Z[1].mean(0)])
    cli("grad-check", SCE, source, "--shift"), cli("grad-check", "sequence-pool", source, "--normalize")
    refused(SCE, save("in.h5", BATCH | {name: [0, 3, 7]}), "--shift", saying=[name, "all 8 rows"])


def test_a_nan_in_packed_rows_is_placed_in_its_document():
    loss = np.zeros((1, 8, 1))
    loss[0, 5] = np.nan
    found = cli("inspect", save("in.h5", {"Loss": loss, "Loss@LOD0": [0, 3, 4, 8]}), "--check-finite", status=1)
    assert "sequence 2" in found.out


def test_one_row_of_positions_serves_the_batch_and_one_document_can_be_pooled():
    assert_losses(opcli.run(SCE, BATCH | {"position_ids": [[0, 1, 0, 1]]}, shift=True), NEXT * [1, 0, 1, 0])
    np.testing.assert_allclose(
        opcli.run("sequence-pool", {"X": Z[:1], "position_ids": [[0, 1, 2, 3]]})["Out"], Z[:1].mean(1)
    )


def test_list_columns_need_shift_and_may_be_packed():
    flat, y = Z.reshape(8, 7), Y.ravel()
    columns = {"logits": [flat[:5].tolist(), flat[5:].tolist()], "labels": [y[:5], y[5:]]}
    pq.write_table(pa.table(columns), "in.parquet")
    refused(SCE, "in.parquet", saying="list columns")
    pq.write_table(pa.table(columns | {"position_ids": [[0, 1, 0, 1, 2], [3, 4, 5]]}), "in.parquet")
    assert run(SCE, "in.parquet", "--shift")["SequenceRows"].ravel().tolist() == [1, 2, 2]


def test_input_ids_as_labels_need_shift():
    refused(SCE, save("in.npz", {"logits": Z[0], "input_ids": Y[0]}), "-i", "Label=input_ids", saying="--shift")


def test_a_loss_mask_shifts_with_the_labels_also_when_it_is_bound_as_mask():
    source = save("in.npz", BATCH | {"loss_mask": [[0, 0, 0, 1], [0, 1, 1, 0]], "attention_mask": MASK})
    for flags in ([], ["-i", "Mask=loss_mask"]):
        assert_losses(run(SCE, source, "--shift", *flags), NEXT * [[0, 0, 1, 0], [1, 0, 0, 0]])
    assert_losses(run(SCE, source, "--no-shift"), OWN * [[0, 0, 0, 1], [0, 1, 0, 0]])


def test_shift_labels_are_not_shifted_again():
    tensors = BATCH | {"shift_labels": np.roll(Y, -1, 1)}
    for flags in ([], ["--shift"]):
        assert_losses(run(SCE, save("in.npz", tensors), *flags), NEXT)
    assert_losses(run(SCE, "in.npz", "--ignore", "shift_labels", "--no-shift"), OWN)
    sliced = BATCH | {"shift_labels": Y[:, 1:]}
    assert_losses(run(SCE, save("in.npz", sliced), "--shift"), NEXT * [1, 1, 1, 0])
    assert_losses(run(SCE, save("in.npz", sliced | {"logits": Z[:, :-1]})), NEXT[:, :-1])
    refused(SCE, save("in.npz", tensors | {"loss_mask": MASK}), saying="--input LossMask=loss_mask")
    assert_losses(run(SCE, "in.npz", "-i", "LossMask=loss_mask"), NEXT * MASK)


@pytest.mark.parametrize(
    ("beside", "counts"),
    [
        ({}, MASK),
        ({"input_ids": np.where(MASK, Y, 0)}, MASK),
        ({"input_ids": np.roll(Y, 1, 1)}, MASK),
        ({"input_ids": Y + 1, "labels": np.where(MASK, Y, -100)}, MASK),
        ({"input_ids": Y + 1, "decoder_input_ids": Y}, 1),
        ({"input_ids": Y + 1, "decoder_attention_mask": MASK[::-1]}, MASK[::-1]),
        ({"input_ids": np.ones((2, 9), int), "attention_mask": np.ones((2, 9), int)}, 1),
        ({"input_ids": Y[:, :3], "attention_mask": MASK[:, :3], "labels": np.where(MASK[::-1], Y, -100)}, MASK[::-1]),
        ({"input_ids": Y + 1}, None),
        ({"input_ids": np.ones((2, 5), int), "attention_mask": np.pad(MASK, [(0, 0), (1, 0)])}, None),
    ],
)
def test_an_attention_mask_removes_rows_only_if_it_is_the_labels(beside, counts):
    tensors = BATCH | {"attention_mask": MASK} | beside
    if counts is None:
        refused(SCE, save("in.npz", tensors), "--no-shift", saying=["--ignore attention_mask", "Mask=attention_mask"])
        return assert_losses(run(SCE, "in.npz", "--no-shift", "--ignore", "attention_mask"), OWN)
    assert_losses(run(SCE, save("in.npz", tensors), "--no-shift"), OWN * counts)
    assert_losses(opcli.run(SCE, tensors, shift=False), OWN * counts)


def test_a_mask_is_judged_again_in_each_call():
    tensors = BATCH | {"attention_mask": MASK}
    assert_losses(opcli.run(SCE, tensors | {"input_ids": Y}, shift=False), OWN * MASK)
    with pytest.raises(opcli.InputError, match="encoder"):
        opcli.run(SCE, tensors | {"input_ids": Y + 1}, shift=False)


def test_a_classifiers_attention_mask_is_harmless():
    source = save("in.npz", {"logits": Z[:, 0], "labels": Y[:, 0], "input_ids": Y, "attention_mask": MASK})
    assert_losses(run(SCE, source), OWN[:, 0])


def test_classes_on_axis_1_are_named():
    refused(SCE, save("in.npz", BATCH | {"logits": Z.transpose(0, 2, 1)}), "--no-shift", saying="axis 1")


def test_a_negative_padding_idx_is_refused_only_where_pytorch_would_differ():
    def pooled(ids, **more):
        return opcli.run("embedding-pool", {"Ids": [ids], "W": W}, pooltype="SUM", padding_idx=-1, **more)["Out"][0]

    np.testing.assert_allclose(
        [pooled([5, -1]), pooled([1, 2]), pooled([5, 0], compat="paddle")], [W[5], W[1] + W[2], W[5] + W[0]]
    )
    with pytest.raises(opcli.InputError, match="padding_idx=5"):
        pooled([5, 0])


@pytest.mark.parametrize(
    ("operator", "tensors", "flags"),
    [
        (SCE, {"Logits": Z[0], "Label": Y[0]}, ["--label-smoothing", 0.1]),
        (SCE, {"Logits": Z[0], "Label": np.full((4, 7), 1 / 7)}, ["--soft-label"]),
        (SCE, {"SampledLogits": Z[0], "SampledLabels": Y[0]}, []),
        ("sampled-softmax-loss", {"X": Z[0, :, :2], "W": W, "Labels": Y[1]}, ["--num-samples", 2]),
    ],
)
def test_a_loss_that_is_no_likelihood_has_no_perplexity(operator, tensors, flags):
    sources = save("a.npz", tensors), save("b.npz", tensors)
    assert "perplexity" not in cli("run", operator, *sources, *flags, "--json").lines[-1]["total"]
    for inputs in (sources, sources[:1], [sources[0], "--resume"]):
        printed = cli("run", operator, *inputs, *flags).out
        assert "mean" in printed and "erplexity" not in printed
