"""Adapters with random weights, saved and merged by peft itself."""

import json
import shutil

import peft
import torch
import transformers

from quantmill.checkpoint.planning.options import QuantizeOptions
from quantmill.checkpoint.sources.source_validation import prepare_for_quantization
from quantmill.checkpoint.storage.tensor_reader import ReadContext


def build_peft_model(base, model_class=transformers.AutoModelForCausalLM, vocab_size=None, load_options=(), **options):
    torch.manual_seed(1)
    model = model_class.from_pretrained(base, **dict(load_options))
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 12} | options))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.03 * torch.randn_like(parameter))
    return model.eval()


def save_adapter(base, directory, **options):
    model = build_peft_model(base, **options)
    model.save_pretrained(directory)
    return model


def copy_adapter(adapter, directory, **config):
    shutil.copytree(adapter, directory)
    path = directory / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return directory


def prepare_source(location, **options):
    return prepare_for_quantization(QuantizeOptions(**options).open_source(location))


def read_source_tensors(source):
    tensors = {name: torch.empty(reader.shape, dtype=reader.dtype) for name, reader in source.tensors.items()}
    with ReadContext(torch.device("cpu"), None) as context:
        for name, reader in source.tensors.items():
            for chunk in reader.iter_chunks(context, False):
                tensors[name][chunk.get_slices()] = context.read_values(reader, chunk)
    return tensors
