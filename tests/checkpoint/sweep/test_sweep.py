"""Every model type is quantized correctly or rejected by name, and the checks detect an incorrect output."""

import shutil
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from quantmill.checkpoint import quantize_checkpoint
from quantmill.formats.errors import CheckpointError

from tests.checkpoint.sweep import checks
from tests.checkpoint.sweep.cases import CASES
from tests.checkpoint.sweep.checks import check_output, check_quantization
from tests.checkpoint.sweep.models import load_or_build_reference
from tests.checkpoint.sweep.report import DOCS_PATH, compute_right_fraction, count_statuses, format_docs
from tests.checkpoint.sweep.runner import MAX_ALLOCATED_BYTES, CaseTimeout, limit_resources, run_case

# A type that stops building leaves the denominator, so the denominator has a lower bound too.
MIN_BUILDABLE_COUNT = 300
MIN_RIGHT_FRACTION = 0.88
LLAMA = CASES["llama"]
LAYER = "model.layers.1.self_attn.o_proj"


@pytest.mark.full
def test_no_model_type_is_wrong_and_docs_are_current(tmp_path):
    results = {name: run_case(case, tmp_path) for name, case in CASES.items()}
    assert {name: result.reason for name, result in results.items() if result.status == "wrong"} == {}
    counts = count_statuses(results, is_text_generating=True)
    assert counts.total() - counts["unbuildable"] >= MIN_BUILDABLE_COUNT
    assert compute_right_fraction(counts) >= MIN_RIGHT_FRACTION
    assert count_statuses(results, is_text_generating=False)["unbuildable"] == 0
    assert DOCS_PATH.read_text() == format_docs(results), "run `python -m tests.checkpoint.sweep --write-docs`"


@pytest.mark.parametrize("model_type", ["qwen3_moe", "t5", "vit"])
def test_model_type_is_right(tmp_path, model_type):
    result = run_case(CASES[model_type], tmp_path)
    assert (result.status, result.runtime) == ("right", "transformers"), result.reason


@pytest.fixture(scope="module")
def llama_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sweep")
    reference = load_or_build_reference(LLAMA, directory)
    assert check_quantization(LLAMA, reference, directory / "source", directory / "output").status == "right"
    return directory


@pytest.fixture(scope="module")
def reference(llama_directory):
    return load_or_build_reference(LLAMA, llama_directory)


@pytest.mark.parametrize(
    ("name", "corrupt", "expected_reason"),
    [
        ("model.norm.weight", None, "missing_keys"),
        ("model.norm.weight", torch.ones_like, "model.norm.weight differs"),
        (f"{LAYER}.weight_scale", torch.zeros_like, f"{LAYER}.weight differs"),
        (f"{LAYER}.weight_packed", lambda tensor: tensor.flip(0), f"{LAYER}.weight differs"),
    ],
)
def test_corrupted_tensor_is_wrong(tmp_path, llama_directory, reference, name, corrupt, expected_reason):
    output = shutil.copytree(llama_directory / "output", tmp_path / "output")
    tensors = load_file(llama_directory / "output/model.safetensors")
    tensor = tensors.pop(name)
    save_file(tensors | ({name: corrupt(tensor)} if corrupt else {}), output / "model.safetensors", {"format": "pt"})
    result = check_output(LLAMA, reference, output)
    assert result.status == "wrong"
    assert expected_reason in result.reason


def test_correct_weights_with_different_logits_are_wrong(tmp_path, llama_directory, reference):
    output = shutil.copytree(llama_directory / "output", tmp_path / "output")
    (output / "config.json").write_text((output / "config.json").read_text().replace('"silu"', '"tanh"'))
    result = check_output(LLAMA, reference, output)
    assert result.status == "wrong"
    assert "exceeds" in result.reason


@pytest.mark.parametrize("runtime", ["transformers", "quantmill"])
def test_partly_unquantized_output_is_wrong(tmp_path, llama_directory, reference, runtime):
    quantize_checkpoint(llama_directory / "source", tmp_path / "output", "int8", keep=["*.down_proj"])
    result = check_output(LLAMA, reference, tmp_path / "output", runtime)
    assert (result.status, result.unquantized_fraction) == ("wrong", pytest.approx(0.2))


@pytest.mark.parametrize(
    ("error", "expected_status"),
    [
        (CheckpointError("model type 'llama' is unsupported"), "rejected"),
        (CheckpointError(f"tensor '{LAYER}.weight' is unsupported"), "rejected"),
        (CheckpointError("nothing to quantize"), "wrong"),
        (KeyError("llama"), "wrong"),
    ],
)
def test_only_a_quantmill_error_with_a_name_is_a_rejection(tmp_path, monkeypatch, error, expected_status):
    def raise_error(*_, **_options):
        raise error

    monkeypatch.setattr(checks, "quantize_checkpoint", raise_error)
    assert run_case(LLAMA, tmp_path).status == expected_status


def test_resource_limits_stop_a_hang_and_a_large_allocation():
    with pytest.raises(CaseTimeout), limit_resources(timeout_seconds=0.01):
        time.sleep(10)
    with pytest.raises(RuntimeError, match="allocate"), limit_resources():
        torch.empty(64 * MAX_ALLOCATED_BYTES, dtype=torch.uint8)
