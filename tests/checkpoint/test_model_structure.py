"""The plan follows the real model: its linear layers, and the tensors that it needs."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

from quantmill.checkpoint import load_model, plan_checkpoint, quantize_checkpoint
from quantmill.checkpoint.architectures import introspection
from quantmill.checkpoint.architectures.decoder_layouts import build_decoder_structure
from quantmill.checkpoint.architectures.families import MODEL_FAMILIES
from quantmill.checkpoint.architectures.meta_model import build_meta_model
from quantmill.checkpoint.architectures.row_selection import RowSelection
from quantmill.checkpoint.architectures.structure import RowRange
from quantmill.checkpoint.sources.source import open_source
from quantmill.checkpoint.storage.chunking import Region
from quantmill.checkpoint.storage.tensor_reader import ReadContext

from tests.checkpoint.sweep.cases import CASES
from tests.checkpoint.sweep.checks import check_output
from tests.checkpoint.sweep.models import load_or_build_reference
from tests.support.architectures import compute_model_logits, save_tiny_model
from tests.support.helpers import make_weights
from tests.support.models import (
    assert_rejected,
    compute_logits,
    compute_relative_error,
    copy_model,
    load_strict,
    read_config,
    read_weight_files,
    read_weights,
    save_llama,
    store_as_head,
)

UP_PROJ = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(params=["installed", "absent"])
def any_transformers(request, monkeypatch):
    if request.param == "absent":
        monkeypatch.setattr(introspection, "find_spec", lambda _: None)


def save_causal_model(model_type, directory, **settings):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    model.save_pretrained(directory)
    return model.eval()


def get_notes(plan):
    return {tensor.name.removesuffix(".weight"): tensor.note for tensor in plan.tensors if not tensor.is_quantized}


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("model_type", [name for name, family in MODEL_FAMILIES.items() if family.decoder_layout])
def test_decoder_layout_equals_the_real_model(tmp_path, model_type, is_tied):
    source = open_source(save_tiny_model(model_type, tmp_path, tie_word_embeddings=is_tied))
    shapes = {name: tensor.shape for name, tensor in source.tensors.items()} | {"lm_head.weight": (100, 128)}
    actual = build_decoder_structure(source.config, shapes)
    assert actual.matches_source
    assert actual == introspection._get_traced_structure(source.config, shapes)
    defaults = transformers.AutoConfig.for_model(model_type)
    family = MODEL_FAMILIES[model_type]
    assert family.is_tied_by_default == defaults.tie_word_embeddings
    resized = transformers.AutoConfig.for_model(model_type, hidden_size=96, num_attention_heads=4)
    assert (family.decoder_layout.default_head_size or 24) == getattr(resized, "head_dim", 24)


def test_common_and_repeated_jobs_do_not_import_transformers(llama, tmp_path):
    bert = save_tiny_model("bert", tmp_path / "bert")
    expected = len(plan_checkpoint(bert).quantized)
    script = (
        "import sys; from quantmill.checkpoint import plan_checkpoint\n"
        "plans = [plan_checkpoint(path) for path in sys.argv[1:]]\n"
        "print(len(plans[1].quantized), [plan.notes for plan in plans], 'transformers' in sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", script, llama, bert], capture_output=True, text=True, check=True)
    assert output.stdout.strip() == f"{expected} [[], []] False"


def remove_layer(tensors):
    for name in [name for name in tensors if ".layers.1." in name]:
        del tensors[name]


@pytest.mark.usefixtures("any_transformers")
@pytest.mark.parametrize(
    ("edit", "config", "message"),
    [
        (remove_layer, {}, r"missing weights, .*model.layers.1.input_layernorm.weight.* and 1 more"),
        (None, {"tie_word_embeddings": False}, "missing weights, .*: lm_head.weight"),
        (lambda tensors: tensors.update({UP_PROJ: torch.empty(0)}), {}, f"ZeRO-3.*: {UP_PROJ}$"),
        (None, {"vocab_size": 128}, r"embed_tokens.weight \(shape \[100, 192\], expected \[128, 192\]\)"),
        (None, {"num_hidden_layers": 1}, "surplus weights, .*: model.layers.1.input_layernorm.weight"),
        (
            lambda tensors: tensors.update({"model.layers.0.self_attn.q_proj.bias": torch.ones(192)}),
            {},
            "surplus weights, .*: model.layers.0.self_attn.q_proj.bias",
        ),
        (None, {"num_hidden_layers": 10**9}, "num_hidden_layers=1000000000; at most 16384"),
    ],
)
def test_source_that_contradicts_its_config_is_rejected(llama, tmp_path, edit, config, message):
    assert_rejected(message, tmp_path, copy_model(llama, tmp_path / "in", edit, **config), tmp_path / "q")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors, name: tensors.pop(name), "do not form|expected"),
        (lambda tensors, name: tensors.update({name: tensors[name][:32].clone()}), "do not form"),
    ],
)
def test_incomplete_experts_are_rejected(tmp_path, edit, message):
    name, model = "model.layers.1.mlp.experts.2.up_proj.weight", save_tiny_model("qwen3_moe", tmp_path / "moe")
    source = copy_model(model, tmp_path / "in", lambda tensors: edit(tensors, name))
    assert_rejected(f"model.layers.1.mlp.experts.* ({message})", tmp_path, source, tmp_path / "q")


@pytest.mark.usefixtures("any_transformers")
def test_harmless_extra_tensors_are_copied(llama, tmp_path):
    extras = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(32),
        "v_head.summary.weight": torch.ones(1, 192),
    }
    quantize_checkpoint(copy_model(llama, tmp_path / "in", lambda tensors: tensors.update(extras)), tmp_path / "q")
    assert all(torch.equal(read_weights(tmp_path / "q")[name], extra) for name, extra in extras.items())


def test_base_model_saved_under_the_architecture_with_a_head_is_accepted(tmp_path):
    model = load_strict(save_llama(tmp_path / "llama", tie_word_embeddings=False))
    model.model.save_pretrained(tmp_path / "base")
    plan = plan_checkpoint(copy_model(tmp_path / "base", tmp_path / "in", architectures=["LlamaForCausalLM"]))
    assert len(plan.quantized) == 14
    assert plan.notes == ["the source lacks lm_head.weight, and so does the output"]


def test_remote_code_is_not_run_and_overrides_the_class_of_the_same_name(llama, tmp_path):
    name = "model.layers.0.mlp.extra.weight"
    source = copy_model(
        llama,
        tmp_path / "in",
        lambda tensors: tensors.update({name: make_weights(64, 128)}),
        auto_map={"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.LlamaForCausalLM"},
    )
    (source / "custom.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    plan = plan_checkpoint(source)
    assert get_notes(plan)[name.removesuffix(".weight")] == "not recognised as a linear layer"
    assert "chosen by their names" in plan.notes[0]
    assert not (tmp_path / "executed").exists()


def test_matching_layout_needs_no_trace_despite_remote_code(llama, tmp_path, monkeypatch):
    monkeypatch.delattr(introspection, "_get_traced_structure")
    plan = plan_checkpoint(copy_model(llama, tmp_path / "in", auto_map={"AutoModelForCausalLM": "custom.Model"}))
    assert (len(plan.quantized), plan.notes) == (14, [])


def test_remote_code_of_a_submodel_is_not_offered(monkeypatch):
    prompts = []
    monkeypatch.setattr("builtins.input", lambda prompt: prompts.append(prompt) or "n")
    decoder = {"model_type": "vit", "num_hidden_layers": 1, "auto_map": {"AutoModelForCausalLM": "custom.Model"}}
    config = {"model_type": "encoder-decoder", "encoder": {"model_type": "bert", "num_hidden_layers": 1}}
    config |= {"architectures": ["EncoderDecoderModel"], "decoder": decoder}
    with pytest.raises(ValueError, match="Unrecognized configuration class"):
        build_meta_model(config)
    assert prompts == []


def test_building_a_model_downloads_no_kernel(monkeypatch):
    requests = []
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", lambda name, **_: requests.append(name))
    for name in ("is_ninja_available", "is_torch_cuda_available", "is_kernels_available"):
        monkeypatch.setattr(f"transformers.models.rwkv.modeling_rwkv.{name}", lambda: True)
    assert build_meta_model({"model_type": "rwkv", "num_hidden_layers": 2}) is not None
    assert requests == []


def test_config_without_architectures_is_checked_unless_a_submodel_is_absent(llama, tmp_path):
    source = copy_model(llama, tmp_path / "llama", remove_layer, architectures=None)
    assert_rejected("missing weights, .*layers.1.input_layernorm.weight", tmp_path, source, tmp_path / "q")
    transformers.T5EncoderModel.from_pretrained(save_tiny_model("t5", tmp_path / "t5")).save_pretrained(tmp_path / "in")
    assert plan_checkpoint(copy_model(tmp_path / "in", tmp_path / "encoder", architectures=None), "int8").quantized


def test_tied_weight_stored_as_the_head_gives_the_same_output(llama, tmp_path):
    report = quantize_checkpoint(copy_model(llama, tmp_path / "in", store_as_head), tmp_path / "actual")
    assert report["notes"] == ["lm_head.weight is stored as model.embed_tokens.weight, to which it is tied"]
    quantize_checkpoint(llama, tmp_path / "expected")
    assert read_weight_files(tmp_path / "actual") == read_weight_files(tmp_path / "expected")
    assert read_config(tmp_path / "actual") == read_config(tmp_path / "expected")


def test_source_with_an_unknown_class_name_is_checked_against_its_model_type(llama, tmp_path):
    source = copy_model(llama, tmp_path / "in", architectures=["LLaMAForCausalLM"], vocab_size=128)
    assert_rejected("embed_tokens.weight .shape", tmp_path, source, tmp_path / "q")


def test_full_cache_directory_does_not_change_the_plan(tmp_path, monkeypatch):
    def write_to_full_device(_suffix, _key, write_file):
        write_file(Path("/dev/full"))

    source = save_tiny_model("nomic_bert", tmp_path / "in")
    expected = plan_checkpoint(source).quantized
    monkeypatch.setattr(introspection, "get_cached_file", write_to_full_device)
    assert plan_checkpoint(source).quantized == expected


def test_state_space_projections_are_quantized_and_their_gates_only_on_request(tmp_path):
    original = save_causal_model(
        "mamba", tmp_path / "in", hidden_size=128, num_hidden_layers=1, vocab_size=100, state_size=4
    )
    mixer, plan = "backbone.layers.0.mixer", plan_checkpoint(tmp_path / "in", "int8")
    assert set(plan.quantized) == {f"{mixer}.in_proj.weight", f"{mixer}.out_proj.weight"}
    assert get_notes(plan)[f"{mixer}.x_proj"] == get_notes(plan)[f"{mixer}.dt_proj"] == "a small gate projection"
    report = quantize_checkpoint(tmp_path / "in", tmp_path / "q", "int8", overrides={"*.x_proj": "int8"})
    assert report["tensors"][f"{mixer}.x_proj.weight"]["quantized"]
    assert 0 < compute_relative_error(compute_logits(load_strict(tmp_path / "q")), compute_logits(original)) < 0.02


@pytest.mark.parametrize(
    ("model_type", "pattern", "name"),
    [
        ("llama", "lm_head", "lm_head.weight"),
        ("llava", "vision_tower.*.fc1", "vision_tower.encoder.layers.0.mlp.fc1.weight"),
        ("qwen2_moe", "*.shared_expert_gate", "model.layers.0.mlp.shared_expert_gate.weight"),
        ("bert", "cls.predictions.transform", "cls.predictions.transform.dense.weight"),
    ],
)
def test_override_forces_a_layer_that_is_kept_by_default(tmp_path, model_type, pattern, name):
    source = save_tiny_model(model_type, tmp_path / "in")
    assert name not in plan_checkpoint(source, "int8", overrides={"*": "int8"}).quantized
    report = quantize_checkpoint(source, tmp_path / "q", "int8", overrides={pattern: "int8"})
    assert report["tensors"][name]["quantized"]
    model_class = getattr(transformers, read_config(source)["architectures"][0])
    expected = compute_model_logits(load_strict(source, model_class))
    for model in (load_strict(tmp_path / "q", model_class), load_model(tmp_path / "q")):
        assert compute_relative_error(compute_model_logits(model), expected) < 0.05


@pytest.mark.parametrize("pattern", ["lm_head", "*.embed_tokens", "*.norm"])
def test_override_cannot_force_a_tied_head_or_another_type_of_layer(llama, tmp_path, pattern):
    assert_rejected("matches no linear layer", tmp_path, llama, tmp_path / "q", overrides={pattern: "int8"})


def test_mostly_unquantized_output_is_rejected_with_options_that_work(llama, tmp_path):
    def rename_mlp(tensors):
        for name in [name for name in tensors if ".mlp." in name]:
            tensors[name.replace("_proj", "_matrix")] = tensors.pop(name)

    source = copy_model(llama, tmp_path / "in", rename_mlp, model_type="novel")
    assert_rejected(r"60% .*mlp.down_matrix.weight.*--override.*--keep", tmp_path, source, tmp_path / "q")
    assert len(plan_checkpoint(source, "int8", overrides={"*_matrix": "int8"}).quantized) == 14
    assert len(plan_checkpoint(source, keep=["*_matrix"]).quantized) == 8
    plan = plan_checkpoint(source, keep=["*.layers.0.mlp"])
    assert "warning: 30% of the weights of the model's layers would stay unquantized" in plan.notes


def test_layers_that_no_block_divides_count_as_unquantized(tmp_path):
    source = save_llama(tmp_path / "in", hidden_size=120, num_attention_heads=3)
    assert_rejected("no block .*such as int8", tmp_path, source, tmp_path / "q")


def test_weights_that_the_loader_splits_are_stored_as_its_parameters(tmp_path):
    source = save_tiny_model("nomic_bert", tmp_path / "in", dtype=torch.float32)
    fused_name = next(name for name in read_weights(source) if "Wqkv" in name)
    report = quantize_checkpoint(source, tmp_path / "q", "int8")
    assert fused_name in report["notes"][0]
    assert fused_name not in report["tensors"]
    expected = compute_model_logits(load_strict(source, transformers.AutoModelForMaskedLM))
    for model in (load_strict(tmp_path / "q", transformers.AutoModelForMaskedLM), load_model(tmp_path / "q")):
        assert 0 < compute_relative_error(compute_model_logits(model), expected) < 0.02


@pytest.mark.parametrize("model_type", ["zamba", "nemotron_h", "hy_v3"])
def test_load_model_replaces_tied_layers_and_experts_without_a_record(tmp_path, model_type):
    reference = load_or_build_reference(CASES[model_type], tmp_path, fused=False)
    quantize_checkpoint(tmp_path / "source", tmp_path / "q", "int8")
    result = check_output(CASES[model_type], reference, tmp_path / "q", runtime="quantmill")
    assert result.status == "right", result.reason


def test_row_selection_reads_any_region(tmp_path):
    tensors = {"a": make_weights(7, 6), "b": make_weights(5, 6) + 1}
    save_file(tensors, tmp_path / "in.safetensors")
    ranges = [RowRange("b", 3, 2), RowRange("a", 0, 4), RowRange("b", 0, 1), RowRange("a", 5, 2)]
    selection = RowSelection(open_source(tmp_path / "in.safetensors").tensors, ranges)
    expected = torch.cat([tensors[name][start : start + count] for name, start, count in ranges])
    assert (selection.shape, selection.nbytes) == (expected.shape, expected.nbytes)
    with ReadContext(torch.device("cpu"), None) as context:
        for start in range(9):
            for end in range(start + 1, 10):
                actual = context.read_values(selection, Region((start, 1), (end - start, 4)))
                assert torch.equal(actual, expected[start:end, 1:5])
