"""QuantizedLinear: a linear layer whose weight stays packed. Pickles store this module's path, so it must not move."""

import inspect
import operator
from typing import Any

import torch
from torch import Tensor, nn

from quantmill.backends.buffers import QuantizedBuffers
from quantmill.backends.dtypes import get_dtype_name, view_as_integers
from quantmill.formats.errors import TensorError
from quantmill.formats.scheme import Scheme
from quantmill.ops.inputs import to_tensor
from quantmill.ops.linear import is_traced, linear, run_linear_operator
from quantmill.ops.quantization import quantize
from quantmill.ops.tensor import QuantizedTensor

# The state_dict entry that describes the raw buffers. Under this key, a loader that expects an unquantized layer
# fails on the shape. Under any other, it would leave that layer's weight random.
_DESCRIPTION_KEY = "weight"


class QuantizedLinear(nn.Module):
    """Works under torch.compile and in CUDA graphs. Gradients reach the input and the bias; the weight is frozen.

    Its buffers have integer dtypes, so that casts such as `model.half()` cannot round the scales.
    """

    data: Tensor
    scales: Tensor
    global_scale: Tensor | None
    bias: nn.Parameter | None

    def __init__(self, weight: QuantizedTensor, bias: Tensor | None = None, backend: str | None = None) -> None:
        super().__init__()
        if not isinstance(weight, QuantizedTensor) or len(weight.shape) != 2:
            raise TensorError(
                f"weight must be a QuantizedTensor of shape [out_features, in_features], not {weight!r:.80}"
            )
        weight = weight.contiguous()
        self._source_dtype = weight.dtype
        (self.out_features, self.in_features), self.scheme, self.backend = weight.shape, str(weight.scheme), backend
        for name, buffer in weight.buffers.map_tensors(view_as_integers)._asdict().items():
            self.register_buffer(name, buffer)
        self._reserve_description_buffer()
        frozen_bias = None if bias is None else nn.Parameter(to_tensor(bias, "bias"), requires_grad=False)
        self.register_parameter("bias", bias if isinstance(bias, nn.Parameter) else frozen_bias)
        self.register_state_dict_post_hook(_note_scheme)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(_refuse_other_scheme)  # type: ignore[no-untyped-call]
        self._update_weight()

    @classmethod
    def from_linear(cls, layer: nn.Linear, scheme: Scheme | str, **options: Any) -> "QuantizedLinear":
        """Quantizes the weight of `layer`. `options` are passed to `quantize`."""
        return cls(quantize(layer.weight, scheme, **options), layer.bias)

    @property
    def weight(self) -> QuantizedTensor:
        if not all(map(operator.is_, self._buffers.values(), self._cached_buffers)):
            self._update_weight()
        return self._weight

    def forward(self, x: Tensor) -> Tensor:
        if is_traced():
            shape = [self.out_features, self.in_features]
            result: Tensor = run_linear_operator(
                x, self.data, self.scales, self.global_scale, self.bias, shape, self.scheme, self.backend
            )
            return result
        return linear(x, self.weight, self._parameters["bias"], self.backend)

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, {self.scheme}, bias={self.bias is not None}"

    def __setattr__(self, name: str, value: Any) -> None:
        # torch would assign to the buffer of that name, and bypass the read-only property.
        if name == _DESCRIPTION_KEY:
            raise AttributeError("the weight of a QuantizedLinear is read-only; create a new layer")
        super().__setattr__(name, value)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """Refreshes the cached weight, so that the old buffers are freed immediately after a move."""
        result = super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._update_weight()
        return result

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        # torch may swap a buffer's storage and keep its identity.
        self._update_weight()

    def __getstate__(self) -> dict[str, Any]:
        """Omits the cached views: pickle would copy them, and torch.save rejects one storage with two dtypes."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name not in ("_weight", "_cached_buffers")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle of release 0.1.0 includes the cached buffers, under another name.
        state.pop("_made_from", None)
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        # A pickle of release 0.1.0 has the dtype only in its copy of the weight.
        if "_weight" in state:
            self._source_dtype = state["_weight"].dtype
        self._reserve_description_buffer()
        self._update_weight()

    def _reserve_description_buffer(self) -> None:
        """`functional_call` swaps each entry of a state into the layer, and needs a buffer for the description.

        It is None outside such a call, so torch neither lists nor moves it.
        """
        self._buffers[_DESCRIPTION_KEY] = None

    def _update_weight(self) -> None:
        """Caches a QuantizedTensor whose tensors are views of the current buffers."""
        if (description := self._buffers[_DESCRIPTION_KEY]) is not None:
            _check_description(self, "the layer", _decode_description("the layer", description))
        scheme, shape = Scheme.parse(self.scheme), (self.out_features, self.in_features)
        buffers = QuantizedBuffers._make(getattr(self, name) for name in QuantizedBuffers._fields)
        self._weight = QuantizedTensor.from_integer_buffers(buffers, shape, scheme, self._source_dtype)
        self._cached_buffers = tuple(self._buffers.values())


# Pickles store the names of the two hooks below, so they must not be renamed.
def _note_scheme(layer: QuantizedLinear, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    """Stores the description as a tensor, because `dict(state)` and safetensors drop the state's metadata."""
    if _is_called_by_save_pretrained():
        raise TensorError(
            f"save_pretrained cannot save the QuantizedLinear {prefix.rstrip('.')!r}, which transformers cannot load; "
            "use torch.save, or write a model that transformers loads with quantize_checkpoint"
        )
    description = _describe_weight(layer).encode()
    state[prefix + _DESCRIPTION_KEY] = torch.frombuffer(bytearray(description), dtype=torch.uint8).clone()


def _refuse_other_scheme(
    layer: QuantizedLinear, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    """Runs before any buffer is overwritten. torch would copy another scheme's integers without an error."""
    label, expected = prefix.rstrip(".") or "the layer", _describe_weight(layer)
    description = state.pop(prefix + _DESCRIPTION_KEY, None)
    if description is None:
        # A state of release 0.1.0 has the scheme only in its metadata, if that was kept.
        actual = expected.replace(layer.scheme, metadata.get("scheme", layer.scheme))
    else:
        actual = _decode_description(label, description)
    _check_description(layer, label, actual)
    for name, buffer in layer.named_buffers(recurse=False):
        stored = state.get(prefix + name, buffer)
        if (stored.dtype, stored.shape) != (buffer.dtype, buffer.shape):
            raise TensorError(
                f"the state's {prefix}{name} is {get_dtype_name(stored.dtype)} {list(stored.shape)}, "
                f"but {expected} needs {get_dtype_name(buffer.dtype)} {list(buffer.shape)}"
            )


def _decode_description(label: str, description: object) -> str:
    if not isinstance(description, Tensor) or description.dtype != torch.uint8 or description.ndim != 1:
        raise TensorError(f"the state of {label} is not a QuantizedLinear's; quantize it with from_linear")
    return bytes(description.tolist()).decode(errors="replace")


def _check_description(layer: QuantizedLinear, label: str, actual: str) -> None:
    if actual != (expected := _describe_weight(layer)):
        raise TensorError(f"the state of {label} has the weight {actual}, but the layer expects {expected}")


def _describe_weight(layer: QuantizedLinear) -> str:
    return f"{layer.scheme} [{layer.out_features}, {layer.in_features}]"


def _is_called_by_save_pretrained() -> bool:
    """transformers has no hook for a layer to reject saving, so this finds the caller of the outermost `state_dict`."""
    frame = inspect.currentframe()
    while frame and (frame.f_globals is globals() or frame.f_code.co_name == "state_dict"):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_qualname == "PreTrainedModel.save_pretrained"
