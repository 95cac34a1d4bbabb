"""QuantizedBuffers: the tensors that together store one quantized tensor."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class QuantizedBuffers(NamedTuple):
    """The field names are public: they are QuantizedTensor's attributes and QuantizedLinear's `state_dict` keys."""

    data: Tensor
    scales: Tensor
    # A 0-d float32 tensor, or None for a single-level scheme.
    global_scale: Tensor | None = None

    def to_dict(self) -> dict[str, Tensor]:
        """Returns the buffers that are not None, by field name."""
        return {name: buffer for name, buffer in zip(self._fields, self, strict=True) if buffer is not None}

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "QuantizedBuffers":
        """Applies `function` to each buffer that is not None, in field order."""
        return QuantizedBuffers._make(None if buffer is None else function(buffer) for buffer in self)

    def read_global_scale(self) -> float:
        """Returns 1.0 for a single-level scheme. Synchronizes with the device otherwise."""
        return 1.0 if self.global_scale is None else self.global_scale.item()
