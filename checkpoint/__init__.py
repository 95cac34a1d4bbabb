"""Model-level operations. A job plans from the source's headers, streams each shard, and publishes the output."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from quantmill.checkpoint.dequantize import dequantize_checkpoint as dequantize_checkpoint
    from quantmill.checkpoint.evaluation import evaluate as evaluate
    from quantmill.checkpoint.inspection import inspect_checkpoint as inspect_checkpoint
    from quantmill.checkpoint.loading import load_model as load_model
    from quantmill.checkpoint.quantize import plan_checkpoint as plan_checkpoint
    from quantmill.checkpoint.quantize import quantize_checkpoint as quantize_checkpoint

# Imported lazily, so that `quantmill --help` can read the options without loading torch.
_MODULE_NAMES = {
    "dequantize_checkpoint": "quantmill.checkpoint.dequantize",
    "evaluate": "quantmill.checkpoint.evaluation",
    "inspect_checkpoint": "quantmill.checkpoint.inspection",
    "load_model": "quantmill.checkpoint.loading",
    "plan_checkpoint": "quantmill.checkpoint.quantize",
    "quantize_checkpoint": "quantmill.checkpoint.quantize",
}
__all__ = list(_MODULE_NAMES)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_NAMES[name]), name)


def __dir__() -> list[str]:
    return __all__
