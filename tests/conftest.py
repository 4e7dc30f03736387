import pytest


@pytest.fixture(scope="session", autouse=True)
def _own_compilation_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXGIBBS_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
