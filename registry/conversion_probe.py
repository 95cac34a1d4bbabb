"""Tests a device's hardware float conversions, because version numbers do not show whether they round correctly."""

import numpy as np
import torch
from torch import Tensor

from quantmill.backends.buffers import QuantizedBuffers
from quantmill.backends.constants import VECTOR_WIDTH
from quantmill.backends.device_properties import DeviceProperties
from quantmill.backends.gpu.runner import CONVERSION_MIN_SM
from quantmill.backends.kernel import QuantizationKernel
from quantmill.backends.problem import get_problem
from quantmill.backends.reference.kernel import ReferenceKernel
from quantmill.formats.scheme import Scheme
from quantmill.formats.values import VALUES
from quantmill.registry.comparison import find_mismatch
from quantmill.registry.edge_case_inputs import compute_midpoints
from quantmill.registry.self_check import quantize_to_buffers


def probe_conversion(
    kernel: QuantizationKernel, conversion: str, device: torch.device, properties: DeviceProperties
) -> str | None:
    """Returns an error message if `kernel` does not round float32 to `conversion` correctly, otherwise None."""
    if properties.compute_capability < CONVERSION_MIN_SM[conversion]:
        return f"{properties.architecture} has no {conversion} conversion"
    convert = _convert_to_bf16 if conversion == "bf16" else _convert_to_codes
    try:
        expected = convert(ReferenceKernel(), conversion, torch.device("cpu"))
        mismatch = find_mismatch(convert(kernel, conversion, device), expected)
    except Exception as error:
        return f"the {conversion} conversion does not run: {type(error).__name__}: {str(error).strip()[:300]}"
    return f"the {conversion} conversion is incorrect: {mismatch}" if mismatch else None


def _add_adjacent_floats(ties: np.ndarray[tuple[int, ...], np.dtype[np.float32]]) -> Tensor:
    values = np.concatenate([np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf)])
    return torch.from_numpy(np.pad(values, (0, -len(values) % VECTOR_WIDTH)))


def _convert_to_codes(kernel: QuantizationKernel, value: str, device: torch.device) -> Tensor:
    """Quantizes every rounding tie of the value type, both zeros, and out-of-range values."""
    ties = np.array([*compute_midpoints(VALUES[value]), 0.0, -0.0, 1e30, -1e30], np.float32)
    x = _add_adjacent_floats(ties).to(device)
    problem = get_problem(Scheme(value, (VECTOR_WIDTH,), store="native"), x.shape, x.dtype)
    return quantize_to_buffers(kernel, problem, x, x.new_ones(problem.geometry.scales_shape)).data


def _convert_to_bf16(kernel: QuantizationKernel, _: str, device: torch.device) -> Tensor:
    """Dequantizes the code 1, which yields its scale rounded to bfloat16. The scales include subnormal ties."""
    ties = (np.arange(0, 0x7F80, 37, dtype=np.uint32) << 16 | 0x8000).view(np.float32)
    scales = _add_adjacent_floats(np.concatenate([ties, -ties])).to(device)
    problem = get_problem(Scheme("q8s", (VECTOR_WIDTH,), store="native"), (len(scales) * VECTOR_WIDTH,), torch.bfloat16)
    out = scales.new_empty(problem.shape, dtype=torch.bfloat16)
    kernel.dequantize(problem, QuantizedBuffers(scales.new_ones(problem.shape, dtype=torch.uint8), scales), out)
    return out
