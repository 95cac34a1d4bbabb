import os
from importlib.util import find_spec

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("TQDM_DISABLE", "1")
os.environ["QUANTMILL_EMULATE"] = "1"
# Test files run in parallel, and spin-waiting OpenMP threads would compete for the cores.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
pytest.register_assert_rewrite("tests.support")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    import torch

    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("ray") and not find_spec("ray"):
            item.add_marker(pytest.mark.skip(reason="needs the extra `ray`, which has no build for Python 3.15"))


@pytest.fixture(autouse=True)
def check_default_dtype():
    """Building a model must not change torch's default dtype for the rest of the process."""
    import torch

    yield
    actual = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    assert actual == torch.float32


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The directory of a small bf16 Llama model. It is shared, so tests must not modify it."""
    from tests.support.models import save_llama

    return save_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def service():
    from tests.support.processes import start_service

    with start_service() as client:
        yield client
