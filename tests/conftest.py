"""Models that the whole suite shares. A test that changes one must put it back."""

import os
from functools import cache

import pytest
from hypothesis import settings

import ffnmem

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    from tests import tiny

    return cache(
        lambda architecture: tiny.save(architecture, tmp_path_factory.mktemp("models") / architecture)
    )


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    return cache(lambda architecture: ffnmem.load_model(tiny_folder(architecture), device="cpu"))


@pytest.fixture(scope="session")
def real():
    """Pretrained models by hub name."""
    return cache(ffnmem.load_model)


@pytest.fixture(scope="session")
def oracle(tiny_folder):
    """The plain `transformers` judge for a tiny architecture or a hub name."""
    from tests.oracle import Oracle

    return cache(lambda name: Oracle(name if "/" in name else tiny_folder(name)))


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FFNMEM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """The planted models, by kind."""
    from tests import planted

    return cache(lambda kind: ffnmem.load_model(planted.save(tmp_path_factory.mktemp(kind), kind)))


def pytest_sessionstart():
    """Parallel test processes share the cores, and so do the programs that they start."""
    if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
        os.environ["OMP_NUM_THREADS"] = str(max(1, (os.cpu_count() or 1) // workers))
