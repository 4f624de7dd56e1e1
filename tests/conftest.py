import numpy as np
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("helpers")


@pytest.fixture
def rng():
    return np.random.default_rng(5)


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working folder."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def dirty_buffers(monkeypatch):
    """Recycled memory holds anything, so a kernel must write every entry of its outputs."""
    from opcli.host import buffers

    monkeypatch.setattr(buffers, "empty", lambda shape, dtype: np.full(shape, 77, dtype))
