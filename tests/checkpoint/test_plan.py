"""Per-layer schemes, tensor parallelism, and the plan's runtime support."""

import pytest
import torch

import quantmill as qm
from quantmill.checkpoint import dequantize_checkpoint, plan_checkpoint, quantize_checkpoint
from quantmill.formats.presets import PRESETS

from tests.support.architectures import save_tiny_model
from tests.support.helpers import make_weights
from tests.support.models import (
    assert_rejected,
    compute_logits,
    compute_relative_error,
    copy_model,
    load_strict,
    read_weights,
    save_llama,
)

LAYER = "model.layers.1.{}.weight"
Q_PROJ, K_PROJ, O_PROJ, DOWN_PROJ = map(
    LAYER.format, ("self_attn.q_proj", "self_attn.k_proj", "self_attn.o_proj", "mlp.down_proj")
)


@pytest.fixture(scope="module")
def wide_llama(tmp_path_factory):
    sizes = {"hidden_size": 512, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}
    return save_llama(tmp_path_factory.mktemp("wide_llama"), **sizes)


def get_blocks(plan, *names):
    return [plan.quantized[name].scheme.block if name in plan.quantized else None for name in names]


def test_keep_pattern_on_prediction_head_does_not_change_runtime_support(tmp_path):
    def add_prediction_head(tensors):
        last_layer = {name: tensor for name, tensor in tensors.items() if "layers.1" in name}
        tensors |= {name.replace("layers.1", "layers.2"): tensor.clone() for name, tensor in last_layer.items()}

    model = save_tiny_model("deepseek_v3", tmp_path / "moe")
    source = copy_model(model, tmp_path / "in", add_prediction_head, num_nextn_predict_layers=1)
    expected, actual = plan_checkpoint(source), plan_checkpoint(source, keep="*.layers.2")
    assert any(".experts." in tensor.name and tensor.note == "matches *.layers.2" for tensor in actual.tensors)
    assert (actual.runtimes, actual.config) == (expected.runtimes, expected.config)
    with pytest.raises(qm.QuantmillError, match="cannot load kept experts"):
        plan_checkpoint(source, keep="*.layers.1")


@pytest.mark.parametrize(("rank_count", "block_size"), [(1, 128), (2, 64), (4, 32)])
def test_block_size_divides_each_tensor_parallel_partition(wide_llama, rank_count, block_size):
    plan = plan_checkpoint(wide_llama, tensor_parallel=rank_count)
    assert get_blocks(plan, Q_PROJ, O_PROJ, DOWN_PROJ) == [(128,), (128,), (block_size,)]
    note = next(tensor.note for tensor in plan.tensors if tensor.name == DOWN_PROJ)
    assert rank_count == 1 or f"divide {384 // rank_count} inputs on each rank" in note


def test_tiles_divide_partition_axis_and_key_value_heads_are_replicated(wide_llama):
    plan = plan_checkpoint(wide_llama, "fp8-block", tensor_parallel=4)
    assert get_blocks(plan, K_PROJ, O_PROJ, LAYER.format("mlp.up_proj"), DOWN_PROJ) == [(128, 128)] * 2 + [None] * 2


def test_all_problems_are_reported_together(wide_llama, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/mine").touch()
    with pytest.raises(qm.QuantmillError) as caught:
        quantize_checkpoint(
            wide_llama,
            tmp_path / "out",
            "int4,block=128",
            tensor_parallel=8,
            keep="a",
            overrides={"b": "int8", "*.q_proj": "e5m2"},
        )
    for problem in (
        "tensor_parallel=8 does not divide 4 attention heads",
        "keep pattern 'a' matches no",
        "override pattern 'b' matches no",
        "compressed-tensors does not support scheme e5m2",
        "does not divide 48 inputs on each rank",
        "not an output of quantmill",
    ):
        assert problem in str(caught.value)


def test_keep_takes_precedence_over_first_matching_override(wide_llama):
    plan = plan_checkpoint(wide_llama, keep=["*.0.mlp"], overrides={"*.down_proj": "int8", "*.mlp": "int4,block=32"})
    names = (DOWN_PROJ, LAYER.format("mlp.up_proj"), Q_PROJ, "model.layers.0.mlp.down_proj.weight")
    assert get_blocks(plan, *names) == [(-1,), (32,), (128,), None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"overrides": {"*.embed_tokens": "int8"}}, "matches no linear layer"),
        ({"overrides": {"*": "int8", "*.mlp": "fp8"}}, r"'\*\.mlp' matches no linear layer"),
        ({"overrides": {"*.mlp": "int9"}}, "unknown scheme"),
        ({"tensor_parallel": 0}, "tensor_parallel must be an integer"),
        ({"runtime": "vlm"}, "Did you mean 'vllm'"),
        ({"runtime": "vllm", "scheme": "int4,block=8"}, "no kernel for q4f,block=8.*work here: int8, int4"),
        ({"runtime": "vllm", "overrides": {"*.q_proj": "int8"}}, "fuses layers that have different schemes"),
        ({"runtime": "vllm", "scheme": "fp8-block"}, "end in a partial tile"),
        ({"runtime": "transformers", "format": "native"}, "read by quantmill alone"),
        ({"ray": "local", "device": "cuda:1"}, "picks the GPU itself"),
    ],
)
def test_infeasible_options_are_rejected(llama, tmp_path, options, message):
    assert_rejected(message, tmp_path, llama, tmp_path / "out", **options)


def test_plan_reports_runtime_support(wide_llama):
    for rank_count in (1, 4):
        support = plan_checkpoint(wide_llama, tensor_parallel=rank_count).runtimes["vllm"]
        assert (support.loads, support.reasons) == (True, [])
    for options, expected_runtimes in (({"scheme": "q4f,block=8"}, ["transformers"]), ({"format": "native"}, [])):
        runtimes = plan_checkpoint(wide_llama, **options).runtimes
        assert [name for name, support in runtimes.items() if support.loads] == [*expected_runtimes, "quantmill"]


def test_mixed_schemes_use_load_dtype_for_scales(tmp_path):
    source = save_llama(tmp_path / "in", torch.float16)
    report = quantize_checkpoint(source, tmp_path / "q", overrides={"*.mlp": "mxfp4"})
    assert "scale=bf16" in report["tensors"][Q_PROJ]["stored_as"]
    dequantize_checkpoint(tmp_path / "q", tmp_path / "plain")
    assert (
        compute_relative_error(
            compute_logits(load_strict(tmp_path / "q")), compute_logits(load_strict(tmp_path / "plain"))
        )
        == 0
    )


@pytest.mark.parametrize("preset", PRESETS)
def test_zero_and_tiny_blocks_have_finite_scales_and_typical_error(llama, tmp_path, preset):
    def insert_tiny_values(tensors):
        tensors[K_PROJ].zero_()
        tensors[Q_PROJ][:4] = torch.tensor([0, 1e-20, 1e-30, 1e-40])[:, None]
        tensors[DOWN_PROJ] = make_weights(192, 256, scale=1e-3)

    report = quantize_checkpoint(copy_model(llama, tmp_path / "in", insert_tiny_values), tmp_path / "q", preset)
    errors = {name: report["tensors"][name]["relative_error"] for name in (K_PROJ, DOWN_PROJ, O_PROJ)}
    assert (errors[K_PROJ], errors[DOWN_PROJ]) == (0, pytest.approx(errors[O_PROJ], rel=0.3))
    assert all(tensor.float().isfinite().all() for tensor in read_weights(tmp_path / "q").values())
    model = load_strict(tmp_path / "q")
    assert compute_logits(model).isfinite().all()
    assert model.get_parameter(Q_PROJ)[:4].abs().max() < 1e-19


def test_half_precision_blocks_with_zeros_stay_finite_in_e5m2(tmp_path):
    x = torch.tensor([[0, 0, 0.1, 0.1]], dtype=torch.float16)
    qm.save_file({"w": x}, tmp_path / "in")
    quantize_checkpoint(tmp_path / "in", tmp_path / "q", "e5m2")
    torch.testing.assert_close(qm.dequantize(qm.load_file(tmp_path / "q")["w"]), x)
