"""Regenerates the records behind the plan's vLLM entry with vLLM's loader, and compares them."""

import json

import pytest

from quantmill.checkpoint.output_formats.compressed_tensors.vllm_records import load_records

from tests.checkpoint.vllm import sweep

pytestmark = pytest.mark.full


def test_records_match_the_installed_registry(loaders):
    installation, records = loaders["h100"].get_installation(), load_records()
    assert (records.version, records.registered) == (installation["version"], installation["architectures"])
    model_types = sweep.list_model_types(records.registered)
    assert set(records.tested) <= {sweep.ARCHITECTURE_NAMES[model_type] for model_type in model_types}


@pytest.mark.parametrize("model_type", sweep.list_model_types(load_records().registered))
def test_record_matches_loader(loaders, tmp_path, model_type):
    """After an intended change, run `python -m tests.checkpoint.vllm.sweep MODEL_TYPE`."""
    stored = json.loads(sweep.RECORDS_PATH.read_text())["tested"]
    architecture = sweep.ARCHITECTURE_NAMES[model_type]
    assert sweep.build_record(model_type, loaders, tmp_path) == stored.get(architecture)
