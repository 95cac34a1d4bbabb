"""Generates the test cases of the parity check."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor

from quantmill.backends.dtypes import FLOAT_TYPES, get_dtype_name
from quantmill.backends.problem import QuantizationProblem, get_problem
from quantmill.formats.errors import QuantmillError, TensorError, add_tensor_name_to_errors
from quantmill.formats.geometry import Shape
from quantmill.formats.presets import PRESETS
from quantmill.formats.scheme import Scheme
from quantmill.ops.files.safetensors_header import is_shape
from quantmill.ops.inputs import is_quantizable, to_float_tensor, to_tensor
from quantmill.ops.tensor import QuantizedTensor
from quantmill.registry.edge_case_inputs import INPUT_GENERATORS, generate_input

SkippedCases = list[dict[str, str]]

# With the presets, these cover every value type, scale type, store and kind of block.
DEFAULT_SCHEMES = (
    *PRESETS,
    "q8f,block=tensor",
    "q4s,block=32,scale=f16,packed_dim=1",
    "q2f,block=64,scale=ue4m3",
    "q2s,block=-1x1,scale=f16,two_level=true",
    "e5m2,block=2x3x5",
)
# Complete blocks, a ragged batch and an empty tensor. `_get_default_shapes` adds partial blocks on both axes.
_SHAPES = ((3, 256), (3, 5, 37), (2, 3, 0))


def _copy_transposed(x: Tensor) -> Tensor:
    return x.transpose(0, -1).contiguous().transpose(0, -1)


def _copy_misaligned(x: Tensor) -> Tensor:
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


# Expanding repeats the first slice and so changes the values, which is why the reference's input gets the layout too.
MEMORY_LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "row-major": lambda x: x,
    "transposed": _copy_transposed,
    "misaligned": _copy_misaligned,
    "expanded": lambda x: x[:1].expand(x.shape),
}


@dataclass(frozen=True)
class ParityCase:
    problem: QuantizationProblem
    # A key of INPUT_GENERATORS, or the name of the caller's tensor.
    name: str
    seed: int = 0
    memory_layout: str = "row-major"
    tensor: Tensor | None = None

    def build_input(self, device: torch.device) -> Tensor:
        x = generate_input(self.name, self.problem, self.seed) if self.tensor is None else self.tensor
        return MEMORY_LAYOUTS[self.memory_layout](x.to(device))

    def __str__(self) -> str:
        problem = self.problem
        return (
            f"{problem.scheme} {get_dtype_name(problem.dtype)} {list(problem.shape)} {self.name}, {self.memory_layout}"
        )


def generate_cases(
    schemes: list[Scheme], dtypes: list[torch.dtype], shapes: Iterable[Sequence[int]] | None, seed: int
) -> tuple[list[ParityCase], SkippedCases]:
    """Each shape gets every kind of input in row-major layout, and ties in one other layout, chosen round-robin."""
    cases: list[ParityCase] = []
    skipped: SkippedCases = []
    requested_shapes = None if shapes is None else [_parse_shape(shape) for shape in shapes]
    for scheme, dtype in product(schemes, dtypes):
        for shape in _get_default_shapes(scheme) if requested_shapes is None else requested_shapes:
            problem = _get_problem_or_skip(scheme, shape, dtype, str(list(shape)), skipped)
            if problem and problem.element_count:
                _, *other_layouts = MEMORY_LAYOUTS
                memory_layout = other_layouts[(sum(shape) + list(FLOAT_TYPES).index(dtype)) % len(other_layouts)]
                cases += [
                    *(ParityCase(problem, kind, seed) for kind in INPUT_GENERATORS),
                    ParityCase(problem, "ties", seed, memory_layout),
                ]
            elif problem:
                cases.append(ParityCase(problem, "zeros", seed))
    return cases, skipped


def build_tensor_cases(schemes: list[Scheme], tensors: Mapping[str, Any]) -> tuple[list[ParityCase], SkippedCases]:
    cases: list[ParityCase] = []
    skipped: SkippedCases = []
    for name, value in tensors.items():
        with add_tensor_name_to_errors(name):
            tensor = to_tensor(value.data if isinstance(value, QuantizedTensor) else value, "the value")
        if not is_quantizable(tensor.dtype):
            skipped.append({"case": name, "reason": f"{get_dtype_name(tensor.dtype)} is not quantized"})
            continue
        x = to_float_tensor(tensor)
        problems = [_get_problem_or_skip(scheme, x.shape, x.dtype, name, skipped) for scheme in schemes]
        cases += [ParityCase(problem, name, tensor=x) for problem in problems if problem]
    return cases, skipped


def _get_default_shapes(scheme: Scheme) -> list[Shape]:
    """Returns the default shapes, padded with leading axes to the rank that `scheme` needs."""
    rank = max(len(scheme.block or ()), scheme.packed_dim + 1)
    block_rows = (1, 1, *(scheme.block or ()))[-2]
    return [(1,) * (rank - len(shape)) + shape for shape in (*_SHAPES, (min(max(block_rows, 3), 256) + 2, 144))]


def _get_problem_or_skip(
    scheme: Scheme, shape: Sequence[int], dtype: torch.dtype, label: str, skipped: SkippedCases
) -> QuantizationProblem | None:
    try:
        return get_problem(scheme, tuple(shape), dtype)
    except QuantmillError as error:
        skipped.append({"case": f"{scheme} {get_dtype_name(dtype)} {label}", "reason": str(error)})
        return None


def _parse_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(shape, Sequence) or not is_shape(list(shape)):
        raise TensorError(f"shapes must be a list of shapes, such as [[64, 128]], but contains {shape!r}")
    return tuple(shape)
