import signal

import pytest
from hypothesis import HealthCheck, settings

SEEDED = settings(derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow])
settings.register_profile("quick", SEEDED, max_examples=200)
settings.register_profile("long", SEEDED, max_examples=30_000)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _own_compilation_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXGIBBS_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c_works():
    """A shell starts a background job with Ctrl-C ignored, and a run respects that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def stand_in_gpu(monkeypatch):
    """A machine whose best device is a GPU. It is a CPU that runs a GPU's forms."""
    import jax

    from jaxgibbs.backend import target

    gpu, find = target.Target("gpu", (jax.devices("cpu")[0],)), target._all
    monkeypatch.setattr(target, "_all", lambda kind=None: gpu if kind in (None, "gpu") else find(kind))
    return gpu
