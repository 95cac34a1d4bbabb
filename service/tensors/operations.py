"""The operations that a batch request applies to its tensors."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from quantmill.backends.kernel import Operation, get_method_operation
from quantmill.backends.problem import QuantizationProblem, get_problem
from quantmill.formats.scheme import Scheme
from quantmill.ops.files.native_format import QuantizedSpec
from quantmill.ops.files.safetensors_header import TensorSpec
from quantmill.ops.inputs import get_kernel_dtype
from quantmill.ops.quantization import dequantize, quantize
from quantmill.ops.tensor import QuantizedTensor
from quantmill.service.tensors.selection import Specs, TensorSelection, select_tensors


@dataclass(frozen=True)
class BatchOperation(ABC):
    name: ClassVar[Operation]
    backend: str | None

    @property
    def kernel_operation(self) -> Operation:
        return self.name

    def select_tensors(self, specs: Specs) -> TensorSelection | None:
        return None

    @abstractmethod
    def build_problem(self, spec: TensorSpec | QuantizedSpec) -> QuantizationProblem | None:
        """Returns None for a tensor that is returned unchanged."""

    @abstractmethod
    def get_result_spec(self, problem: QuantizationProblem) -> TensorSpec | QuantizedSpec: ...

    @abstractmethod
    def convert_tensor(self, tensor: Any) -> Tensor | QuantizedTensor: ...


@dataclass(frozen=True)
class QuantizeOperation(BatchOperation):
    name = "quantize"
    scheme: Scheme
    method: str
    keep: tuple[str, ...]
    include: tuple[str, ...] = ()

    @property
    def kernel_operation(self) -> Operation:
        return get_method_operation(self.method)

    def select_tensors(self, specs: Specs) -> TensorSelection:
        return select_tensors(specs, self.keep, self.include)

    def build_problem(self, spec: TensorSpec | QuantizedSpec) -> QuantizationProblem:
        return get_problem(self.scheme, spec.shape, get_kernel_dtype(spec.dtype))

    def get_result_spec(self, problem: QuantizationProblem) -> QuantizedSpec:
        return QuantizedSpec(problem.scheme, problem.shape, problem.dtype)

    def convert_tensor(self, tensor: Tensor) -> QuantizedTensor:
        return quantize(tensor, self.scheme, self.method, backend=self.backend)


@dataclass(frozen=True)
class DequantizeOperation(BatchOperation):
    name = "dequantize"
    dtype: torch.dtype | None

    def build_problem(self, spec: TensorSpec | QuantizedSpec) -> QuantizationProblem | None:
        if isinstance(spec, TensorSpec):
            return None
        return get_problem(spec.scheme, spec.shape, self.dtype or spec.dtype)

    def get_result_spec(self, problem: QuantizationProblem) -> TensorSpec:
        return TensorSpec(problem.dtype, problem.shape)

    def convert_tensor(self, tensor: QuantizedTensor) -> Tensor:
        return dequantize(tensor, self.dtype, backend=self.backend)
