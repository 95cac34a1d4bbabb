from functools import cache

import pytest

from tests.checkpoint.vllm.loader_process import start_loaders
from tests.checkpoint.vllm.models import save_model


@pytest.fixture(scope="module")
def loaders():
    """vLLM's layers for a model type depend on the models that the process loaded before, so files do not share one."""
    with start_loaders() as processes:
        yield processes


@pytest.fixture(scope="session")
def get_source(tmp_path_factory):
    """A cached `save_model`. The directories are shared, so tests must not modify them."""

    @cache
    def save_source(model_type, **changes):
        return save_model(model_type, tmp_path_factory.mktemp(model_type), **changes)

    return save_source
