"""KL divergence and time of each method and of the baselines on held-out text, with transformers as the loader.

Results are cached in the work directory, so a run can resume and several processes can split the cases.
"""

import argparse
import inspect
import json
import re
import shutil
import subprocess
import textwrap
import time
from pathlib import Path
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import quantmill as qm
from quantmill.checkpoint import quantize_checkpoint
from quantmill.checkpoint.calibration import self_calibration
from quantmill.checkpoint.evaluation import DEFAULT_TEXT
from quantmill.checkpoint.sources.source import open_source

from benchmarks.baselines import llm_compressor_baseline
from benchmarks.timing import print_table

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
SCHEMES = ["int4,block=32", "nvfp4", "mxfp4", "int8", "fp8"]
# `calibrated` precedes the baselines, which calibrate on the tokens that it samples.
LIBRARY_METHODS, BASELINE_METHODS = ["absmax", "search", "calibrated"], llm_compressor_baseline.METHODS
# Model-written conversations, which no method calibrates on.
CHATS_PATH = Path(__file__).with_name("quality_chats.jsonl")
WINDOW_TOKENS, MAX_DOMAIN_TOKENS = 256, 1024


def build_test_batches(model_path):
    """Returns a list of [sequences, tokens] batches for each column of the table."""
    tokenizer = AutoTokenizer.from_pretrained(model_path)
    chats = [json.loads(line)["messages"] for line in CHATS_PATH.read_text().splitlines()]
    chat_text = "".join(tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats)
    # The offset skips most of the module's leading docstrings.
    texts = DEFAULT_TEXT.read_text(), inspect.getsource(textwrap)[4000:], chat_text
    prose, code, chat = (tokenizer(text, return_tensors="pt").input_ids for text in texts)
    return {
        "prose": prose.split(WINDOW_TOKENS, dim=1),
        "first position": [prose[:, ::9].T],
        "code": code[:, :MAX_DOMAIN_TOKENS].split(WINDOW_TOKENS, dim=1),
        "chat": chat[:, :MAX_DOMAIN_TOKENS].split(WINDOW_TOKENS, dim=1),
    }


@torch.no_grad()
def compute_log_probabilities(directory, batches_by_column):
    """Runs the model in float32, with only its weights quantized. A window's last token has nothing to predict."""
    model = AutoModelForCausalLM.from_pretrained(directory).eval()
    model(torch.tensor([[1]]))  # The first call dequantizes the weights.
    for module in model.modules():
        module.quantization_enabled = False
    torch.nn.Module.float(model)
    return {
        column: torch.cat(
            [model(batch).logits[:, : batch.shape[1] - 1 or 1].flatten(0, 1) for batch in batches]
        ).log_softmax(dim=-1)
        for column, batches in batches_by_column.items()
    }


def run_baseline(model_path, output, scheme, method, tokens_path, options):
    if method in llm_compressor_baseline.CALIBRATED_METHODS and not tokens_path.exists():
        raise SystemExit(f"{method} needs {tokens_path}; run the method `calibrated` for {scheme} first")
    command = [options.baseline_python, llm_compressor_baseline.__file__, model_path, output, scheme]
    command += ["--method", method, "--tokens", tokens_path, "--iterations", str(options.autoround_iterations)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise SystemExit(result.stderr[-2000:])
    return {"seconds": float(match[1])} if (match := re.search(r"seconds: (\S+)", result.stdout)) else {}


def run_library(model_path, output, scheme, method, tokens_path, options):
    """Returns the processor time without sampling, and that of sampling. Saves the tokens for the baselines."""
    sample_sequences, timings = self_calibration.sample_sequences, {}

    def sample_and_save(*arguments):
        sampling_start_time = time.process_time()
        qm.save_file({"tokens": (tokens := sample_sequences(*arguments))}, tokens_path)
        timings["sampling seconds"] = time.process_time() - sampling_start_time
        return tokens

    effort = {"calibration_tokens": options.calibration_tokens} if method == "calibrated" else {}
    start_time = time.process_time()
    with mock.patch.object(self_calibration, "sample_sequences", sample_and_save):
        quantize_checkpoint(model_path, output, scheme, method=method, **effort)
    return {"seconds": time.process_time() - start_time - sum(timings.values()), **timings}


def measure_model(model, options):
    """Yields the name, the scheme, the method and the measurements of each case."""
    model_path, name, expected = open_source(model).path, model.rpartition("/")[2], None
    batches = build_test_batches(model_path)
    for scheme in options.schemes:
        for method in options.methods:
            output = options.work_directory / f"{name}-{scheme}-{method}"
            if not (result_path := Path(f"{output}.json")).exists():
                shutil.rmtree(output, ignore_errors=True)
                run_method = run_baseline if method in BASELINE_METHODS else run_library
                tokens_path = options.work_directory / f"{name}-{scheme}.tokens"
                timings = run_method(model_path, output, scheme, method, tokens_path, options)
                expected = expected or compute_log_probabilities(model_path, batches)
                divergences = {
                    column: torch.nn.functional.kl_div(actual, expected[column], log_target=True, reduction="batchmean")
                    for column, actual in compute_log_probabilities(output, batches).items()
                }
                result_path.write_text(json.dumps({key: float(x) for key, x in (divergences | timings).items()}))
                shutil.rmtree(output)
            yield name, scheme, method, json.loads(result_path.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline-python", default=".bench/baselines/bin/python", help="has llmcompressor")
    parser.add_argument("--work-directory", type=Path, default=Path(".bench/quality"))
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--schemes", nargs="+", default=SCHEMES)
    methods = LIBRARY_METHODS + BASELINE_METHODS
    parser.add_argument("--methods", nargs="+", default=methods, choices=methods)
    parser.add_argument("--calibration-tokens", type=int)
    parser.add_argument("--autoround-iterations", type=int, default=llm_compressor_baseline.AUTOROUND_ITERATIONS)
    options = parser.parse_args()
    options.work_directory.mkdir(parents=True, exist_ok=True)
    columns = ["prose", "first position", "code", "chat", "seconds", "sampling seconds"]
    rows = [
        [name, f"`{scheme}`", method, *(f"{result[column]:.4g}" if column in result else "" for column in columns)]
        for model in options.models
        for name, scheme, method, result in measure_model(model, options)
    ]
    print_table(["model", "scheme", "method", *columns], rows)


if __name__ == "__main__":
    main()
