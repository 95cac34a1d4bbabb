import pytest

from tests.support.models import read_weight_files
from tests.support.processes import start_service, wait_until
from tests.support.service_helpers import get_metric, wait_until_state
from tests.support.service_load import MEMORY_BYTES, OVERHEAD_BYTES, SETTINGS, run_load_test

pytest_plugins = ["tests.support.service_fixtures"]


@pytest.mark.parametrize(("clients", "seconds"), [(16, 2), pytest.param(64, 20, marks=pytest.mark.full)])
def test_every_response_under_load_is_correct_or_retryable(large_llama, expected_weight_files, clients, seconds):
    with start_service(model_roots=large_llama.parent, **SETTINGS) as service:
        statuses, memory_growth, job_ids = run_load_test(service, "large", clients, seconds)
        assert statuses[200] >= clients
        assert memory_growth < MEMORY_BYTES + OVERHEAD_BYTES
        wait_until(lambda: get_metric(service, "quantmill_memory_in_flight_bytes") == 0, 10)
        for job_id in job_ids:
            assert (
                read_weight_files(service.data_directory / wait_until_state(service, job_id)["output"])
                == expected_weight_files
            )
