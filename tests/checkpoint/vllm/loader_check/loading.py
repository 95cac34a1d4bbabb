"""Loads a directory with vLLM's loader, one tensor-parallel rank after another."""

import traceback
from pathlib import Path

import torch
from loader_check.simulated_platform import simulate_rank
from loader_check.weight_tracker import WeightTracker
from safetensors.torch import save_file
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_inspection import collect_layer_backends
from vllm.utils.torch_utils import set_default_torch_dtype

_LAYER_CLASSES = {"LinearBase", "RowParallelLinear", "ColumnParallelLinear", "QKVParallelLinear", "RoutedExperts"}


def check_directory(directory, tensor_parallel=1, parameters_path=None):
    """Returns the `errors` of all ranks, the `kernels` of the quantized layers, and the `layers` of stored weights.

    With `parameters_path`, the last rank's parameters are written to that safetensors file.
    """
    errors = []
    try:
        config = _create_engine_config(directory, tensor_parallel)
        for rank in range(tensor_parallel):
            model, tracker = _load_rank(config, rank, tensor_parallel)
            errors += tracker.list_errors()
        if parameters_path:
            save_file({name: value.clone().contiguous() for name, value in model.named_parameters()}, parameters_path)
        layers = {name: _describe_layer(model, *destination) for name, destination in tracker.destinations.items()}
        return {"errors": list(dict.fromkeys(errors)), "kernels": _list_kernels(model), "layers": layers}
    except Exception as error:
        return {"errors": [_describe_exception(error)], "kernels": [], "layers": {}}


def _create_engine_config(directory, tensor_parallel):
    if not Path(directory, "config.json").is_file():
        raise FileNotFoundError(f"{directory} has no config.json")
    return EngineArgs(
        model=str(Path(directory).resolve()),
        tensor_parallel_size=tensor_parallel,
        distributed_executor_backend="mp",
        enforce_eager=True,
        skip_tokenizer_init=True,
        use_tqdm_on_load=False,
    ).create_engine_config()


def _load_rank(config, rank, tensor_parallel):
    simulate_rank(rank, tensor_parallel)
    # Attention and expert layers register themselves here, and reject a name that the previous rank registered.
    config.compilation_config.static_forward_context.clear()
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype), torch.no_grad():
        loader = get_model_loader(config.load_config)
        model = loader.create_model(config, config.model_config)
        tracker = WeightTracker(model, config)
        weights = list(tracker.track_weights(loader.get_all_weights(config.model_config, model)))
        with tracker:
            model.load_weights(iter(weights))
        return model, tracker


def _describe_layer(model, parameter_name, byte_offset):
    layer = model.get_submodule(parameter_name.rpartition(".")[0])
    classes = {cls.__name__ for cls in type(layer).__mro__}
    return {
        "parameter": parameter_name,
        "byte_offset": byte_offset,
        "classes": sorted(classes & _LAYER_CLASSES),
        "has_quant_config": bool(classes & _LAYER_CLASSES) and layer.quant_config is not None,
        "is_partitioned": not getattr(layer, "disable_tp", False),
        "part_sizes": list(getattr(layer, "output_sizes", ())),
    }


def _list_kernels(model):
    kernels = set()
    for entry in collect_layer_backends(model):
        for layer in map(model.get_submodule, entry.modules if entry.kind != "attention" else ()):
            scheme = type(getattr(layer, "scheme", None) or layer.quant_method).__name__
            if not scheme.startswith("Unquantized"):
                kernels.add(f"{entry.kind} {scheme.removeprefix('CompressedTensors')} {entry.backend}")
    return sorted(kernels)


def _describe_exception(error):
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if "/site-packages/vllm/" in frame.filename), frames[-1])
    message = " ".join(str(error).split()) or frame.line
    return f"{type(error).__name__} in {Path(frame.filename).name}:{frame.lineno}: {message[:300]}"
