"""Estimates the memory that a batch needs, from its header alone."""

import math
from dataclasses import dataclass

import torch

from quantmill.backends.gpu import emulation
from quantmill.backends.problem import QuantizationProblem
from quantmill.formats.errors import add_tensor_name_to_errors
from quantmill.ops.files.native_format import QuantizedSpec
from quantmill.ops.files.safetensors_header import TensorSpec
from quantmill.service.http.limits import check_limit
from quantmill.service.tensors.bodies import Body
from quantmill.service.tensors.operations import BatchOperation

# Bytes per element for the reference backend and the emulators, which allocate full-size temporary arrays.
_WHOLE_ARRAY_WORKSPACE_BYTES = 48
# Bytes per element for a float32 copy of the input and a rearranged copy of the codes.
_COPY_WORKSPACE_BYTES = 8
_WORKSPACE_BYTES_PER_SCALE = 16


@dataclass(frozen=True)
class Batch:
    body: Body
    # One entry for each tensor to convert, by name.
    problems: dict[str, QuantizationProblem]
    memory_bytes: int


def estimate_memory(body: Body, operation: BatchOperation) -> Batch:
    if selection := operation.select_tensors(body.specs):
        body.apply_selection(selection)
    problems, stored_specs, output_bytes, workspace_bytes = {}, list[TensorSpec](), 0, 0
    for name, spec in body.specs.items():
        with add_tensor_name_to_errors(name):
            problem = None if name in body.kept else operation.build_problem(spec)
        result_spec = operation.get_result_spec(problem) if problem else spec
        buffer_specs = (
            list(result_spec.get_buffer_specs().values()) if isinstance(result_spec, QuantizedSpec) else [result_spec]
        )
        stored_specs += buffer_specs
        if problem:
            problems[name] = problem
            output_bytes += sum(buffer_spec.nbytes for buffer_spec in buffer_specs)
            workspace_bytes = max(workspace_bytes, _estimate_workspace_bytes(problem, spec.dtype, operation.backend))
    response_bytes = sum(buffer_spec.nbytes for buffer_spec in stored_specs)
    check_limit(body.settings, "max_response_bytes", response_bytes, "the response would have {} bytes")
    encoding_bytes = body.estimate_encoding_bytes(stored_specs)
    return Batch(body, problems, body.copied_bytes + output_bytes + workspace_bytes + encoding_bytes)


def _estimate_workspace_bytes(problem: QuantizationProblem, dtype: torch.dtype, backend: str | None) -> int:
    if backend == "reference" or (backend not in (None, "numba") and emulation.is_enabled()):
        bytes_per_element = _WHOLE_ARRAY_WORKSPACE_BYTES
    else:
        bytes_per_element = _COPY_WORKSPACE_BYTES if problem.scheme.packed_dim or dtype == torch.float64 else 0
    scale_count = math.prod(problem.geometry.scales_shape)
    return bytes_per_element * problem.element_count + _WORKSPACE_BYTES_PER_SCALE * scale_count
