"""Detects loads that succeed with wrong weights. vLLM skips its own check for quantized models."""

import re

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_UNQUANTIZED_DTYPES = {torch.bfloat16, torch.float16, torch.float32}
# Every attention layer has these. They need no data, unless the config has a `kv_cache_scheme`.
_KV_CACHE_PARAMETER = re.compile(r"[qkv]_scale|[qkv]_zero_point|prob_scale")
# vLLM does not need these tensors.
_OPTIONAL_TENSOR = re.compile(r"\.(weight_shape|inv_freq|[qkv]_zero_point)$")


class WeightTracker(TorchDispatchMode):
    """Traces each checkpoint tensor through torch's operators into the parameters that it is copied to."""

    def __init__(self, model, config):
        super().__init__()
        self._model, self._config = model, config
        self._parameters = {
            parameter.untyped_storage(): (name, parameter)
            for name, parameter in model.named_parameters()
            if parameter.numel()
        }
        rotations = [part for weight in model.parameters() for part in getattr(weight, "partitions", {}).values()]
        # These need not be written.
        self._buffers = {buffer.untyped_storage() for buffer in (*model.buffers(), *rotations)}
        # Mamba's convolution registers a view of its weight as a buffer.
        self._buffers -= self._parameters.keys()
        self._written_bytes = {
            name: torch.zeros(storage.nbytes(), dtype=torch.bool) for storage, (name, _) in self._parameters.items()
        }
        # The parameter that each checkpoint tensor was copied to, and its byte offset there.
        self.destinations = {}
        self._source_names, self._source_dtypes, self._used_names, self._casts = {}, {}, set(), []

    def track_weights(self, weights):
        for name, tensor in weights:
            # Tensors are identified by their storage, so no two may share one.
            tensor = tensor.clone()
            self._source_names[tensor.untyped_storage()], self._source_dtypes[name] = {name}, tensor.dtype
            yield name, tensor

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        names = set().union(*(self._source_names.get(x.untyped_storage(), ()) for x in _list_tensors((args, kwargs))))
        # The operator read a scalar.
        if not isinstance(result, torch.Tensor | list | tuple):
            self._used_names |= names
        for output in _list_tensors(result):
            storage = output.untyped_storage()
            if storage in self._buffers:
                self._used_names |= names
            elif storage not in self._parameters:
                self._source_names[storage] = names
            elif operator._schema.is_mutable:
                self._record_write(names, output, *self._parameters[storage])
        return result

    def list_errors(self):
        """Returns one message for each cast tensor, unwritten parameter, unused tensor and lost global scale."""
        unwritten = [
            f"unwritten {name}"
            for name, mask in self._written_bytes.items()
            if int(mask.count_nonzero()) / len(mask) < self._get_required_fraction(name)
        ]
        # A loader may create a parameter while it loads, such as the bias of Phi's output head.
        for parameter in self._model.parameters():
            self._used_names |= self._source_names.get(parameter.untyped_storage(), set())
        is_tied = getattr(self._config.model_config.hf_text_config, "tie_word_embeddings", False)
        unused = [
            f"unused {name}"
            for name in self._source_dtypes
            if not (name in self._used_names or _OPTIONAL_TENSOR.search(name) or (is_tied and name == "lm_head.weight"))
        ]
        # vLLM applies one global scale to all parts of a fused layer.
        unequal = [
            f"unequal {name}"
            for name, scales in self._parameters.values()
            if name.endswith("weight_global_scale") and "w2_" not in name and (scales != scales[..., :1]).any()
        ]
        return [*dict.fromkeys(self._casts), *unwritten, *unused, *unequal]

    def _record_write(self, source_names, view, name, parameter):
        size = view.element_size()
        strides = (*(stride * size for stride in view.stride()), 1)
        self._written_bytes[name].as_strided((*view.shape, size), strides, view.storage_offset() * size).fill_(True)
        self._used_names |= source_names
        for source_name in source_names:
            self.destinations.setdefault(source_name, (name, view.storage_offset() * size))
            dtypes = {self._source_dtypes[source_name], parameter.dtype}
            if len(dtypes) > 1 and not dtypes <= _UNQUANTIZED_DTYPES and not _OPTIONAL_TENSOR.search(source_name):
                self._casts.append(f"cast {source_name} to the {parameter.dtype} of {name}")

    def _get_required_fraction(self, name):
        """Returns the fraction of the parameter `name` that must come from the checkpoint."""
        module_name, _, leaf = name.rpartition(".")
        layer = self._model.get_submodule(module_name)
        if _KV_CACHE_PARAMETER.fullmatch(leaf):
            has_quantized_cache = bool(getattr(self._config.quant_config, "kv_cache_scheme", None))
            return int(leaf in ("k_scale", "v_scale") and has_quantized_cache)
        if not (moe := getattr(layer, "moe_config", None)) or not leaf.startswith(("w13_", "w2_")):
            return 1
        if leaf.endswith("input_global_scale") and getattr(layer.quant_method, "use_a16", False):
            return 0
        # Some kernels pad the experts.
        unpadded_size = moe.hidden_dim_unpadded * moe.intermediate_size_per_partition_unpadded
        return unpadded_size / (moe.hidden_dim * moe.intermediate_size_per_partition)


def _list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
