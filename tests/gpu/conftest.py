import os

import pytest

if not os.environ.get("CI"):
    pytest.importorskip("numba_cuda")
if os.environ.get("OPCLI_TEST_GPU") != "card":
    from ptx import stubs

    stubs.load()  # before anything loads NVIDIA's own
