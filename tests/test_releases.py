"""What earlier releases wrote still opens, and what their manuals showed still runs.

Each folder of `released/` holds files that the release wrote, which must never be replaced.
"""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from examples import blocks, run_examples
from helpers import POOL, POOLED, ROOT, cli, run, save

pytestmark = pytest.mark.usefixtures("here")
RELEASED = ROOT / "tests" / "released"
OUTPUTS = sorted([*RELEASED.glob("*/*/forward.*"), *RELEASED.glob("*/*/grad.*")])
EXAMPLES = sorted(RELEASED.glob("*/examples/*.txt"))
MORE_CASES = "`verify` has more cases"
CHANGED = {
    "ok 7 of 7 cases pass": ("ok ... cases pass", MORE_CASES),
    "ok 15 of 15 cases pass": ("ok ... cases pass", MORE_CASES),
    "FAIL 12 of 14 cases pass": ("FAIL ... cases pass", MORE_CASES),
    "ok 8 of 8 tensors match, in 7 files": ("ok ... tensors match, in ... files", MORE_CASES),
    "It fails only where an input holds NaN or an infinity.\n...\n": ("", "only if one condition alone"),
    "..., perplexity 23.6...": ("..., mean 3.16...", "A loss that is no likelihood has no perplexity"),
}
"""What an example showed, what it prints now, and the words with which the changelog says so."""


def name_of(path):
    return str(path.relative_to(RELEASED))


def stored(path):
    """The tensors of an output, read without opcli."""
    with np.load(path) if path.suffix == ".npz" else h5py.File(path) as file:
        names = str(file["opcli_tensors"] if path.suffix == ".npz" else file.attrs["opcli_tensors"]).split(",")
        return {name: file[name][...] for name in names}


@pytest.mark.floors
@pytest.mark.parametrize("path", OUTPUTS, ids=name_of)
def test_an_output_opens_whole(path):
    tensors = stored(path)
    (group,) = cli("inspect", path, "--json").json["groups"]
    assert {each["name"]: tuple(each["shape"]) for each in group["tensors"]} == {
        name: values.shape for name, values in tensors.items()
    }
    assert group["attributes"]["operator"] == path.parent.name
    cli("compare", path, save("plain.h5", tensors), "--rtol", 0, "--atol", 0)


@pytest.mark.parametrize("path", OUTPUTS, ids=name_of)
def test_its_case_gives_the_same_results_today(path):
    """They replace the old output without --force, as it is known for one."""
    case = path.with_name("case.h5")
    shutil.copy(path, path.name)
    flags = ["--grad"] if path.stem == "grad" else []
    report = cli("run", path.parent.name, case, *flags, "-o", path.name, "--resume", "--json").json
    assert report["status"] == "done"
    cli("compare", path.name, path)
    cli("compare", path.name, f"{case}:/expected/{path.stem}")


def test_an_output_serves_as_an_input():
    sampled = RELEASED / "0.2.0" / "sample-logits" / "forward.h5"
    logits = stored(sampled)["SampledLogits"].astype("f8")
    expected = np.logaddexp.reduce(logits, 1) - logits[:, 0]
    np.testing.assert_allclose(run("softmax-cross-entropy", sampled)["Loss"][:, 0], expected, 1e-5)


def test_a_benchmark_serves_as_a_baseline():
    flags = "--workload", "small", "--seconds", 0, "--threads", 1, "--json"
    (row,) = cli("bench", "shard-index", *flags, "--baseline", RELEASED / "0.2.0" / "bench.json").json["rows"]
    assert row["baseline_speedup"] > 0


@pytest.mark.parametrize("name", ["gradient.h5", "gradient.npz"])
def test_the_first_releases_sparse_gradient_opens(name):
    path = RELEASED / "0.1.0" / name
    dense = {"X@GRAD": [[4, 5.5]], "W@GRAD": [[-1.0, -2], [0, 0], [2, 4]]}
    assert cli("compare", path, save("expected.h5", dense), "--json").json["passed"]
    (group,) = cli("inspect", path, "--json").json["groups"]
    assert [tensor["name"] for tensor in group["tensors"]] == ["W@GRAD", "W@GRAD@HEIGHT", "W@GRAD@ROWS", "X@GRAD"]
    assert group["attributes"].items() >= {"opcli_format": 1, "num_classes": 4, "is_sparse": True}.items()
    Path(name).write_bytes(path.read_bytes())
    assert run("sequence-pool", save("in.h5", POOL), to=name)["Out"].tolist() == POOLED  # it is known as an output


def is_still_shown(path):
    """Whether today's page begins with the same examples, so that they run with it."""
    shown = blocks(path.read_text())
    pages = [*ROOT.glob(f"{path.stem}.md"), *ROOT.glob(f"docs/{path.stem}.md")]
    return any(blocks(page.read_text())[: len(shown)] == shown for page in pages)


@pytest.mark.thorough
@pytest.mark.parametrize("path", [path for path in EXAMPLES if not is_still_shown(path)], ids=name_of)
def test_the_examples_still_run(path):
    text = path.read_text()
    for shown, (printed, _) in CHANGED.items():
        text = text.replace(shown, printed)
    run_examples(text)


def test_the_changelog_has_each_change_to_an_example():
    changelog = (ROOT / "CHANGELOG.md").read_text()
    examples = "".join(path.read_text() for path in EXAMPLES)
    for shown, (_, words) in CHANGED.items():
        assert shown in examples and words in changelog, shown
