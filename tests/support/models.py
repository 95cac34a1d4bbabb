"""Small random models, saved and loaded by transformers itself."""

import json
import shutil
import string

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import quantmill as qm
from quantmill.checkpoint import quantize_checkpoint
from quantmill.checkpoint.sources.source import open_source

SMOLLM_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = torch.arange(3, 27)[None]
transformers.logging.disable_progress_bar()


def save_llama(directory, dtype=torch.bfloat16, max_shard_size="1GB", **changes):
    """The hidden size of 192 needs int4 blocks of 64, and gives partial fp8 tiles."""
    sizes = {"hidden_size": 192, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 100}
    heads = {"num_attention_heads": 3, "num_key_value_heads": 1, "tie_word_embeddings": True}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | heads | changes))
    model.to(dtype).save_pretrained(directory, max_shard_size=max_shard_size)
    return directory


def copy_model(source, directory, edit=None, **config):
    shutil.copytree(source, directory)
    if edit:
        tensors = {name: tensor.clone() for name, tensor in load_file(directory / "model.safetensors").items()}
        edit(tensors)
        save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    (directory / "config.json").write_text(json.dumps(read_config(directory) | config))
    return directory


def store_as_head(tensors):
    """An `edit` for `copy_model`. safetensors' `save_model` stores a tied Llama this way."""
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")


def write_files(directory, contents_by_name):
    """A value that is not a string is written as JSON."""
    for name, content in contents_by_name.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content if isinstance(content, str) else json.dumps(content))


def copy_tokenizer(directory):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(open_source(SMOLLM_ID).path / name, directory / name)
    return directory


def save_ascii_tokenizer(directory):
    """Has one token for each printable ASCII character, so that it fits a vocabulary of 100."""
    vocabulary = {token: index for index, token in enumerate(["<unk>", "<s>", "</s>", *string.printable[:95]])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(directory)
    return directory


def read_config(directory):
    return json.loads((directory / "config.json").read_text())


def read_weights(directory):
    return {
        name: tensor for file in sorted(directory.glob("*.safetensors")) for name, tensor in load_file(file).items()
    }


def load_strict(directory, model_class=transformers.AutoModelForCausalLM, unused=()):
    """Fails on missing or unexpected weights, since transformers initializes missing ones randomly."""
    model, loading_info = model_class.from_pretrained(directory, output_loading_info=True)
    loading_info["unexpected_keys"] = set(loading_info["unexpected_keys"]) - set(unused)
    assert not any(loading_info.values()), loading_info
    return model.eval()


@torch.no_grad()
def compute_logits(model, tokens=TOKENS):
    return model(tokens).logits.float()


def compute_relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def snapshot_directory(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def assert_rejected(message, directory, *arguments, job=quantize_checkpoint, **options):
    before = snapshot_directory(directory)
    with pytest.raises(qm.QuantmillError, match=message):
        job(*arguments, **options)
    assert snapshot_directory(directory) == before


def read_weight_files(directory):
    files = {file.name: file.read_bytes() for file in directory.glob("*.safetensors*")}
    assert files
    return files
