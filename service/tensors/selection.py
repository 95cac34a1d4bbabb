"""Selects the tensors of a body to quantize, with the planner that `quantmill quantize` uses for a single file."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from torch import Tensor

from quantmill.checkpoint.planning.options import QuantizeOptions
from quantmill.checkpoint.planning.planner import build_plan
from quantmill.checkpoint.sources.source import Source
from quantmill.checkpoint.storage.chunking import get_full_region
from quantmill.checkpoint.storage.stored_tensors import StoredQuantizedTensor, StoredTensor, StoredTensors
from quantmill.checkpoint.streaming.task_context import compute_finite_amax
from quantmill.formats.errors import TensorError
from quantmill.ops.files.native_file import Tensors
from quantmill.ops.files.native_format import QuantizedSpec
from quantmill.ops.files.safetensors_header import TensorSpec
from quantmill.ops.inputs import is_quantizable
from quantmill.ops.name_patterns import matches_pattern
from quantmill.ops.quantization import dequantize

Specs = dict[str, TensorSpec | QuantizedSpec]
_SpecEntries = tuple[tuple[str, TensorSpec | QuantizedSpec], ...]
# The planner matches names against regular expressions, and caches them.
_MAX_NAME_LENGTH = 1024
_MAX_CACHED_TENSORS = 32
# The planner reads no tensor data.
_NO_FILE = Path()


@dataclass(frozen=True)
class TensorSelection:
    # The tensors after FP8 weights are joined to their scales and dequantized.
    specs: Specs
    # Maps the name of each kept tensor to the reason for keeping it.
    kept: dict[str, str]
    # The kept tensors that must be finite.
    checked_names: list[str]
    # The `offset` of each buffer is its index in `body_tensor_names`.
    fp8_weights: dict[str, StoredQuantizedTensor]
    body_tensor_names: list[str]

    @property
    def allocated_bytes(self) -> int:
        """The bytes that `prepare_tensors` allocates. Its finiteness check converts float64 to float32."""
        float64_bytes = [
            self._get_byte_count(name) for name in self.checked_names if self.specs[name].dtype.itemsize == 8
        ]
        return sum(map(self._get_byte_count, self.fp8_weights)) + max(float64_bytes, default=0) // 2

    @property
    def checked_bytes(self) -> int:
        return sum(map(self._get_byte_count, self.checked_names))

    @property
    def kernel_key(self) -> Hashable:
        """Equal for selections whose `prepare_tensors` runs the same kernels on the same shapes."""
        return *(self.specs[name] for name in self.checked_names), *(
            weight.spec for weight in self.fp8_weights.values()
        )

    def prepare_tensors(self, body_tensors: Tensors) -> Tensors:
        """Returns the tensors that `specs` describes."""
        tensors = {name: body_tensors[name] for name in self.specs}
        for name, weight in self.fp8_weights.items():
            buffers = {}
            for buffer_name, stored in weight.buffers.items():
                buffer = _get_tensor(body_tensors, self.body_tensor_names[stored.offset])
                buffers[buffer_name] = buffer.view(stored.dtype).reshape(stored.shape)
            tensors[name] = dequantize(weight.decode_buffers(buffers, weight.shape, weight.dtype))
        for name in self.checked_names:
            compute_finite_amax(name, _get_tensor(tensors, name), get_full_region(self.specs[name].shape))
        return tensors

    def _get_byte_count(self, name: str) -> int:
        return TensorSpec(self.specs[name].dtype, self.specs[name].shape).nbytes


def select_tensors(specs: Specs, keep: tuple[str, ...], include: tuple[str, ...]) -> TensorSelection:
    """Raises for a body that is already quantized. `keep` takes precedence over `include`."""
    compute_selection = _compute_selection_cached if len(specs) <= _MAX_CACHED_TENSORS else _compute_selection
    return compute_selection(tuple(specs.items()), keep, include)


def _compute_selection(entries: _SpecEntries, keep: tuple[str, ...], include: tuple[str, ...]) -> TensorSelection:
    specs: Specs = {}
    kept, checked_names, fp8_weights = {}, [], {}
    stored_tensors: StoredTensors = {}
    for index, (name, spec) in enumerate(entries):
        if len(name) > _MAX_NAME_LENGTH:
            raise TensorError(f"the tensor name {name[:64]!r}... is longer than {_MAX_NAME_LENGTH} characters")
        if isinstance(spec, TensorSpec):
            stored_tensors[name] = StoredTensor(spec.dtype, spec.shape, _NO_FILE, index)
        elif pattern := _find_pattern(name, keep):
            specs[name], kept[name] = spec, f"matches {pattern}"
        else:
            raise TensorError(f"tensor {name!r}: it is already quantized; dequantize it first, or match it with `keep`")
    # In the native format, the scheme does not change which tensors are kept. int8 fits every shape.
    options = QuantizeOptions(scheme="int8", method="absmax", keep=keep, device="cpu")
    # The plan's errors, such as an unmatched pattern, are ignored: a body may be any part of a model.
    plan = build_plan(Source("the body", _NO_FILE, None, stored_tensors, {}, [], {}), options)
    for tensor_plan in plan.tensors:
        name, source = tensor_plan.name, tensor_plan.source
        specs[name] = TensorSpec(source.dtype, source.shape)
        if isinstance(source, StoredQuantizedTensor):
            fp8_weights[name] = source
        is_float = is_quantizable(source.dtype)
        is_included = is_float and source.shape and _find_pattern(name, include) and not _find_pattern(name, keep)
        if name not in plan.quantized and not is_included:
            kept[name] = tensor_plan.note
            if is_float and tensor_plan.must_be_finite:
                checked_names.append(name)
    return TensorSelection(specs, kept, checked_names, fp8_weights, [name for name, _ in entries])


# Planning takes longer than quantizing a small tensor.
_compute_selection_cached = lru_cache(maxsize=256)(_compute_selection)


def _find_pattern(name: str, patterns: Iterable[str]) -> str | None:
    return next((pattern for pattern in patterns if matches_pattern(name, pattern)), None)


def _get_tensor(tensors: Tensors, name: str) -> Tensor:
    tensor = tensors[name]
    assert isinstance(tensor, Tensor)
    return tensor
