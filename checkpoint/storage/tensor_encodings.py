"""How a file names and lays out the buffers of one quantized tensor. Sources and output formats both use these."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from quantmill.formats.scheme import Scheme
from quantmill.ops.files.native_format import QuantizedSpec, get_buffer_key
from quantmill.ops.files.safetensors_header import TensorSpec


@dataclass(frozen=True)
class TensorEncoding(ABC):
    """An encoding has no state, so all instances of one class are equal."""

    name: ClassVar[str]

    @abstractmethod
    def get_buffer_specs(self, name: str, spec: QuantizedSpec) -> dict[str, tuple[str, TensorSpec]]:
        """Maps each buffer (`data`, `scales`, ...) of the tensor `name` to its key, dtype and shape in the file."""

    @abstractmethod
    def convert_codes(self, data: Tensor, scheme: Scheme) -> None:
        """Converts packed codes in place between quantmill's representation and the file's. It is its own inverse."""

    @abstractmethod
    def convert_global_scale(self, global_scale: float) -> float:
        """Converts a global scale between quantmill's representation and the file's. It is its own inverse."""


class NativeEncoding(TensorEncoding):
    name = "native"

    def get_buffer_specs(self, name: str, spec: QuantizedSpec) -> dict[str, tuple[str, TensorSpec]]:
        return {field: (get_buffer_key(name, field), stored) for field, stored in spec.get_buffer_specs().items()}

    def convert_codes(self, data: Tensor, scheme: Scheme) -> None:
        """The file uses quantmill's representation."""

    def convert_global_scale(self, global_scale: float) -> float:
        return global_scale


class CompressedTensorsEncoding(TensorEncoding):
    name = "compressed-tensors"

    def get_buffer_specs(self, name: str, spec: QuantizedSpec) -> dict[str, tuple[str, TensorSpec]]:
        scheme, native = spec.scheme, spec.get_buffer_specs()
        scales_dtype = torch.uint8 if scheme.scale == "ue8m0" else native["scales"].dtype
        specs = {
            "data": (f"{name}_packed", native["data"]),
            "scales": (f"{name}_scale", TensorSpec(scales_dtype, native["scales"].shape if scheme.block else (1,))),
        }
        if scheme.value == "e4m3":
            specs["data"] = (name, TensorSpec(torch.float8_e4m3fn, spec.shape))
        if scheme.value_type.minifloat is None:
            specs["shape"] = (f"{name}_shape", TensorSpec(torch.int64, (len(spec.shape),)))
        if scheme.two_level:
            specs["global_scale"] = (f"{name}_global_scale", TensorSpec(torch.float32, (1,)))
        return specs

    def convert_codes(self, data: Tensor, scheme: Scheme) -> None:
        """Integer codes are offset binary, which is two's complement with the most significant bit flipped."""
        if scheme.value_type.minifloat is None:
            bits = scheme.value_type.bits
            codes = data.numpy().view(np.uint8)
            codes ^= sum(1 << sign_bit for sign_bit in range(bits - 1, 8, bits))

    def convert_global_scale(self, global_scale: float) -> float:
        """The file stores the reciprocal."""
        with np.errstate(all="ignore"):
            return float(np.float32(1) / np.float32(global_scale))


class UnpackedIntegerEncoding(CompressedTensorsEncoding):
    """The `int-quantized` form of compressed-tensors, with a signed byte for each code. It is never written."""

    name = "unpacked-integers"

    def get_buffer_specs(self, name: str, spec: QuantizedSpec) -> dict[str, tuple[str, TensorSpec]]:
        return {
            "data": (name, TensorSpec(torch.int8, spec.shape)),
            "scales": super().get_buffer_specs(name, spec)["scales"],
        }

    def convert_codes(self, data: Tensor, scheme: Scheme) -> None:
        """The file holds two's complement."""


NATIVE, COMPRESSED_TENSORS, UNPACKED_INTEGERS = NativeEncoding(), CompressedTensorsEncoding(), UnpackedIntegerEncoding()
