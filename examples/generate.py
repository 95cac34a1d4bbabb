"""Generates a response from a quantized model directory, with transformers' loader and then with packed weights."""

import contextlib
import io
import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

from quantmill.checkpoint import load_model

QUESTION = "What is the capital of France?"

model_directory = sys.argv[1]
tokenizer = AutoTokenizer.from_pretrained(model_directory)
messages = [{"role": "user", "content": QUESTION}]
prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
print(f"\n> {QUESTION}")
for label, load_pretrained in (("transformers", AutoModelForCausalLM.from_pretrained), ("load_model", load_model)):
    # Suppresses the loaders' progress bars.
    with contextlib.redirect_stderr(io.StringIO()):
        model = load_pretrained(model_directory)
        tokens = model.generate(**prompt, max_new_tokens=24, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    response = tokenizer.decode(tokens, skip_special_tokens=True)
    print(f"{label} ({model.get_memory_footprint() / 1e6:.0f} MB of weights): {response}")
