"""Builds the code that loads an output, for its model card."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from quantmill.checkpoint.architectures.model_config import Config, is_causal_language_model
from quantmill.checkpoint.plan import Plan
from quantmill.checkpoint.storage.json_files import read_json
from quantmill.checkpoint.storage.model_directory import SENTENCE_MODULES_FILE
from quantmill.formats.errors import FileError

_SENTENCE_TRANSFORMERS = "sentence-transformers"
_SENTENCE_CONFIG_FILE = "config_sentence_transformers.json"
# Only a name of this form is copied from a config into code.
_CLASS_NAME = re.compile(r"[A-Z][A-Za-z0-9_]{1,99}(?<!None)(?<!True)(?<!False)")
# These also accept the class names of older releases and of remote code. The first match applies.
_AUTO_CLASSES = {
    "WithLMHeadModel": "AutoModelForSeq2SeqLM",
    "ForCausalLM": "AutoModelForCausalLM",
    "LMHeadModel": "AutoModelForCausalLM",
}


class UsageExample(NamedTuple):
    # The Hub's name of the library that reads the output.
    library_name: str
    packages: list[str]
    # Python that assigns `model`, when it runs in the output directory.
    code: str
    vllm_command: str | None


def build_usage_example(plan: Plan, source_library_name: Any) -> UsageExample:
    config = plan.config or {}
    runtimes = {name for name, support in plan.runtimes.items() if support.loads}
    vllm_command = None
    if "vllm" in runtimes and (is_causal_language_model(config) or plan.options.get("runtime") == "vllm"):
        vllm_command = f"vllm serve . --tensor-parallel-size {plan.options['tensor_parallel']}"
    sentence_class, has_remote_code = _find_sentence_class(plan, source_library_name), _list_remote_auto_classes(config)
    library_name = _SENTENCE_TRANSFORMERS if sentence_class else "transformers"
    class_name = sentence_class or _select_transformers_class(config)
    import_line = f"from {library_name.replace('-', '_')} import {class_name}"

    def format_loading(path: str) -> str:
        function = class_name if sentence_class else f"{class_name}.from_pretrained"
        return f'model = {function}("{path}"{", trust_remote_code=True" if has_remote_code else ""})'

    if not plan.quantized or "transformers" in runtimes:
        packages = [library_name, *([plan.options["format"]] if plan.quantized else [])]
        return UsageExample(library_name, packages, f"{import_line}\n\n{format_loading('.')}", vllm_command)
    if not (sentence_class or has_remote_code):
        code = 'from quantmill.checkpoint import load_model\n\nmodel = load_model(".")'
        return UsageExample("quantmill", ["quantmill[models]"], code, vllm_command)
    # `load_model` runs no remote code, and builds no sentence-transformers module.
    code = (
        f"from quantmill.checkpoint import dequantize_checkpoint\n{import_line}\n\n"
        f'dequantize_checkpoint(".", "../unpacked-model")\n{format_loading("../unpacked-model")}'
    )
    return UsageExample("quantmill", ["quantmill", library_name], code, vllm_command)


def _find_sentence_class(plan: Plan, source_library_name: Any) -> str | None:
    source = plan.source
    if SENTENCE_MODULES_FILE not in source.auxiliary_files:
        if source_library_name != _SENTENCE_TRANSFORMERS:
            return None
        is_reranker = _get_architecture(plan.config or {}).endswith("ForSequenceClassification")
        return "CrossEncoder" if is_reranker else "SentenceTransformer"
    model_type = None
    if _SENTENCE_CONFIG_FILE in source.auxiliary_files:
        with suppress(FileError):
            model_type = read_json(source.get_file_path(_SENTENCE_CONFIG_FILE)).get("model_type")
    return (
        model_type if model_type in ("CrossEncoder", "SparseEncoder", "MultiVectorEncoder") else "SentenceTransformer"
    )


def _select_transformers_class(config: Config) -> str:
    architecture = _get_architecture(config)
    if remote_classes := _list_remote_auto_classes(config):
        matches = (name for name in remote_classes if str(config["auto_map"][name]).endswith(f".{architecture}"))
        return next(matches, remote_classes[0])
    auto_classes = (name for suffix, name in _AUTO_CLASSES.items() if architecture.endswith(suffix))
    return next(auto_classes, architecture or "AutoModel")


def _get_architecture(config: Config) -> str:
    names = config.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else ""
    return name if _CLASS_NAME.fullmatch(name) else ""


def _list_remote_auto_classes(config: Config) -> list[str]:
    auto_map = config.get("auto_map")
    names = auto_map if isinstance(auto_map, dict) else ()
    return [name for name in names if name.startswith("AutoModel") and _CLASS_NAME.fullmatch(name)]
