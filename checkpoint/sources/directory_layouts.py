"""Explains why a directory or a Hub repository is not a model that can be quantized, from its file names."""

from collections.abc import Collection
from fnmatch import fnmatchcase

from quantmill.checkpoint.storage.model_directory import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_WEIGHTS_FILES,
    CONFIG_FILE,
    PICKLED_WEIGHTS_FILE,
    WEIGHTS_FILE,
    find_adapter_weights,
    find_weights_entry,
    get_index_name,
    is_adapter_directory,
)
from quantmill.formats.errors import FileError

_SINGLE_FILE_ADVICE = "one safetensors file can be quantized to the native format, which only quantmill loads"
_CONVERSION_ADVICE = "start from the model in transformers' format"
# The first entry with a matching file name applies. `{name}` is that name, and `{parent}` its directory.
_LAYOUTS = (
    (
        ("model_index.json", "modular_model_index.json"),
        "it is a diffusers pipeline, which is not quantized as a whole; a component that is a transformers model, such "
        f"as its text_encoder directory, can be the source, and {_SINGLE_FILE_ADVICE}",
    ),
    (("diffusion_pytorch_model*",), f"it is a diffusers model, and not a transformers model; {_SINGLE_FILE_ADVICE}"),
    (("adapter_model.*",), f"it has the adapter weights {{name}} without their {ADAPTER_CONFIG_FILE}"),
    (("model-*-of-*.safetensors",), f"it has shards such as {{name}}; restore their {get_index_name(WEIGHTS_FILE)}"),
    (
        ("model.*.safetensors", "model.safetensors.index.*.json", "pytorch_model.*.bin"),
        "it has the variant {name}; remove the variant from that file's name",
    ),
    (("consolidated*",), f"{{name}} is in Meta's or Mistral's own format; {_CONVERSION_ADVICE}"),
    (("*.distcp", "zero_to_fp32.py"), "it is a sharded training checkpoint; consolidate it, then save_pretrained()"),
    (("*.gguf", "*.onnx", "tf_model*.h5", "flax_model*.msgpack"), f"{{name}} is not read; {_CONVERSION_ADVICE}"),
    (
        ("router_config.json",),
        "it is a sentence-transformers router of several models; quantize each of its transformer directories, and put "
        "the outputs in their place in a copy of it",
    ),
    ((f"*/{CONFIG_FILE}", f"*/{ADAPTER_CONFIG_FILE}"), "specify a subdirectory that has a model, such as {parent}"),
)


def check_adapter_layout(file_names: Collection[str], label: str) -> str:
    """Returns the adapter's weights file."""
    if ADAPTER_CONFIG_FILE not in file_names or not (weights_name := find_adapter_weights(file_names)):
        raise FileError(
            f"{label} is not a PEFT adapter, which is a directory with {ADAPTER_CONFIG_FILE} and "
            f"{' or '.join(ADAPTER_WEIGHTS_FILES)}"
        )
    return weights_name


def check_model_layout(file_names: Collection[str], label: str) -> str:
    """Returns the weights file or index. `file_names` can include paths in subdirectories."""
    entry = find_weights_entry(file_names)
    if entry and CONFIG_FILE in file_names:
        return entry
    if is_adapter_directory(file_names):
        raise FileError(f"{label} is a PEFT adapter; `quantmill quantize` merges it into its base model")
    if CONFIG_FILE in file_names:
        problem = f"{label} has neither {WEIGHTS_FILE} nor {PICKLED_WEIGHTS_FILE}, nor a shard index"
    else:
        problem = f"{label} has no {CONFIG_FILE}, so it is not a model"
    for patterns, explanation in () if entry else _LAYOUTS:
        for name in sorted(file_names):
            if any(fnmatchcase(name, pattern) and ("/" in name) == ("/" in pattern) for pattern in patterns):
                raise FileError(f"{problem}: {explanation.format(name=name, parent=name.rpartition('/')[0])}")
    raise FileError(problem if CONFIG_FILE in file_names else f"{problem}; for a single file, specify its path")
