"""Seeded edge-case inputs for kernel checks. Random float32 data exposes almost no rounding bugs."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from quantmill.backends.dtypes import FLOAT_TYPES, from_numpy, get_dtype_name, get_numpy_dtype
from quantmill.backends.problem import QuantizationProblem
from quantmill.backends.reference.codes import decode_codes
from quantmill.backends.reference.scales import compute_block_amax, expand_to_elements
from quantmill.formats.values import ValueType

Values = NDArray[np.float64]


def generate_input(kind: str, problem: QuantizationProblem, seed: int) -> Tensor:
    rng = np.random.default_rng(seed)
    values = INPUT_GENERATORS[kind](problem, rng) if problem.element_count else np.zeros(problem.shape)
    with np.errstate(all="ignore"):
        x = values.astype(np.float32).astype(get_numpy_dtype(get_dtype_name(problem.dtype)))
    if kind == "ties" and problem.element_count:
        # Half of the elements move to an adjacent float. Each block's amax is unchanged, and so is its scale.
        block_amax = compute_block_amax(np.abs(x.astype(np.float32)), problem.geometry.extents)
        movable = np.abs(x.astype(np.float32)) < expand_to_elements(block_amax, problem.geometry.extents, problem.shape)
        bits = x.view(f"i{x.itemsize}")
        bits += rng.choice([-1, 0, 0, 1], x.shape).astype(bits.dtype) * movable
    return from_numpy(x)


def generate_activations(token_count: int, problem: QuantizationProblem, seed: int) -> tuple[Tensor, Tensor]:
    """Returns activations, of which 1% are outliers of 100 times the magnitude, and a bias for `problem`'s weight."""
    rng, (out_features, in_features) = np.random.default_rng(seed), problem.shape
    x = rng.normal(size=(token_count, in_features)) * np.where(rng.random((token_count, in_features)) < 0.01, 1.0, 0.01)
    return torch.from_numpy(x).to(problem.dtype), torch.from_numpy(rng.normal(0, 0.001, out_features)).to(problem.dtype)


def generate_importance(problem: QuantizationProblem, seed: int) -> Tensor:
    """Returns column importances that span many orders of magnitude and include zeros."""
    rng, cols = np.random.default_rng(seed), problem.shape[-1]
    return torch.from_numpy(rng.lognormal(0, 2, cols) * (rng.random(cols) > 0.1)).float()


def compute_midpoints(value_type: ValueType) -> Values:
    grid = decode_codes(np.arange(2**value_type.bits, dtype=np.uint8), value_type).astype(np.float64)
    grid = np.unique(grid[(grid >= value_type.quant_min) & (grid <= value_type.quant_max)])
    return (grid[1:] + grid[:-1]) / 2


def _generate_ties(problem: QuantizationProblem, rng: np.random.Generator) -> Values:
    """Each block's amax yields an exactly representable scale, and its other elements are midpoints between codes."""
    value_type, geometry = problem.scheme.value_type, problem.geometry
    scales = rng.choice([0.25, 0.5, 0.75, 1.0, 1.25, 1.5], geometry.scales_shape)
    # With two_level=true, this amax makes the global scale a power of two.
    max_scale = problem.scheme.scale_type.max_value
    scales.flat[0] = max_scale / 2 ** math.floor(math.log2(max_scale))
    quotients = rng.choice(compute_midpoints(value_type), problem.shape)
    quotients[tuple(slice(None, None, extent) for extent in geometry.extents)] = value_type.half_range
    return quotients * expand_to_elements(scales.astype(np.float32), geometry.extents, problem.shape) / 2


def _generate_zeros(problem: QuantizationProblem, rng: np.random.Generator) -> Values:
    """Returns normally distributed weights with zeros of both signs, including all-zero blocks."""
    nonzero_blocks = (rng.random(problem.geometry.scales_shape) > 0.3).astype(np.float32)
    mask = expand_to_elements(nonzero_blocks, problem.geometry.extents, problem.shape)
    mask = mask * (rng.random(problem.shape) > 0.1)
    return rng.normal(0, 0.02, problem.shape) * mask


def _generate_subnormals(problem: QuantizationProblem, rng: np.random.Generator) -> Values:
    return _generate_wide_range(problem, rng, torch.finfo(problem.dtype).tiny * 2.0**10, 24)


def _generate_extremes(problem: QuantizationProblem, rng: np.random.Generator) -> Values:
    """Returns values across the full exponent range, up to the maximum that the dtype and the scale type allow."""
    scheme, max_value = problem.scheme, FLOAT_TYPES[problem.dtype].max_value
    if not scheme.two_level:
        max_value = min(max_value, scheme.scale_type.max_value * scheme.value_type.half_range * 0.99)
    values = _generate_wide_range(problem, rng, max_value, 30 if problem.dtype == torch.float16 else 250)
    values.flat[-1] = -max_value
    return values


def _generate_wide_range(
    problem: QuantizationProblem, rng: np.random.Generator, max_magnitude: float, exponent_range: int
) -> Values:
    block_shifts = rng.integers(0, exponent_range, problem.geometry.scales_shape).astype(np.float32)
    shifts = expand_to_elements(block_shifts, problem.geometry.extents, problem.shape).astype(np.float64)
    shifts += rng.integers(0, 20, problem.shape) // 4 * 4
    return rng.uniform(-max_magnitude, max_magnitude, problem.shape) * 0.5**shifts


INPUT_GENERATORS: dict[str, Callable[[QuantizationProblem, np.random.Generator], Values]] = {
    "ties": _generate_ties,
    "zeros": _generate_zeros,
    "subnormals": _generate_subnormals,
    "extremes": _generate_extremes,
}
