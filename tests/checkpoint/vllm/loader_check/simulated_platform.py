"""Simulates a CUDA platform and a tensor-parallel group, while all tensors stay on the CPU."""

import os
import sys
import warnings
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch

COMPUTE_CAPABILITIES = {"a100": (8, 0), "h100": (9, 0), "b200": (10, 0)}
# Compiled extensions, and packages that the loader imports but does not call.
_MOCKED_MODULES = (
    "vllm._C_stable_libtorch vllm._moe_C_stable_libtorch vllm.vllm_flash_attn humming.ops xgrammar llguidance "
    "vllm.compilation.passes.pass_manager vllm.model_executor.layers.fused_moe.router.bf16x3_router_gemm_sm90"
)
# Activation layers look up these operators when they are constructed.
_ACTIVATION_OPERATORS = (
    "activation_lut_bf16 fatrelu_and_mul gelu_and_mul gelu_fast gelu_new gelu_quick gelu_tanh mul_and_silu "
    "gelu_tanh_and_mul relu2_no_mul relu_squared silu_and_mul silu_and_mul_with_clamp situ_and_mul"
)
# The compiled extension's feature queries, with the lowest compute capability that has each feature.
_MIN_CAPABILITIES = {
    "cutlass_scaled_mm_supports_fp8": 89,
    "cutlass_scaled_mm_supports_block_fp8": 90,
    "cutlass_group_gemm_supported": 90,
    "cutlass_scaled_mm_supports_fp4": 100,
    "mxfp4_experts_quant_supported": 100,
}
_NETWORK_EVENTS = ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname")


def disable_network(cache_directory):
    def reject_network_event(event, _):
        if event in _NETWORK_EVENTS:
            raise OSError(f"the loader check must not use the network, got {event}")

    sys.addaudithook(reject_network_event)
    os.environ.update(
        HF_HUB_OFFLINE="1", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_CACHE_ROOT=cache_directory
    )
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    warnings.simplefilter("ignore")


def simulate_gpu(gpu):
    """Must be called before vLLM is imported, and only once, because vLLM caches what the platform reports."""
    for name in _MOCKED_MODULES.split():
        sys.modules[name] = MagicMock(__spec__=ModuleSpec(name, None))
    for name, min_capability in _MIN_CAPABILITIES.items():
        setattr(torch.ops._C, name, lambda capability, min_capability=min_capability: capability >= min_capability)
    for name in _ACTIVATION_OPERATORS.split():
        setattr(torch.ops._C, name, None)
    # Some models create streams and events when they are constructed.
    torch.cuda.Stream = torch.cuda.Event = type("SimulatedCudaHandle", (), {"__init__": lambda *_, **__: None})
    os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"

    import vllm.platforms

    platform = vllm.platforms._current_platform = vllm.platforms.current_platform = _create_platform(gpu)

    from humming.device import current_device
    from vllm.model_executor.kernels.linear import mxfp4, mxfp8
    from vllm.model_executor.models import registry
    from vllm.triton_utils import triton

    current_device._value = SimpleNamespace(sm_version=platform.get_device_capability().to_int(), is_ppu=False)
    # FlashInfer counts as absent, except here, where it decides whether Blackwell quantizes the activations.
    for kernels in (mxfp4.flashinfer, mxfp8.flashinfer):
        kernels.has_flashinfer = kernels.has_flashinfer_cutedsl = lambda: True
    # Without a GPU driver, vLLM replaces Triton with a placeholder. Mamba's kernels read their configs on import.
    triton.Config = lambda kwargs, num_stages=3, num_warps=4, **_: SimpleNamespace(
        kwargs=kwargs, num_stages=num_stages, num_warps=num_warps
    )
    # A subprocess would not have the simulated platform.
    registry._run_in_subprocess = lambda function: function()


def simulate_rank(rank, world_size):
    from vllm.distributed import parallel_state

    for name in ("_WORLD", "_TP", "_ETP", "_EP"):
        setattr(parallel_state, name, _create_process_group(rank, world_size))
    for name in ("_PP", "_DP", "_DCP", "_PCP"):
        setattr(parallel_state, name, _create_process_group(0, 1))


def _create_platform(gpu):
    from vllm.platforms.cuda import CudaPlatformBase
    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    def create_constant_method(value):
        return classmethod(lambda *_, **__: value)

    class SimulatedPlatform(CudaPlatformBase):
        device_type = "cpu"
        get_device_capability = create_constant_method(DeviceCapability(*COMPUTE_CAPABILITIES[gpu]))
        get_device_name = create_constant_method(f"NVIDIA {gpu.upper()}")
        get_device_total_memory = create_constant_method(80 << 30)
        device_count = create_constant_method(64)
        num_compute_units = create_constant_method(128)
        is_integrated_gpu = is_pin_memory_available = create_constant_method(False)

        @classmethod
        def get_attn_backend_cls(cls, selected_backend, attn_selector_config, **_):
            """An attention backend holds no weights, and these two need no compiled extension."""
            return AttentionBackendEnum["TRITON_MLA" if attn_selector_config.use_mla else "TRITON_ATTN"].get_path()

    return SimulatedPlatform()


def _create_process_group(rank, world_size):
    return SimpleNamespace(
        rank=rank,
        rank_in_group=rank,
        world_size=world_size,
        is_first_rank=rank == 0,
        is_last_rank=rank == world_size - 1,
        device_group=SimpleNamespace(rank=lambda: rank, size=lambda: world_size),
        device_communicator=None,
    )
