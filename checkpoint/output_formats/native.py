"""quantmill's own format, which supports every scheme and layer."""

from collections.abc import Sequence

import torch

from quantmill.checkpoint.architectures.model_config import Config
from quantmill.checkpoint.output_formats.base import RUNTIMES, OutputFormat
from quantmill.checkpoint.output_formats.safetensors_container import SafetensorsContainer
from quantmill.checkpoint.plan import Container, ModelInfo, RuntimeSupport, TensorPlan
from quantmill.checkpoint.storage.model_directory import NATIVE_WEIGHTS_FILE
from quantmill.checkpoint.storage.tensor_encodings import NATIVE


class NativeFormat(OutputFormat):
    name = "native"
    default_runtime = "quantmill"

    def create_container(self, has_config: bool) -> Container:
        return SafetensorsContainer(NATIVE, NATIVE_WEIGHTS_FILE, is_directory=has_config, has_native_metadata=True)

    def build_config(
        self, config: Config, model: ModelInfo, tensors: Sequence[TensorPlan], load_dtype: torch.dtype
    ) -> Config:
        return config | {"quantization_config": {"quant_method": "quantmill"}}

    def check_runtimes(self, model: ModelInfo, tensors: Sequence[TensorPlan]) -> dict[str, RuntimeSupport]:
        unsupported = RuntimeSupport(False, "by design", ["the native format is read by quantmill alone"])
        return dict.fromkeys(RUNTIMES, unsupported) | {"quantmill": RuntimeSupport(True, "by design", [])}
