"""Weight quantization at memory speed, with the same bytes on every backend."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from quantmill.formats.errors import QuantmillError as QuantmillError
    from quantmill.formats.scheme import Scheme as Scheme
    from quantmill.ops.batches import quantize_tensors as quantize_tensors
    from quantmill.ops.files.native_file import load_file as load_file
    from quantmill.ops.files.native_file import save_file as save_file
    from quantmill.ops.linear import linear as linear
    from quantmill.ops.module import QuantizedLinear as QuantizedLinear
    from quantmill.ops.parity.runner import parity as parity
    from quantmill.ops.quantization import dequantize as dequantize
    from quantmill.ops.quantization import quantize as quantize
    from quantmill.ops.quantization import round_up as round_up
    from quantmill.ops.tensor import QuantizedTensor as QuantizedTensor
    from quantmill.registry.report import capabilities as capabilities

# Each public name is imported lazily, because importing torch takes seconds.
_MODULE_NAMES = {
    "QuantizedLinear": "quantmill.ops.module",
    "QuantizedTensor": "quantmill.ops.tensor",
    "QuantmillError": "quantmill.formats.errors",
    "Scheme": "quantmill.formats.scheme",
    "capabilities": "quantmill.registry.report",
    "dequantize": "quantmill.ops.quantization",
    "linear": "quantmill.ops.linear",
    "load_file": "quantmill.ops.files.native_file",
    "parity": "quantmill.ops.parity.runner",
    "quantize": "quantmill.ops.quantization",
    "quantize_tensors": "quantmill.ops.batches",
    "round_up": "quantmill.ops.quantization",
    "save_file": "quantmill.ops.files.native_file",
}
__all__ = list(_MODULE_NAMES)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(_MODULE_NAMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
