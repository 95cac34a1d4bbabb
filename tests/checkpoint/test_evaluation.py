"""`evaluate` streams each architecture, compares several models, and gates on the divergence."""

import json
from unittest import mock

import pytest
import torch
import transformers
from typer.testing import CliRunner

import quantmill as qm
from quantmill.checkpoint import dequantize_checkpoint, evaluate, evaluation, quantize_checkpoint
from quantmill.checkpoint.modeling.two_phase_model import TwoPhaseModel
from quantmill.checkpoint.modeling.weight_streaming import WeightStreamer
from quantmill.cli.main import app

from tests.checkpoint.sweep.cases import CASES
from tests.checkpoint.sweep.models import load_or_build_reference
from tests.support.architectures import ARCHITECTURES, DECODER, EXPERTS, GROUPED_QUERY, TOWER
from tests.support.helpers import mark_full_except, run_in_subprocess
from tests.support.models import copy_model, read_weights, save_ascii_tokenizer, save_llama, write_files

WINDOW_TOKENS, TOKEN_COUNT = 8, 45
MAMBA = {"mamba_d_state": 8, "mamba_n_heads": 8, "mamba_d_head": 32, "mamba_chunk_size": 8}
CONFIGS = {
    name: architecture.config
    for name, architecture in ARCHITECTURES.items()
    if architecture.auto_class_name in ("AutoModelForCausalLM", "AutoModelForImageTextToText")
} | {
    "gemma2": GROUPED_QUERY | {"final_logit_softcapping": 0.5},
    "granitemoe": GROUPED_QUERY | {"num_local_experts": 4, "logits_scaling": 0.25},
    "gpt_oss": GROUPED_QUERY | {"num_local_experts": 4},
    "hy_v3": EXPERTS | {"num_experts": 4},
    "rwkv": DECODER,
    "mamba": DECODER,
    "jamba": GROUPED_QUERY | {"num_experts": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "bamba": GROUPED_QUERY | MAMBA | {"attn_layer_indices": [1]},
    "qwen3_next": EXPERTS | {"num_experts": 4, "layer_types": ["linear_attention", "full_attention"]},
    "gemma3": {
        "text_config": GROUPED_QUERY,
        "vision_config": TOWER | {"image_size": 16, "patch_size": 8},
        "mm_tokens_per_image": 4,
    },
}


def get_model_class(config):
    is_multimodal = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM


@torch.no_grad()
def compute_log_probabilities(directory, tokens):
    model_class = get_model_class(transformers.AutoConfig.from_pretrained(directory))
    model = model_class.from_pretrained(directory, dtype=torch.float32)
    windows = tokens[None, :-1].split(WINDOW_TOKENS, dim=1)
    return torch.cat([model(input_ids=window, use_cache=False).logits[0] for window in windows]).log_softmax(dim=-1)


@pytest.fixture(scope="module")
def original(llama, tmp_path_factory):
    return save_ascii_tokenizer(copy_model(llama, tmp_path_factory.mktemp("evaluation") / "original"))


@pytest.fixture(scope="module")
def outputs(original):
    paths = [original.with_name(scheme) for scheme in ("int8", "int4")]
    for path in paths:
        quantize_checkpoint(original, path, path.name)
    return paths


@pytest.mark.parametrize("model_type", mark_full_except(["gemma2", "mixtral", "llava"], CONFIGS))
def test_streamed_models_match_transformers(tmp_path, monkeypatch, model_type):
    for name, value in (("_WINDOW_TOKENS", WINDOW_TOKENS), ("_CPU_BATCH_WINDOWS", 5), ("_HEAD_WINDOWS", 2)):
        monkeypatch.setattr(evaluation, name, value)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **CONFIGS[model_type])
    get_model_class(config).from_config(config).bfloat16().save_pretrained(source := tmp_path / "original")
    quantize_checkpoint(save_ascii_tokenizer(source), tmp_path / "q", "int4,block=32", format="native")
    dequantize_checkpoint(tmp_path / "q", tmp_path / "dequantized", dtype="float32")
    with (
        mock.patch.object(evaluation, "read_first_tokens", return_value=(tokens := torch.arange(TOKEN_COUNT) + 3)),
        mock.patch.object(
            WeightStreamer, "_build_model", autospec=True, side_effect=WeightStreamer._build_model
        ) as spy,
    ):
        report = evaluate(source, tmp_path / "q", device="cpu")
    expected, actual = (compute_log_probabilities(path, tokens) for path in (source, tmp_path / "dequantized"))
    divergence = torch.nn.functional.kl_div(actual, expected, log_target=True, reduction="batchmean").item()
    assert (report["tokens"], report["kl_divergence"]["mean"]) == (TOKEN_COUNT - 1, pytest.approx(divergence, rel=0.01))
    for key, values in (("original_perplexity", expected), ("quantized_perplexity", actual)):
        perplexity = torch.nn.functional.nll_loss(values, tokens[1:]).exp().item()
        assert report[key]["mean"] == pytest.approx(perplexity, rel=1e-4)
    # A model is built twice if some of its weights cannot be streamed.
    assert spy.call_count == 2


@pytest.mark.full
def test_weights_that_transformers_splits_stay_in_memory(tmp_path):
    load_or_build_reference(CASES["hrm_text"], tmp_path)
    source, tokens = save_ascii_tokenizer(tmp_path / "source"), torch.arange(WINDOW_TOKENS + 1) + 3
    with mock.patch.object(evaluation, "read_first_tokens", return_value=tokens):
        actual = evaluate(source, source, device="cpu")["original_perplexity"]["mean"]
    expected = torch.nn.functional.nll_loss(compute_log_probabilities(source, tokens), tokens[1:]).exp().item()
    assert actual == pytest.approx(expected, rel=1e-4)


def test_several_models_share_one_run_of_the_original(original, outputs):
    progress = []
    with mock.patch.object(TwoPhaseModel, "run_decoder", autospec=True, side_effect=TwoPhaseModel.run_decoder) as spy:
        reports = evaluate(original, outputs, max_tokens=300, progress=lambda *counts: progress.append(counts))
    assert [call.args[0].label for call in spy.call_args_list] == ["original", "int8", "int4"]
    assert reports == [evaluate(original, output, max_tokens=300) for output in outputs]
    assert (progress, progress[-1]) == (sorted(progress), (299, 299))
    assert reports[0]["original_bytes"] == sum(tensor.nbytes for tensor in read_weights(original).values())
    assert reports[0]["bits_per_weight"] > 8 > reports[1]["bits_per_weight"] > 4


def test_command_prints_a_table_and_gates_on_max_kl(original, outputs):
    def invoke_command(*arguments):
        return CliRunner().invoke(app, ["evaluate", *map(str, (original, *arguments)), "--max-tokens", "99"])

    low, high = (report["kl_divergence"]["mean"] for report in json.loads(invoke_command(*outputs, "--json").stdout))
    result = invoke_command(*outputs, "--max-kl", (low + high) / 2)
    header, *rows = (line.split() for line in result.stdout.splitlines()[:4])
    assert (result.exit_code, header[:4]) == (1, ["model", "size", "bits", "KL"])
    assert [row[0] for row in rows] == ["original", *map(str, outputs)]
    assert [row[4] for row in rows[1:]] == [f"{low:.4g}", f"{high:.4g}"]
    assert f"the KL divergence of {outputs[1]} is {high:.6g}, above --max-kl" in result.output
    assert f"of {outputs[0]}" not in result.output
    result = invoke_command(outputs[0], "--max-kl", high, "--json")
    assert (result.exit_code, json.loads(result.stdout)["passed"]) == (0, True)


def test_chats_use_the_processor_template_and_the_test_split(original, outputs, tmp_path):
    source = copy_model(original, tmp_path / "original")
    template = "{% for message in messages %}[{{ message.content }}]{% endfor %}"
    records = {"data/train.jsonl": {"q": "other", "a": "split"}, "data/test.jsonl": {"q": "One?", "a": "Two."}}
    write_files(
        tmp_path, {"original/chat_template.json": {"chat_template": template}, "text": "[One?][Two.]"} | records
    )
    expected = evaluate(source, outputs[1], text=tmp_path / "text") | {"text": "data (split test)"}
    assert evaluate(source, outputs[1], text=tmp_path / "data", text_field="q,a") == expected
    with pytest.raises(qm.QuantmillError, match=r"its fields are 'q', 'a'\. Specify --text-field NAME"):
        evaluate(source, outputs[1], text=tmp_path / "data")


@pytest.mark.parametrize(
    ("config", "files", "options", "message"),
    [
        ({}, {}, {"max_kl": float("nan")}, "max_kl must be a finite number"),
        ({}, {}, {"text_split": "test"}, "require --text"),
        ({"vocab_size": 20}, {}, {}, "gives the token .*, but its vocab_size is 20"),
        ({"hidden_size": "wide"}, {}, {}, "hidden_size"),
        ({"hidden_act": "unknown"}, {}, {}, "cannot build invalid .*unknown"),
        ({"num_hidden_layers": 3}, {}, {}, "lacks 9 weights"),
        ({"intermediate_size": 64}, {}, {}, "lacks 6 weights in the shapes of its config"),
        ({}, {"tokenizer.json": {"added_tokens": []}}, {}, "has no tokenizer that transformers reads"),
    ],
)
def test_problems_are_reported_before_any_model_runs(original, tmp_path, config, files, options, message):
    write_files(invalid := copy_model(original, tmp_path / "invalid", **config), files)
    with mock.patch.object(TwoPhaseModel, "run_decoder") as spy, pytest.raises(qm.QuantmillError, match=message):
        evaluate(invalid, invalid, max_tokens=99, **options)
    spy.assert_not_called()


def test_non_finite_logits_name_the_model(original, tmp_path):
    broken = copy_model(original, tmp_path / "broken", lambda tensors: tensors["model.norm.weight"].fill_(torch.nan))
    with pytest.raises(qm.QuantmillError, match="the logits of broken contain NaN"):
        evaluate(original, [original, broken], max_tokens=99)


PEAK_MEMORY_SCRIPT = """
import re
from quantmill.checkpoint import evaluate
evaluate("{source}", "{source}-q", max_tokens=300, device="cpu")
print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024)
"""


def test_only_one_block_is_in_memory(original):
    def record_read(streamer, name, *arguments):
        tensor = read_tensor(streamer, name, *arguments)
        if tensor.ndim > 1:
            weights = (stored for parameter, stored in streamer.stored_names.items() if any(parameter.stride()))
            loaded_layers.add(frozenset(".".join(weight.split(".")[:3]) for weight in (name, *weights)))
        return tensor

    loaded_layers, read_tensor = set(), WeightStreamer._read_tensor
    with mock.patch.object(WeightStreamer, "_read_tensor", record_read):
        evaluate(original, original, max_tokens=99)
    assert sorted(map(list, loaded_layers)) == [["model.embed_tokens.weight"], ["model.layers.0"], ["model.layers.1"]]


@pytest.mark.full
def test_peak_memory_is_independent_of_layer_count(tmp_path):
    sources = [tmp_path / str(layer_count) for layer_count in (3, 30)]
    for source in sources:
        save_llama(source, num_hidden_layers=int(source.name), hidden_size=768, intermediate_size=2048)
        quantize_checkpoint(save_ascii_tokenizer(source), f"{source}-q", "int4")
    shallow_peak, deep_peak = (int(run_in_subprocess(PEAK_MEMORY_SCRIPT.format(source=source))) for source in sources)
    shallow_size, deep_size = ((source / "model.safetensors").stat().st_size for source in sources)
    assert deep_peak - shallow_peak < 0.3 * (deep_size - shallow_size)


@pytest.mark.gpu
def test_evaluation_on_gpu_matches_cpu(original, outputs):
    cpu, gpu = (evaluate(original, outputs[1], max_tokens=600, device=device) for device in ("cpu", "cuda"))
    assert gpu["kl_divergence"]["mean"] == pytest.approx(cpu["kl_divergence"]["mean"], rel=0.1)
