"""QuantizedTensor: packed codes, their scales, and the metadata needed to dequantize them."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from quantmill.backends.buffers import QuantizedBuffers
from quantmill.backends.dtypes import get_dtype_name, to_numpy
from quantmill.backends.layout import get_layout
from quantmill.backends.memory import allocate_tensor
from quantmill.backends.problem import QuantizationProblem, get_problem
from quantmill.backends.reference.codes import unpack_codes
from quantmill.formats.errors import TensorError
from quantmill.formats.geometry import Shape
from quantmill.formats.scheme import Scheme
from quantmill.ops.inputs import parse_device, parse_float_dtype, to_tensor
from quantmill.registry.selection import select_kernel


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class QuantizedTensor:
    """The constructor validates the buffers' shapes and dtypes, so that no kernel accesses memory out of bounds."""

    data: Tensor
    scales: Tensor
    global_scale: Tensor | None = None
    shape: Shape
    scheme: Scheme
    # The source tensor's dtype, which is the default output dtype of `dequantize`.
    dtype: torch.dtype

    def __post_init__(self) -> None:
        fields = vars(self)
        for name in QuantizedBuffers._fields:
            if fields[name] is not None or name not in QuantizedBuffers._field_defaults:
                fields[name] = to_tensor(fields[name], name)
        fields.update(
            shape=_parse_shape(self.shape), scheme=Scheme.parse(self.scheme), dtype=parse_float_dtype(self.dtype)
        )
        self.validate_buffers(get_problem(self.scheme, self.shape, self.dtype))

    @classmethod
    def from_problem(cls, problem: QuantizationProblem, data: Tensor, scales: Tensor) -> "QuantizedTensor":
        """Skips validation, for buffers that were just allocated for `problem`."""
        self, scheme = object.__new__(cls), problem.scheme
        fields = self.__dict__
        global_scale = data.new_empty((), dtype=torch.float32) if scheme.two_level else None
        # `tuple.__new__` skips the named tuple's Python-level constructor, which would add 2% to a small call.
        buffers = fields["buffers"] = tuple.__new__(QuantizedBuffers, (data, scales, global_scale))
        fields["data"], fields["scales"], fields["global_scale"] = buffers
        fields["shape"], fields["scheme"], fields["dtype"] = problem.torch_size, scheme, problem.dtype
        return self

    @classmethod
    def from_integer_buffers(
        cls, buffers: QuantizedBuffers, shape: Shape, scheme: Scheme, dtype: torch.dtype
    ) -> "QuantizedTensor":
        """Reinterprets the float buffers, which may be integer views, as the dtypes that `scheme` defines."""
        fields = buffers.to_dict()
        for name, _, buffer_dtype in get_problem(scheme, shape, dtype).buffer_specs:
            if buffer_dtype.is_floating_point and name in fields:
                fields[name] = fields[name].view(buffer_dtype)
        return cls(**fields, shape=shape, scheme=scheme, dtype=dtype)

    @cached_property
    def buffers(self) -> QuantizedBuffers:
        return QuantizedBuffers._make(getattr(self, name) for name in QuantizedBuffers._fields)

    def map_buffers(self, function: Callable[[Tensor], Tensor]) -> "QuantizedTensor":
        """Returns a tensor with the same metadata, whose buffers are the results of `function`."""
        return replace(self, **self.buffers.map_tensors(function)._asdict())

    def validate_buffers(self, problem: QuantizationProblem) -> None:
        """Runs again before each launch, because a tensor can be resized in place."""
        if (self.global_scale is None) == self.scheme.two_level:
            raise TensorError(f"{self.scheme} {'needs a' if self.scheme.two_level else 'has no'} global_scale")
        data = self.data
        for name, shape, dtype in problem.buffer_specs:
            buffer = getattr(self, name)
            if buffer.shape != shape or buffer.dtype != dtype:
                raise TensorError(
                    f"{name} is {get_dtype_name(buffer.dtype)} {list(buffer.shape)}, but {self.scheme} over the shape "
                    f"{list(self.shape)} needs {get_dtype_name(dtype)} {list(shape)}"
                )
            if buffer is not data and buffer.device != data.device:
                raise TensorError(f"{name} is on {buffer.device}, but data is on {data.device}; use one device")

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers if buffer is not None)

    def codes(self) -> Tensor:
        """Returns each code's raw bits, as uint8 in the logical shape."""
        axis = len(self.shape) - 1 - self.scheme.packed_dim
        codes = unpack_codes(to_numpy(self.data), self.scheme, axis, self.shape[axis])
        return torch.from_numpy(codes).contiguous().to(self.device)

    def permute(self, *order: int | Sequence[int]) -> "QuantizedTensor":
        """Returns a view. The block extents and the packed axis are permuted with the shape."""
        requested_axes = order[0] if len(order) == 1 and isinstance(order[0], Sequence) else order
        axes = tuple(map(self._normalize_axis, requested_axes))
        if sorted(axes) != list(range(len(self.shape))):
            raise TensorError(f"permute needs each of the {len(self.shape)} axes once; got {list(requested_axes)}")
        permuted = get_problem(self.scheme, self.shape, self.dtype).permute_axes(axes)
        data, scales = self.data.permute(axes), self.scales.permute(axes)
        return replace(self, data=data, scales=scales, shape=permuted.shape, scheme=permuted.scheme)

    def transpose(self, first: int, second: int) -> "QuantizedTensor":
        """Returns a view with the axes `first` and `second` swapped."""
        order = list(range(len(self.shape)))
        first, second = self._normalize_axis(first), self._normalize_axis(second)
        order[first], order[second] = second, first
        return self.permute(order)

    def is_contiguous(self) -> bool:
        return not self.scheme.packed_dim and self.data.is_contiguous() and self.scales.is_contiguous()

    def contiguous(self, backend: str | None = None) -> "QuantizedTensor":
        """Returns the same codes and scales, row-major and packed along the last axis. Nothing is requantized."""
        if self.is_contiguous():
            return self
        problem = get_problem(self.scheme, self.shape, self.dtype)
        self.validate_buffers(problem)
        layout = get_layout(problem, None, self.buffers)
        kernel = select_kernel("repack", self.scheme, self.device, torch.float32, layout, backend)
        data = allocate_tensor(problem.repack_problem.geometry.data_shape, problem.data_dtype, self.device)
        scales = allocate_tensor(self.scales.shape, problem.scales_dtype, self.device)
        if data.numel():
            kernel.repack_codes(problem, self.data, data)
        if scales.numel():
            kernel.copy_tensor(self.scales, scales)
        return replace(self, data=data, scales=scales, scheme=replace(self.scheme, packed_dim=0))

    def to(self, device: torch.device | str) -> "QuantizedTensor":
        device = parse_device(device)
        return self.map_buffers(lambda buffer: buffer.to(device))

    def __getstate__(self) -> dict[str, Any]:
        """Omits the cached `buffers`, so that pickles contain only the dataclass fields."""
        return {name: value for name, value in vars(self).items() if name != "buffers"}

    def __repr__(self) -> str:
        return f"QuantizedTensor({list(self.shape)}, '{self.scheme}', {get_dtype_name(self.dtype)}, {self.device})"

    def _normalize_axis(self, axis: object) -> int:
        if not isinstance(axis, Integral) or not -len(self.shape) <= int(axis) < len(self.shape):
            raise TensorError(f"a tensor of the shape {list(self.shape)} has no axis {axis!r}")
        return int(axis) % len(self.shape)


def _parse_shape(shape: Shape) -> Shape:
    try:
        sizes = [operator.index(size) for size in shape]
    except TypeError:
        sizes = [-1]
    if not all(0 <= size < 2**63 for size in sizes):
        raise TensorError(f"shape must be a sequence of non-negative integers, got {shape!r}")
    return torch.Size(sizes)
