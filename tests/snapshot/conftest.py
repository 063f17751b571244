import gc

import pytest


@pytest.fixture(autouse=True)
def own_home(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("CUDADOC_HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.delenv("JPY_SESSION_NAME", raising=False)


@pytest.fixture(autouse=True)
def quick_collections():
    """A restore ends with a collection, which need not walk all that pytest has imported."""
    gc.freeze()
    yield
    gc.unfreeze()
