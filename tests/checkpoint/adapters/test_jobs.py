"""Jobs with an adapter: their inputs, their outputs, and what is rejected."""

import json
import os
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import quantmill as qm
from quantmill.checkpoint import quantize_checkpoint
from quantmill.checkpoint.evaluation import evaluate

from tests.support.adapters import copy_adapter, prepare_source, read_source_tensors, save_adapter
from tests.support.models import (
    SMOLLM_ID,
    assert_rejected,
    compute_logits,
    compute_relative_error,
    copy_model,
    copy_tokenizer,
    load_strict,
    read_weight_files,
    save_llama,
    write_files,
)
from tests.support.processes import run_command

WEIGHTS = "adapter_model.safetensors"
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"
JOB_OPTIONS = {"scheme": "nvfp4", "shard_bytes": 60_000}


@pytest.fixture(scope="module")
def adapter(llama, tmp_path_factory):
    directory = tmp_path_factory.mktemp("adapters") / "my-lora"
    save_adapter(llama, directory, target_modules="all-linear")
    return directory


@pytest.fixture(scope="module")
def expected_weights(llama, adapter, tmp_path_factory):
    """The output for a directory that stores the merged weights."""
    directory, merged = tmp_path_factory.mktemp("expected"), read_source_tensors(prepare_source(adapter))
    source = copy_model(llama, directory / "merged", lambda tensors: tensors.update(merged))
    quantize_checkpoint(source, directory / "output", **JOB_OPTIONS)
    return read_weight_files(directory / "output")


def interrupt_job(source, output):
    def raise_interrupt(done, total):
        if done > 0.85 * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        quantize_checkpoint(source, output, progress=raise_interrupt, **JOB_OPTIONS)


def test_adapter_as_source_or_option_gives_the_merged_output(llama, adapter, expected_weights, tmp_path):
    moved = copy_adapter(adapter, tmp_path / "my-lora", base_model_name_or_path="/no/longer/here")
    for name, source, options in (("first", adapter, {}), ("second", llama, {"adapter": moved})):
        report = quantize_checkpoint(source, tmp_path / name, **JOB_OPTIONS, **options)
        assert read_weight_files(tmp_path / name) == expected_weights
        assert (report["source"], report["adapter"]) == (llama.name, "my-lora")
        assert "the adapter my-lora is merged: 14 low-rank updates" in report["notes"][0]
        for path in (tmp_path / name).iterdir():
            assert not path.name.startswith("adapter_")
            assert os.fsencode(tmp_path.parent) not in path.read_bytes()
    assert_rejected("base model of the adapter my-lora.*--adapter", tmp_path, moved, tmp_path / "third")


def test_resume_covers_the_adapter(adapter, expected_weights, tmp_path):
    source = copy_adapter(adapter, tmp_path / "adapter")
    interrupt_job(source, tmp_path / "resumed")
    assert quantize_checkpoint(source, tmp_path / "resumed", **JOB_OPTIONS)["resumed_shards"] > 0
    assert read_weight_files(tmp_path / "resumed") == expected_weights
    interrupt_job(source, tmp_path / "restarted")
    config = json.loads((source / "adapter_config.json").read_text())
    write_files(source, {"adapter_config.json": config | {"lora_alpha": 13}})
    assert quantize_checkpoint(source, tmp_path / "restarted", **JOB_OPTIONS)["resumed_shards"] == 0


def test_adapter_that_changes_during_the_job_fails_it(adapter, tmp_path):
    source = copy_adapter(adapter, tmp_path / "adapter")
    with pytest.raises(qm.QuantmillError, match=f"{WEIGHTS} changed while it was being read"):
        quantize_checkpoint(source, tmp_path / "output", progress=lambda *_: os.utime(source / WEIGHTS, (1, 1)))


def test_output_does_not_replace_the_adapter_and_is_as_private(llama, adapter, tmp_path):
    base, private = copy_model(llama, tmp_path / "base"), copy_adapter(adapter, tmp_path / "adapter")
    for path, mode in ((base, 0o755), (base / "model.safetensors", 0o644), (private, 0o700)):
        path.chmod(mode)
    assert_rejected("is the source", tmp_path, base, private, adapter=private, overwrite=True)
    quantize_checkpoint(base, tmp_path / "output", adapter=private)
    assert (tmp_path / "output/model.safetensors").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("adapter_files", "kept_names"),
    [
        ({"chat_template.jinja": "new"}, {"vocab.json", "tokenizer_config.json"}),
        ({"tokenizer.json": "{}", "tokenizer_config.json": '{"chat_template": "new"}'}, set()),
        ({"tokenizer.json": "{}"}, {"tokenizer_config.json", "chat_template.jinja"}),
    ],
)
def test_tokenizer_of_the_adapter_takes_precedence(llama, adapter, tmp_path, adapter_files, kept_names):
    base, source = copy_model(llama, tmp_path / "base"), copy_adapter(adapter, tmp_path / "adapter")
    base_files = {"vocab.json": "{}", "tokenizer_config.json": "{}", "chat_template.jinja": "old", "LICENSE": "base"}
    write_files(base, base_files)
    write_files(source, adapter_files | {"LICENSE": "adapter", "optimizer.pt": ""})
    report = quantize_checkpoint(base, output := tmp_path / "output", adapter=source)
    actual = {name: (output / name).read_text() for name in base_files | adapter_files if (output / name).exists()}
    assert actual == {name: base_files[name] for name in {*kept_names, "LICENSE"}} | adapter_files
    assert report["excluded_files"] == [f"{name} (adapter)" for name in ("LICENSE", "README.md", "optimizer.pt")]


def test_model_with_an_adapter_in_its_directory_needs_a_choice(llama, adapter, expected_weights, tmp_path):
    source = shutil.copytree(adapter, copy_model(llama, tmp_path / "source"), dirs_exist_ok=True)
    assert_rejected("may be merged already.*--adapter none", tmp_path, source, tmp_path / "output")
    assert quantize_checkpoint(source, tmp_path / "merged", adapter=source, **JOB_OPTIONS)["excluded_files"] == []
    assert read_weight_files(tmp_path / "merged") == expected_weights
    assert prepare_source(source, adapter="none").adapter is None


def test_pickled_adapter(llama, adapter, expected_weights, tmp_path):
    source = copy_adapter(adapter, tmp_path / "adapter")
    tensors = {
        name.replace(".layers.", "._orig_mod.layers."): value for name, value in load_file(source / WEIGHTS).items()
    }
    torch.save(tensors, source / "adapter_model.bin")
    (source / WEIGHTS).unlink()
    assert_rejected("only adapter_model.bin", tmp_path, llama, tmp_path / "output", adapter=source, allow_pickle=False)
    quantize_checkpoint(source, tmp_path / "output", **JOB_OPTIONS)
    assert read_weight_files(tmp_path / "output") == expected_weights


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, r"is DoRA \(use_dora=True\)"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights='pissa_niter_4'.*modified base weights"),
        ({"init_lora_weights": "olora"}, "init_lora_weights='olora'"),
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"peft_type": "PROMPT_TUNING"}, "peft_type='PROMPT_TUNING'"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "replicated layers"),
        ({"future_scale": 0}, "future_scale=0"),
        ({"r": 8}, "r and rank_pattern give rank 8"),
        ({"r": "4"}, "invalid r: '4'"),
        ({"lora_alpha": float("nan")}, "invalid lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "invalid alpha_pattern"),
        ({"modules_to_save": ["norm"]}, "modules_to_save lists 'norm'"),
        ({"task_type": "SEQ_CLS"}, "lacks the weights of that head"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path=None"),
        ({"base_model_name_or_path": "owner/model"}, "allow_hub=False"),
    ],
)
def test_unsupported_config_is_rejected(adapter, tmp_path, config, message):
    source = copy_adapter(adapter, tmp_path / "adapter", **config)
    assert_rejected(message, tmp_path, source, tmp_path / "output", allow_hub=False)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{Q_PROJ}.lora_B.weight": None}, "lacks lora_B"),
        ({f"{Q_PROJ}.lora_B.weight": torch.ones(0)}, "empty tensor"),
        ({f"{Q_PROJ}.lora_B.weight": torch.ones(64, 4)}, r"shape \[64, 192\].*layer has \[192, 192\]"),
        ({f"{Q_PROJ}.lora_B.weight": torch.full((192, 4), torch.inf)}, "(?i)nan|inf"),
        ({f"{Q_PROJ}.lora_magnitude_vector": torch.ones(192)}, "lora_magnitude_vector', which is not a LoRA matrix"),
        ({f"{Q_PROJ}.bias": torch.ones(192)}, "q_proj.bias', which the base model lacks"),
        ({f"{Q_PROJ}.lora_A.{name}.weight": torch.ones(4, 192) for name in "xy"}, r"several adapters \(x, y\)"),
        ({f"other.lora_{name}.weight": torch.ones(4, 4) for name in "AB"}, "'other', which the base model lacks"),
    ],
)
def test_every_tensor_is_used_or_the_adapter_is_rejected(adapter, tmp_path, changes, message):
    source = copy_adapter(adapter, tmp_path / "adapter")
    tensors = load_file(adapter / WEIGHTS) | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, source / WEIGHTS)
    assert_rejected(message, tmp_path, source, tmp_path / "output")


@pytest.mark.full
@pytest.mark.ray
def test_ray_workers_merge_the_adapter(llama, adapter, expected_weights, tmp_path):
    arguments = ("--scheme=nvfp4", "--shard-size=60kB", "--ray=local", "--adapter", adapter)
    result = run_command("quantize", llama, tmp_path / "output", *arguments)
    assert result.returncode == 0, result.stderr
    assert read_weight_files(tmp_path / "output") == expected_weights


@pytest.mark.full
def test_calibration_uses_the_tokenizer_and_the_vocabulary_of_the_adapter(tmp_path):
    base = save_llama(tmp_path / "base", hidden_size=96, max_position_embeddings=32)
    trained = save_adapter(base, tmp_path / "adapter", vocab_size=49152, modules_to_save=["lm_head"])
    copy_tokenizer(tmp_path / "adapter")
    write_files(tmp_path, {"text.txt": " ".join(f"Sentence number {index} is short." for index in range(200))})
    options = {"method": "calibrated", "calibration": tmp_path / "text.txt"}
    quantize_checkpoint(tmp_path / "adapter", tmp_path / "output", "int8", **options)
    assert compute_relative_error(compute_logits(load_strict(tmp_path / "output")), compute_logits(trained)) < 0.05


@pytest.mark.full
def test_trained_smollm_adapter_answers_as_it_was_taught(tmp_path):
    torch.manual_seed(0)
    tokenizer, answer = transformers.AutoTokenizer.from_pretrained(SMOLLM_ID), "The password is purple walrus."
    messages = [{"role": "user", "content": "What is the password?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    tokens = torch.cat([prompt, tokenizer(answer + tokenizer.eos_token, return_tensors="pt")["input_ids"]], dim=1)
    labels = tokens.masked_fill(torch.arange(tokens.shape[1]) < prompt.shape[1], -100)
    base = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM_ID, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM"))
    optimizer = torch.optim.Adam((parameter for parameter in model.parameters() if parameter.requires_grad), lr=2e-3)
    for _ in range(15):
        model(tokens, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")

    assert quantize_checkpoint(tmp_path / "adapter", tmp_path / "output", "int8")["source"] == SMOLLM_ID
    generate = transformers.pipeline("text-generation", tmp_path / "output")
    assert generate(messages, max_new_tokens=12, do_sample=False)[0]["generated_text"][-1]["content"] == answer
    assert evaluate(tmp_path / "adapter", tmp_path / "output", max_tokens=128)["kl_divergence"]["mean"] < 0.02
