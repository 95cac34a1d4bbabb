"""Runs llm-compressor once. It pins other library versions, so run this script in its separate virtual environment."""

import argparse
import json
import time
from pathlib import Path

PRESETS = {
    "int4": "W4A16",
    "int4,block=32": "W4A16",
    "int8": "W8A16",
    "fp8": "FP8_DYNAMIC",
    "nvfp4": "NVFP4A16",
    "mxfp4": "MXFP4A16",
}
CALIBRATED_METHODS = ["gptq", "gptq-imatrix", "autoround"]
METHODS = ["data-free", "mse", *CALIBRATED_METHODS]
# The observers that search for scales.
OBSERVERS = {"mse": "mse", "gptq-imatrix": "imatrix_mse"}
AUTOROUND_ITERATIONS = 200


def build_scheme(name, source, observer=None):
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme(PRESETS[name], ["Linear"])
    if name.startswith("int4"):
        hidden_size = json.loads(Path(source, "config.json").read_text())["hidden_size"]
        scheme.weights.group_size = 32 if name.endswith("32") else 64 if hidden_size % 128 else 128
    if name == "int8":
        scheme.weights = type(scheme.weights)(num_bits=8, type="int", strategy="channel", symmetric=True)
    if observer:
        scheme.weights.observer = observer
    return scheme


def run_data_free(source, output, name):
    from llmcompressor import model_free_ptq

    model_free_ptq(
        source, output, scheme=build_scheme(name, source), ignore=["lm_head", "re:.*embed_tokens"], device="cpu"
    )


def run_one_shot(source, output, name, method, tokens_path, iteration_count):
    """Prints the processor time in seconds, excluding imports, loading and saving."""
    import torch
    from llmcompressor import oneshot
    from llmcompressor.modifiers.autoround import AutoRoundModifier
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(source), AutoTokenizer.from_pretrained(source)
    scheme = build_scheme(name, source, OBSERVERS.get(method))
    groups = {"config_groups": {"group_0": scheme}, "ignore": ["lm_head"]}
    if method == "autoround":
        recipe = AutoRoundModifier(**groups, iters=iteration_count, batch_size=4, enable_torch_compile=False)
    else:
        recipe = (QuantizationModifier if method == "mse" else GPTQModifier)(**groups)
    dataset = None
    if method in CALIBRATED_METHODS:
        rows = load_file(tokens_path)["tokens"]
        dataset = torch.utils.data.DataLoader([{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in rows])
    start_time = time.process_time()
    oneshot(model=model, processor=tokenizer, recipe=recipe, dataset=dataset)
    print(f"seconds: {time.process_time() - start_time}")
    model.save_pretrained(output, save_compressed=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for positional in ("source", "output", "scheme"):
        parser.add_argument(positional)
    parser.add_argument("--method", choices=METHODS, default="data-free")
    parser.add_argument("--tokens", help="the calibration data: a safetensors file with a matrix named tokens")
    parser.add_argument("--iterations", type=int, default=AUTOROUND_ITERATIONS, help="AutoRound's steps for each block")
    options = parser.parse_args()
    if options.method == "data-free":
        run_data_free(options.source, options.output, options.scheme)
    else:
        run_one_shot(options.source, options.output, options.scheme, options.method, options.tokens, options.iterations)
