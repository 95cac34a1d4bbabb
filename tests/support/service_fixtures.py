"""Fixtures for the service's tests, which load this file as a plugin."""

import pytest

from quantmill.checkpoint import quantize_checkpoint

from tests.support.models import read_weight_files, save_llama
from tests.support.service_helpers import SLOW_JOB_OPTIONS


def save_large_llama(directory):
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8, "num_attention_heads": 4}
    return save_llama(directory, max_shard_size="20MB", **sizes)


@pytest.fixture(scope="session")
def large_llama(tmp_path_factory):
    return save_large_llama(tmp_path_factory.mktemp("models") / "large")


@pytest.fixture(scope="session")
def expected_weight_files(large_llama, tmp_path_factory):
    """The weight files of `large_llama` from an uninterrupted `quantize_checkpoint` call."""
    output = tmp_path_factory.mktemp("expected_weight_files") / "output"
    quantize_checkpoint(large_llama, output, shard_bytes=SLOW_JOB_OPTIONS["shard_bytes"])
    return read_weight_files(output)
