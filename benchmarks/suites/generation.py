"""Token generation with SmolLM2 through `load_model`, compared with transformers on the bf16 model."""

import tempfile
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from quantmill.checkpoint import load_model, quantize_checkpoint

from benchmarks.suites.commands import download_model
from benchmarks.timing import BenchmarkResult, check_relative_error, measure_min_times

TOKEN_COUNT = 24
# A chat prefix whose next token has a probability near 1, so that quantization barely changes the distribution.
PROMPT = [1, 9690, 198, 2683, 359, 253, 5356]


def generate_tokens(model):
    model.generate(
        torch.tensor([[1]]),
        attention_mask=torch.ones(1, 1),
        min_new_tokens=TOKEN_COUNT,
        max_new_tokens=TOKEN_COUNT,
        do_sample=False,
    )


def run_suite(options):
    source = download_model(options)
    models = {"bf16": AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)}
    with tempfile.TemporaryDirectory(dir=options.work_directory) as directory:
        for scheme in ("int4",) if options.quick else ("int4", "nvfp4", "int8"):
            quantize_checkpoint(source, Path(directory, scheme), scheme)
            models[scheme] = load_model(Path(directory, scheme))
    with torch.no_grad():
        probabilities = {
            name: model(torch.tensor([PROMPT])).logits[0, -1].float().softmax(-1) for name, model in models.items()
        }
    total_times = measure_min_times(*(partial(generate_tokens, model) for model in models.values()))
    bf16_seconds, *times = (seconds / TOKEN_COUNT for seconds in total_times)
    for (name, model), seconds in zip(list(models.items())[1:], times, strict=True):
        check_relative_error(name, probabilities[name], probabilities["bf16"], 0.5)
        sizes = (f"{module.get_memory_footprint() / 1e6:.0f} MB" for module in (model, models["bf16"]))
        yield BenchmarkResult(f"a token from `{name}`", seconds, {"bf16": bf16_seconds}, {}, " vs ".join(sizes))
