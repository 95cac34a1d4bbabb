"""The interface of an output format. The defaults are those of a format that supports every scheme and layer."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

import torch

from quantmill.checkpoint.architectures.model_config import Config
from quantmill.checkpoint.plan import Container, ModelInfo, RuntimeSupport, TensorPlan
from quantmill.formats.scheme import Scheme

RUNTIMES = ("transformers", "vllm", "quantmill")


class OutputFormat(ABC):
    name: str
    # Unless the option `runtime` names another, an output that this runtime would load incorrectly is rejected.
    default_runtime: str
    # Whether the source must be a model with a config.json.
    requires_config = False
    # Whether an unspecified float scale takes the model's dtype in every scheme, and not only in presets.
    requires_model_dtype_scales = False
    # Whether a quantized layer can have the input axis first, as transformers' Conv1D has.
    supports_input_axis_first = True
    # Whether the last block of a row can be shorter than the others.
    supports_partial_blocks = True
    # Whether a quantized tensor can hold all experts of a layer. If not, the experts are split into matrices.
    supports_fused_experts = True

    def get_load_dtype(self, schemes: Collection[Scheme], model_dtype: torch.dtype) -> torch.dtype:
        """Returns the dtype in which runtimes load a model that uses `schemes`."""
        return model_dtype

    def adapt_scheme(self, scheme: Scheme, load_dtype: torch.dtype) -> Scheme:
        """Returns `scheme` as the format stores it. Raises SchemeError if the format does not support it."""
        return scheme

    def constrain_tensors(
        self, tensors: list[TensorPlan], resizable_names: Collection[str], model: ModelInfo, runtime: str
    ) -> list[TensorPlan]:
        """Applies the constraints that span several tensors. Only `resizable_names` may get another block size."""
        return tensors

    @abstractmethod
    def create_container(self, has_config: bool) -> Container: ...

    @abstractmethod
    def build_config(
        self, config: Config, model: ModelInfo, tensors: Sequence[TensorPlan], load_dtype: torch.dtype
    ) -> Config | None:
        """Returns the output's config.json, if it has one. `config` is the source's, without quantization settings."""

    @abstractmethod
    def check_runtimes(self, model: ModelInfo, tensors: Sequence[TensorPlan]) -> dict[str, RuntimeSupport]:
        """Returns an entry for each of `RUNTIMES`."""
