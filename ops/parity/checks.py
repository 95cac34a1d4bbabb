"""Runs one parity case, and describes each mismatch."""

import operator
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from quantmill.backends.dtypes import get_dtype_name
from quantmill.backends.kernel import MAX_GEMV_TOKENS
from quantmill.formats.errors import add_tensor_name_to_errors
from quantmill.ops.linear import linear
from quantmill.ops.parity.cases import MEMORY_LAYOUTS, ParityCase
from quantmill.ops.quantization import dequantize, quantize
from quantmill.ops.tensor import QuantizedTensor
from quantmill.registry.comparison import check_matmul_tolerance, find_mismatch
from quantmill.registry.devices import CPU
from quantmill.registry.edge_case_inputs import generate_activations, generate_importance

Results = dict[str, Tensor]


@dataclass(frozen=True)
class ParityTarget:
    name: str
    device: torch.device
    emulated: bool

    def matches_device(self, required_device: str) -> bool:
        """Emulated kernels and the reference never match, because they do not exercise the device."""
        device_names = (str(self.device), self.device.type, "cpu" if self.device == CPU else "gpu")
        return not self.emulated and self.name != "reference" and required_device in device_names


_REFERENCE = ParityTarget("reference", CPU, emulated=False)


def find_case_mismatches(case: ParityCase, targets: list[ParityTarget]) -> Iterator[dict[str, Any]]:
    """Yields the mismatches of `case`. Every backend dequantizes each distinct quantized output."""
    x = case.build_input(CPU)
    with add_tensor_name_to_errors(case.name):
        expected = quantize(x, case.problem.scheme, backend=_REFERENCE.name)
    outputs = {"": expected}
    for target in targets:

        def run_quantize(target: ParityTarget = target) -> Results:
            q = quantize(case.build_input(target.device), expected.scheme, backend=target.name)
            outputs[f" of {target.name}'s output"] = q
            return _get_comparable_tensors(q)

        mismatches = list(_compare_results(case, x, target, run_quantize, _get_comparable_tensors(expected)))
        if not mismatches:
            del outputs[f" of {target.name}'s output"]
        yield from mismatches
    checks = [partial(_run_dequantize, case, label, q) for label, q in outputs.items()]
    if case.memory_layout != "row-major":
        checks += [partial(_run_with_precomputed_scales, case, expected), partial(_run_view_operations, expected)]
    if case.tensor is not None or case.name == "zeros" or case.memory_layout != "row-major":
        checks.append(partial(_run_search, case))
    for check in checks:
        expected_results = check(_REFERENCE)
        for target in targets:
            yield from _compare_results(case, x, target, partial(check, target), expected_results)
    if x.ndim == 2 and (case.tensor is not None or case.name == "zeros"):
        yield from _find_matmul_mismatches(case, expected, targets)


def _find_matmul_mismatches(
    case: ParityCase, q: QuantizedTensor, targets: list[ParityTarget]
) -> Iterator[dict[str, Any]]:
    """Checks `linear` with 1 token, 3 tokens, and more tokens than the gemv kernels support."""
    weights = dequantize(q, torch.float32, backend=_REFERENCE.name).double()
    for token_count, target in product((1, 3, MAX_GEMV_TOKENS + 1), targets):
        x, bias = generate_activations(token_count, case.problem, case.seed)
        try:
            actual = linear(x.to(target.device), q.to(target.device), bias.to(target.device), target.name)
            error_message = check_matmul_tolerance(actual, x.double() @ weights.T + bias.double())
        except Exception as error:
            error_message = f"{type(error).__name__}: {error}"
        if error_message:
            details = f"linear with {token_count} tokens: {error_message}"
            yield _describe_mismatch(case, target, part="linear", error=details)


def _describe_mismatch(case: ParityCase, target: ParityTarget, **details: Any) -> dict[str, Any]:
    context = {"backend": target.name, "device": str(target.device), "emulated": target.emulated, "case": str(case)}
    return context | details | {"reproduce": _build_reproduction_command(case, target)}


def _get_comparable_tensors(q: QuantizedTensor, label: str = "") -> Results:
    """Codes precede packed words, because a code's index is also its index in the input."""
    tensors = {"global_scale": q.global_scale, "scales": q.scales, "codes": q.codes(), "data": q.data}
    return {name + label: tensor for name, tensor in tensors.items() if tensor is not None}


def _run_dequantize(case: ParityCase, label: str, q: QuantizedTensor, target: ParityTarget) -> Results:
    out = torch.empty(q.shape, dtype=q.dtype, device=target.device)
    out = out if case.memory_layout == "expanded" else MEMORY_LAYOUTS[case.memory_layout](out)
    return {f"dequantized values{label}": dequantize(q.to(target.device), out=out, backend=target.name)}


def _run_with_precomputed_scales(case: ParityCase, q: QuantizedTensor, target: ParityTarget) -> Results:
    """Quantizes with halved scales, so that many elements clip."""
    x = case.build_input(target.device).contiguous()
    result = quantize(x, q.scheme, scales=q.scales.float() / 2, global_scale=q.global_scale, backend=target.name)
    return _get_comparable_tensors(result, " under given scales")


def _run_search(case: ParityCase, target: ParityTarget) -> Results:
    """The search is unweighted for bfloat16 and weighted otherwise, which covers both without doubling the time."""
    importance = generate_importance(case.problem, case.seed) if case.problem.dtype != torch.bfloat16 else None
    x = case.build_input(target.device)
    q = quantize(x, case.problem.scheme, "search", importance=importance, backend=target.name)
    return _get_comparable_tensors(q, " of the search")


def _run_view_operations(q: QuantizedTensor, target: ParityTarget) -> Results:
    view = q.to(target.device).transpose(0, -1)
    values = dequantize(view, backend=target.name).transpose(0, -1)
    repacked = _get_comparable_tensors(view.contiguous(target.name), " after repacking")
    return {"dequantized values of a view": values, **repacked}


def _compare_results(
    case: ParityCase, x: Tensor, target: ParityTarget, compute_results: Callable[[], Results], expected: Results
) -> Iterator[dict[str, Any]]:
    try:
        results = compute_results()
    # An exception on input that the reference accepted is a mismatch, and must not abort the remaining checks.
    except Exception as error:
        yield _describe_mismatch(case, target, part="error", error=f"{type(error).__name__}: {error}")
        return
    for part, actual in results.items():
        if mismatch := find_mismatch(actual, expected[part]):
            # The values are strings, because JSON has no NaN, and some parsers drop the sign of zero.
            count, index, actual_value, expected_value = mismatch
            values = {"input": _get_input_value(case, x, part, index), "got": actual_value, "expected": expected_value}
            formatted = {name: repr(value) for name, value in values.items()}
            yield _describe_mismatch(case, target, part=part, count=count, index=list(index), **formatted)
            # Later results derive from this one, so their mismatches would be redundant.
            return


def _get_input_value(case: ParityCase, x: Tensor, part: str, index: tuple[int, ...]) -> float | None:
    """Returns the input element at `index`: for a scale its block's amax, and for a word its first element."""
    geometry = case.problem.geometry
    if part.endswith("after repacking"):
        return None
    if part.startswith(("scales", "global_scale")):
        axes = zip(index, geometry.extents, strict=False)
        block = x[tuple(slice(coordinate * extent, (coordinate + 1) * extent) for coordinate, extent in axes)]
        return block.abs().max().item() if block.numel() else None
    return x[tuple(map(operator.mul, index, geometry.word_extents)) if part.startswith("data") else index].item()


def _build_reproduction_command(case: ParityCase, target: ParityTarget) -> str:
    problem, shape = case.problem, "x".join(map(str, case.problem.shape))
    case_arguments = ["--dtype", get_dtype_name(problem.dtype), "--shape", shape, "--seed", str(case.seed)]
    source = case_arguments if case.tensor is None else ["--tensors", "YOUR_FILE"]
    command = shlex.join(["quantmill", "parity", "--backend", target.name, "--scheme", str(problem.scheme), *source])
    return f"QUANTMILL_EMULATE=1 {command}" if target.emulated else command
