import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests never write to the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUMULANTNET_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def mnist_dir():
    if not os.environ.get("CUMULANTNET_MNIST"):
        pytest.skip("set CUMULANTNET_MNIST to the folder of the MNIST files")
    return Path(os.environ["CUMULANTNET_MNIST"])
