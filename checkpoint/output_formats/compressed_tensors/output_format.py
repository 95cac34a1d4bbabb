"""The compressed-tensors format, which transformers and vLLM load."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import torch

from quantmill.backends.dtypes import get_dtype_name
from quantmill.checkpoint.architectures.experts import get_fused_experts_module
from quantmill.checkpoint.architectures.layers import get_experts_module, get_module_name, get_serving_group
from quantmill.checkpoint.architectures.model_config import Config, replace_config_dtype
from quantmill.checkpoint.output_formats.base import OutputFormat
from quantmill.checkpoint.output_formats.compressed_tensors import transformers_rules, vllm_rules
from quantmill.checkpoint.output_formats.compressed_tensors.config import (
    build_quantization_config,
    is_fixed_format,
    validate_scheme,
)
from quantmill.checkpoint.output_formats.safetensors_container import SafetensorsContainer
from quantmill.checkpoint.plan import Container, ModelInfo, RuntimeSupport, TensorPlan, get_quantized_specs
from quantmill.checkpoint.storage.model_directory import WEIGHTS_FILE
from quantmill.checkpoint.storage.tensor_encodings import COMPRESSED_TENSORS
from quantmill.formats.scheme import Scheme

_UNTESTED_BASIS = "by rule, not by test"


class CompressedTensorsFormat(OutputFormat):
    name = "compressed-tensors"
    default_runtime = "transformers"
    requires_config = requires_model_dtype_scales = True
    supports_input_axis_first = supports_partial_blocks = supports_fused_experts = False

    def get_load_dtype(self, schemes: Collection[Scheme], model_dtype: torch.dtype) -> torch.dtype:
        """transformers dequantizes the fixed formats to bfloat16, so any other dtype fails in the forward pass."""
        return torch.bfloat16 if any(map(is_fixed_format, schemes)) else model_dtype

    def adapt_scheme(self, scheme: Scheme, load_dtype: torch.dtype) -> Scheme:
        return validate_scheme(scheme, load_dtype)

    def constrain_tensors(
        self, tensors: list[TensorPlan], resizable_names: Collection[str], model: ModelInfo, runtime: str
    ) -> list[TensorPlan]:
        if runtime == "vllm":
            tensors = vllm_rules.keep_unquantizable_layers(model.config, tensors)
        # vLLM cannot fuse a quantized matrix with an unquantized one.
        kept_groups = {get_serving_group(tensor.name): tensor for tensor in tensors if not tensor.is_quantized}
        tensors = [
            tensor.to_unquantized("servers fuse it with a kept layer", kept.is_kept_on_request)
            if tensor.is_quantized and (kept := kept_groups.get(get_serving_group(tensor.name)))
            else tensor
            for tensor in tensors
        ]
        expert_names = set(filter(get_experts_module, resizable_names))
        tensors = _unify_blocks(tensors, expert_names, "all experts")
        if runtime == "vllm" or transformers_rules.is_matched_by_name(model):
            return tensors
        return _unify_blocks(tensors, set(resizable_names) - expert_names, "all layers of this architecture")

    def create_container(self, has_config: bool) -> Container:
        return SafetensorsContainer(COMPRESSED_TENSORS, WEIGHTS_FILE, is_directory=True, has_native_metadata=False)

    def build_config(
        self, config: Config, model: ModelInfo, tensors: Sequence[TensorPlan], load_dtype: torch.dtype
    ) -> Config:
        quantized = {get_module_name(name): spec for name, spec in get_quantized_specs(tensors).items()}
        matrix_names = (tensor.name for tensor in tensors if len(tensor.source.shape) == 2)
        modules = (get_module_name(name) for name in matrix_names if name.endswith(".weight"))
        kept_modules = [module for module in modules if module not in quantized]
        settings = build_quantization_config(quantized, [*kept_modules, *_list_kept_expert_stacks(tensors)])
        if transformers_rules.is_dequantized_on_load(model, tensors):
            settings["dequantize"] = True
        # The scales were chosen for this dtype, so the loader must not infer another.
        return replace_config_dtype(config, get_dtype_name(load_dtype)) | {"quantization_config": settings}

    def check_runtimes(self, model: ModelInfo, tensors: Sequence[TensorPlan]) -> dict[str, RuntimeSupport]:
        basis = "tested with this architecture" if transformers_rules.is_tested(model.config) else _UNTESTED_BASIS
        return {
            "transformers": _build_support(basis, transformers_rules.list_unsupported_reasons(model, tensors)),
            "vllm": vllm_rules.check_support(model.config, tensors),
            "quantmill": RuntimeSupport(True, "by design", []),
        }


def _list_kept_expert_stacks(tensors: Sequence[TensorPlan]) -> set[str]:
    """Returns the modules of unquantized fused experts, to which vLLM would apply the target `Linear`."""
    stack_names = [tensor.name for tensor in tensors if len(tensor.source.shape) == 3]
    if any(tensor.is_quantized and ".experts." in tensor.name for tensor in tensors):
        return set(filter(None, map(get_fused_experts_module, stack_names)))
    # vLLM calls the module `experts`, however the checkpoint names the tensors.
    return {"experts"} if stack_names else set()


def _unify_blocks(tensors: list[TensorPlan], names: Collection[str], group_label: str) -> list[TensorPlan]:
    """Gives the quantized tensors in `names` the smallest of their block sizes, which divides all the others."""
    specs = get_quantized_specs(tensor for tensor in tensors if tensor.name in names)
    block = min((spec.scheme.block or () for spec in specs.values()), default=())

    def resize_block(tensor: TensorPlan) -> TensorPlan:
        spec = specs.get(tensor.name)
        if spec is None or spec.scheme.block == block:
            return tensor
        note = f"block {block[0]}, since transformers reads {group_label} with one block"
        return replace(tensor, target=replace(spec, scheme=replace(spec.scheme, block=block)), note=note)

    return list(map(resize_block, tensors))


def _build_support(basis: str, unsupported_reasons: Iterable[str]) -> RuntimeSupport:
    reasons = list(dict.fromkeys(unsupported_reasons))
    return RuntimeSupport(not reasons, basis, reasons)
