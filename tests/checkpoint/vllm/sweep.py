"""Writes vllm_records.json from what vLLM's loader does with each text-generating model of transformers.

Usage: python -m tests.checkpoint.vllm.sweep [MODEL_TYPE...]. With model types, the other records are kept.
"""

import json
import re
import shutil
import sys
import tempfile
from collections import defaultdict
from difflib import get_close_matches
from pathlib import Path
from unittest.mock import patch

from quantmill.checkpoint import quantize_checkpoint
from quantmill.checkpoint.architectures.experts import get_fused_experts_module
from quantmill.checkpoint.architectures.families import get_expert_naming
from quantmill.checkpoint.architectures.layers import get_experts_module, get_serving_group
from quantmill.checkpoint.architectures.model_config import get_model_types
from quantmill.checkpoint.output_formats.compressed_tensors import vllm_records, vllm_rules
from quantmill.checkpoint.output_formats.compressed_tensors.vllm_records import LayerKind, get_layer_key
from quantmill.formats.errors import CheckpointError
from quantmill.formats.presets import PRESETS

from tests.checkpoint.vllm.loader_process import start_loaders
from tests.checkpoint.vllm.models import ARCHITECTURE_NAMES, save_model

RECORDS_PATH = Path(vllm_records.__file__).with_name(vllm_records.RECORDS_FILE)
_SCHEMES = {name: name for name in PRESETS} | {vllm_rules.FP8_TENSOR_CASE: "fp8,block=tensor"}
# The cases with kept layers and with several schemes use the first of these that pass.
_BASE_CASES = ("int4", "fp8", "mxfp4", "mxfp8")
# With this config, vLLM passes a quantization config to the layers that support one, but quantizes none.
_IGNORE_EVERYTHING = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {
        "group_0": {"targets": ["Linear"], "weights": {"type": "int", "num_bits": 8, "strategy": "channel"}}
    },
    "ignore": ["re:.*"],
}


def list_model_types(registered_architectures):
    """Returns one model type for each architecture. Of several, it is the one that is most like the class name."""
    types_by_architecture = defaultdict(list)
    for model_type, architecture in ARCHITECTURE_NAMES.items():
        if architecture in registered_architectures:
            types_by_architecture[architecture].append(model_type)
    return sorted(
        get_close_matches(architecture.partition("For")[0].lower(), model_types, n=1, cutoff=0)[0]
        for architecture, model_types in types_by_architecture.items()
    )


def build_record(model_type, loaders, directory):
    """Returns the entry for vllm_records.json, or None if the unquantized model fails or no case can be run."""
    try:
        source = save_model(model_type, directory / "source")
    except Exception as error:
        print(f"{model_type}: cannot be built: {error!r:.300}", flush=True)
        return None
    sweep = _ArchitectureSweep(source, loaders, directory / "output")
    return sweep.run_cases() if sweep.trace_layers() else None


class _ArchitectureSweep:
    def __init__(self, source, loaders, output):
        self._source, self._loaders, self._output = source, loaders, output
        self._config = json.loads((source / "config.json").read_text())
        self._kinds, self._quantized_keys = {}, set()
        self._results, self._parallel_results, self._kept_patterns = {}, [], []
        self._has_experts, self._has_unknown_fusion, self._layer_prefixes = False, False, []

    def trace_layers(self):
        """Loads the unquantized model to find how vLLM holds each layer. Returns whether that succeeds."""
        shutil.copytree(self._source, self._output)
        config = self._config | {"quantization_config": _IGNORE_EVERYTHING}
        (self._output / "config.json").write_text(json.dumps(config))
        result = self._check_output("unquantized", "h100")
        self._add_layers(result["layers"])
        expert_names = [name for name, layer in result["layers"].items() if "RoutedExperts" in layer["classes"]]
        # quantmill cannot split the fused experts of every architecture.
        if not (any(map(get_experts_module, expert_names)) or get_expert_naming(self._config)):
            self._kept_patterns = expert_names
        self._has_experts = bool(expert_names) and not self._kept_patterns
        return not result["errors"]

    def run_cases(self):
        for case, scheme in _SCHEMES.items():
            # Experts support neither of these schemes, so the case covers the other layers.
            expert_scheme = {"int8": "int8,block=32", vllm_rules.FP8_TENSOR_CASE: "fp8"}.get(case)
            overrides = {"*.experts": expert_scheme} if expert_scheme and self._has_experts else {}
            self._run_case(case, scheme, overrides=overrides)
        schemes = [case for case in _BASE_CASES if self._results.get(case)]
        # If quantmill does not know that vLLM fuses two layers, it cannot keep them in one scheme.
        if len(schemes) > 1 and not self._has_unknown_fusion:
            for prefix in self._layer_prefixes[:2]:
                self._run_case(vllm_rules.KEEP_CASE, schemes[0], keep=[prefix])
            self._run_case(vllm_rules.MIXED_CASE, schemes[0], overrides={self._layer_prefixes[0]: schemes[1]})
        if not self._results:
            return None
        if self._parallel_results and all(self._parallel_results):
            self._results[vllm_rules.PARALLEL_CASE] = True
        keys_by_kind = defaultdict(list)
        for key in sorted(self._quantized_keys & self._kinds.keys()):
            keys_by_kind[self._kinds[key].value].append(key)
        return {
            "model_types": get_model_types(self._config),
            "passed": " ".join(case for case, has_passed in self._results.items() if has_passed),
            "failed": " ".join(case for case, has_passed in self._results.items() if not has_passed),
            "layers": {kind: " ".join(keys) for kind, keys in sorted(keys_by_kind.items())},
        }

    def _run_case(self, case, scheme, **options):
        """Records no result if quantmill rejects the job."""
        is_parallel = self._quantize_source(scheme, tensor_parallel=2, **options)
        if not (is_parallel or self._quantize_source(scheme, **options)):
            return
        result = self._check_output(case, "a100")
        has_passed = not (result["errors"] or self._check_output(case, "b200")["errors"])
        if has_passed:
            # This adds the experts, whose names differ from those of the source.
            self._add_layers(result["layers"])
            if is_parallel:
                self._parallel_results.append(not self._check_output(case, "h100", tensor_parallel=2)["errors"])
            if not (is_parallel and self._parallel_results[-1]):
                has_passed = not self._check_output(case, "h100")["errors"]
        self._results[case] = self._results.get(case, True) and has_passed

    def _quantize_source(self, scheme, keep=(), **options):
        """Applies the rules and the traced layers, but not the stored record. Returns whether the job is accepted."""
        shutil.rmtree(self._output, ignore_errors=True)
        architectures = self._config["architectures"]
        record = vllm_records.ArchitectureRecord(get_model_types(self._config), self._kinds)
        records = vllm_records.VllmRecords("", architectures, {architectures[0]: record})
        options |= {"method": "absmax", "runtime": "vllm", "keep": [*self._kept_patterns, *keep]}
        try:
            with patch.object(vllm_rules, "load_records", return_value=records):
                report = quantize_checkpoint(self._source, self._output, scheme, **options)
        except CheckpointError as error:
            print(f"{self._config['model_type']} {scheme}: rejected: {error!s:.200}", flush=True)
            return False
        tensors = report["tensors"]
        names = [name for name in tensors if tensors[name]["quantized"]]
        unquantizable_names = [name for name in tensors if tensors[name]["note"] == vllm_rules.UNQUANTIZABLE_NOTE]
        self._quantized_keys.update(map(get_layer_key, (*names, *unquantizable_names)))
        prefixes = (match[0] for name in names if (match := re.match(r".*?\.[0-9]+(?=\.)", name)))
        self._layer_prefixes = self._layer_prefixes or list(dict.fromkeys(prefixes))
        return True

    def _check_output(self, case, gpu, **options):
        result = self._loaders[gpu].check_directory(self._output, **options)
        if errors := result["errors"]:
            print(f"{self._config['model_type']} {case} {gpu} {options}: {len(errors)} {errors[:2]}", flush=True)
        return result

    def _add_layers(self, layers):
        weights = {
            name.removesuffix("_packed"): layer
            for name, layer in layers.items()
            if name.endswith((".weight", ".weight_packed"))
            and not ("RoutedExperts" in layer["classes"] and get_fused_experts_module(name))
        }
        parts = defaultdict(list)
        for name in sorted(weights, key=lambda name: weights[name]["byte_offset"]):
            parts[weights[name]["parameter"]].append(name)
        for name, layer in weights.items():
            names = parts[layer["parameter"]]
            self._kinds.setdefault(get_layer_key(name), _classify_layer(layer, names.index(name), len(names)))
            if layer["has_quant_config"] and get_serving_group(name) != get_serving_group(names[0]):
                if not self._has_unknown_fusion:
                    print(f"{self._config['model_type']}: vLLM fuses {names}", flush=True)
                self._has_unknown_fusion = True


def _classify_layer(layer, part_index, part_count):
    """`part_count` stored tensors fill the layer, and `part_index` is the position of the one to classify."""
    classes, part_sizes = layer["classes"], layer["part_sizes"]
    if not layer["has_quant_config"]:
        return LayerKind.UNQUANTIZED
    if "RoutedExperts" in classes:
        return LayerKind.ROW if ".w2_" in layer["parameter"] else LayerKind.LEADING_PART
    if len(part_sizes) > part_count:
        if "QKVParallelLinear" in classes and part_count == 1:
            return LayerKind.QKV
        return LayerKind.HALVES if part_sizes == 2 * part_sizes[:1] else LayerKind.PARTS
    if part_index < part_count - 1:
        return LayerKind.LEADING_PART
    if layer["is_partitioned"] and "RowParallelLinear" in classes:
        return LayerKind.ROW
    return LayerKind.COLUMN if layer["is_partitioned"] and "ColumnParallelLinear" in classes else LayerKind.REPLICATED


def write_records(installation, tested):
    """Writes one line for each architecture, so that a diff shows which ones changed."""
    entries = ",\n".join(f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in sorted(tested.items()))
    version, registered = json.dumps(installation["version"]), json.dumps(installation["architectures"])
    RECORDS_PATH.write_text(
        f'{{\n"version": {version},\n"registered": {registered},\n"tested": {{\n{entries}\n}}\n}}\n'
    )


def main(model_types):
    tested = json.loads(RECORDS_PATH.read_text())["tested"] if model_types else {}
    with start_loaders() as loaders:
        installation = loaders["h100"].get_installation()
        for model_type in model_types or list_model_types(installation["architectures"]):
            architecture = ARCHITECTURE_NAMES[model_type]
            tested.pop(architecture, None)
            with tempfile.TemporaryDirectory() as directory:
                if record := build_record(model_type, loaders, Path(directory)):
                    tested[architecture] = record
            write_records(installation, tested)


if __name__ == "__main__":
    main(sys.argv[1:])
