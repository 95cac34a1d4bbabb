"""The interface that a GPU backend implements, and the cache of prepared launchers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import lru_cache

import torch

from quantmill.backends.device_properties import DeviceProperties
from quantmill.backends.gpu.launch import Launch
from quantmill.backends.gpu.matmul_planning import GemmTiling
from quantmill.formats.search import MAX_FEEDBACK_TILE_EDGE

# The minimum compute capability with an instruction that rounds float32 to each type. The probe verifies it.
CONVERSION_MIN_SM = {"bf16": 80, "e4m3": 89, "e5m2": 89, "e2m1": 100}
# Takes a tensor or None for each of the launch's `buffer_names`, and launches on torch's current stream.
Launcher = Callable[..., None]


class Runner(ABC):
    """Compiles and launches kernels."""

    backend: str
    emulated = False
    # The number of words that one thread block of a strided kernel processes.
    strided_words_per_block = 256
    # The number of warps that process one group of weight rows in the gemv.
    gemv_warps_per_group = 1
    # The number of a block's columns that one warp holds while it rounds with feedback.
    feedback_cols_per_warp = MAX_FEEDBACK_TILE_EDGE

    @abstractmethod
    def prepare_launcher(self, launch: Launch, device: torch.device) -> Launcher:
        """Precomputes everything that is the same for every call. All calls must pass buffers of the same dtypes."""

    @staticmethod
    @abstractmethod
    def choose_gemm_tiling(bits: int, token_count: int) -> GemmTiling | None:
        """Returns the tiling for `bits`-bit codes, or None if the backend's gemm does not support `token_count`."""

    def get_unsupported_reason(self, properties: DeviceProperties) -> str | None:
        if properties.vendor not in ("nvidia", "amd"):
            return f"requires an NVIDIA or AMD GPU, got vendor {properties.vendor!r}"
        if 0 < properties.compute_capability < CONVERSION_MIN_SM["bf16"]:
            return f"requires sm_80 or later, got {properties.architecture}"
        return properties.unusable.get(self.backend)


@lru_cache(maxsize=8192)
def get_launcher(
    runner: Runner, device: torch.device, plan_launch: Callable[..., Launch], *arguments: Hashable
) -> Launcher:
    """Returns the cached launcher for `plan_launch(*arguments)`."""
    return runner.prepare_launcher(plan_launch(*arguments), device)
