"""Each kernel compiles and assembles for real cards, in each type that the simulator launched it with."""

import importlib
import json
import os
import re
import subprocess
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import numba
import numpy as np
import pytest
from helpers import ROOT
from numba import cuda

LINES = sorted(set(Path(os.environ["OPCLI_SIGNATURES"]).read_text().splitlines()))
SIGNATURES = [json.loads(line) for line in LINES]
PTXAS = next(file.locate() for file in metadata.files("nvidia-cuda-nvcc") if file.name == "ptxas")


def test_every_kernel_was_launched():
    declared = {
        (".".join(path.relative_to(ROOT).with_suffix("").parts), name)
        for path in (ROOT / "opcli").rglob("*.py")
        if "from opcli.kernels.gpu import" in path.read_text()
        for name in re.findall(r"@kernel\ndef (\w+)", path.read_text())
    }
    assert len(declared) > 30 and declared == {(module, name) for module, name, _ in SIGNATURES}


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
@pytest.mark.parametrize(
    ("module", "name", "types"), SIGNATURES, ids=lambda value: value if isinstance(value, str) else ""
)
def test_kernel(module, name, types, capability, monkeypatch, tmp_path):
    from numba.cuda import dispatcher

    # Device functions are compiled for the current card, and there is none.
    monkeypatch.setattr(dispatcher, "get_current_device", lambda: SimpleNamespace(compute_capability=(8, 0)))
    scalars = [numba.from_dtype(np.dtype(dtype)) for dtype, _ in types]
    signature = tuple(
        numba.types.Array(t, axes, "C") if axes else t for t, (_, axes) in zip(scalars, types, strict=True)
    )
    ptx, _ = cuda.compile_ptx(getattr(importlib.import_module(module), name).py_func, signature, cc=capability)
    (tmp_path / "kernel.ptx").write_text(ptx)
    command = [PTXAS, "-v", "-arch=sm_{}{}".format(*capability), "kernel.ptx", "-o", "kernel.cubin"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report)) == {"0"}, report
    assert int(re.search(r"Used (\d+) registers", report)[1]) <= 128, report  # two blocks fit a multiprocessor
    if all(dtype != "float64" for dtype, _ in types):
        assert ".f64" not in ptx
