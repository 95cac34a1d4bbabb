"""Calls `from_pretrained` without changing state that other threads can observe.

While transformers constructs a model, it sets torch's default dtype and disables weight tying for the whole process.
Here the default dtype changes for the calling thread only. Tying stays enabled, since loading ties the weights again.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, get_default_dtype, set_default_dtype
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_PROCESS_WIDE_CONTEXTS = ("local_torch_dtype", "no_tie_weights", "meta_device_safe_creation_ops")
# Set only in the thread that is inside `from_pretrained`.
_MODEL_DTYPE: ContextVar[torch.dtype | None] = ContextVar("model_dtype", default=None)


def call_from_pretrained(model_class: Any, dtype: torch.dtype, **options: Any) -> tuple[Any, dict[str, Any]]:
    """Returns the model and transformers' loading info. Calls must not overlap, since each installs wrappers."""
    token = _MODEL_DTYPE.set(dtype)
    try:
        with _hide_progress_bars():
            subclass = _build_subclass(model_class, dtype)
            model, loading_info = subclass.from_pretrained(None, dtype=dtype, output_loading_info=True, **options)
    finally:
        _MODEL_DTYPE.reset(token)
    model.__class__ = model_class
    return model, loading_info


def _build_subclass(model_class: Any, dtype: torch.dtype) -> Any:
    def get_init_context(*arguments: Any, **options: Any) -> list[Any]:
        contexts = model_class.get_init_context(*arguments, **options)
        return [
            *(context for context in contexts if _get_context_name(context) not in _PROCESS_WIDE_CONTEXTS),
            patch("torch.get_default_dtype", lambda: _MODEL_DTYPE.get() or get_default_dtype()),
            # A submodel's constructor would "restore" the process's default to the dtype that the line above reports.
            patch(
                "torch.set_default_dtype", lambda default: None if _MODEL_DTYPE.get() else set_default_dtype(default)
            ),
            _DefaultDtypeMode(dtype),
        ]

    def initialize_model(model: Any, *arguments: Any, **options: Any) -> None:
        model_class.__init__(model, *arguments, **options)
        # `torch.Tensor(size)` bypasses function modes, including the one that puts all other tensors on `meta`.
        for tensor in model.state_dict(keep_vars=True).values():
            if tensor.is_cpu and tensor.dtype == get_default_dtype():
                tensor.data = tensor.data.to(dtype)

    # transformers looks up a class's features by its name and module.
    members = {"__module__": model_class.__module__, "__init__": initialize_model, "get_init_context": get_init_context}
    return type(model_class.__name__, (model_class,), members)


def _get_context_name(context: Any) -> str | None:
    return context.func.__name__ if hasattr(context, "func") else None


class _DefaultDtypeMode(TorchFunctionMode):
    """Converts to `dtype` each result that has the process's default dtype because no argument determines one."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def __torch_function__(self, function: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **options or {})
        if not isinstance(result, Tensor) or result.dtype != get_default_dtype() or function is Tensor.float:
            return result
        return result if any(map(_is_dtype_source, tree_leaves((arguments, options)))) else result.to(self._dtype)


def _is_dtype_source(argument: object) -> bool:
    if isinstance(argument, Tensor):
        return argument.is_floating_point() or argument.is_complex()
    return isinstance(argument, torch.dtype | np.ndarray)


@contextmanager
def _hide_progress_bars() -> Iterator[None]:
    """Disables transformers' progress bars in the calling thread, because they would overwrite the job's."""
    from transformers.utils.logging import set_tqdm_hook

    def create_bar(factory: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if _MODEL_DTYPE.get():
            return factory(*arguments, **options | {"disable": True})
        return previous_hook(factory, arguments, options) if previous_hook else factory(*arguments, **options)

    previous_hook = set_tqdm_hook(create_bar)
    try:
        yield
    finally:
        set_tqdm_hook(previous_hook)
