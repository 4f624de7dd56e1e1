import gc
import pickle

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("helpers", "examples")


def pytest_collection_finish():
    """Compiling makes many objects, and the collector would go through every test and library again for them."""
    gc.freeze()
    gc.set_threshold(50_000)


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


@pytest.fixture
def in_parts(monkeypatch):
    """`opcli run` cuts its job as for three workers, and runs the parts in this process, the last one first."""
    from opcli.engine.batch import parts, schedule

    def compute(item, progress, prepared, sink, whole=schedule.compute_here):
        if len(parts.divide(prepared.bound, 2)) < 2:
            return whole(item, progress, prepared, sink)

        def run_parts(orders):
            sent = pickle.loads(pickle.dumps(orders))
            answers = [parts.run_part(prepared, order, item.folder, progress) for order in reversed(sent)]
            return pickle.loads(pickle.dumps(answers[::-1]))

        return parts.share(3, run_parts, prepared, sink)

    monkeypatch.setattr(schedule, "compute_here", compute)
