"""Selects the first kernel that supports an operation, scheme, device, dtype and layout, and passes its self-check."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch

from quantmill.backends.device_properties import DeviceProperties
from quantmill.backends.dtypes import get_dtype_name
from quantmill.backends.feedback import FeedbackKernel
from quantmill.backends.gpu import emulation
from quantmill.backends.kernel import Kernel, KernelRequest, MatmulKernel, Operation, QuantizationKernel
from quantmill.backends.layout import Layout
from quantmill.backends.problem import QuantizationProblem
from quantmill.formats.errors import BackendError, format_unknown_name
from quantmill.formats.scheme import Scheme
from quantmill.registry.built_in_kernels import create_built_in_kernels
from quantmill.registry.probing import probe_device
from quantmill.registry.self_check import run_self_check
from quantmill.registry.self_check_cache import run_cached_check

_LOG = logging.getLogger("quantmill.registry")
KernelCheck = Callable[[Kernel, KernelRequest, DeviceProperties], str | None]


@dataclass(frozen=True)
class DisabledKernel:
    kernel: Kernel
    request: KernelRequest
    reason: str


class Registry:
    """The `select_` methods raise BackendError if a named `backend` has no usable kernel; they never substitute one."""

    def __init__(
        self,
        kernels: Iterable[Kernel],
        probe: Callable[[torch.device], DeviceProperties] = probe_device,
        check: KernelCheck = run_self_check,
    ) -> None:
        self.kernels = list(kernels)
        self.get_device_properties = lru_cache(maxsize=None)(probe)
        self._check = check
        self._built_in_kernels = set(self.kernels)
        self._disabled_kernels: dict[tuple[Kernel, KernelRequest], DisabledKernel] = {}
        self._selection_lock = threading.RLock()
        self._select_cached = lru_cache(maxsize=4096)(self._find_kernel)
        self._select_for_problem_cached = lru_cache(maxsize=4096)(self._find_kernel_for_problem)
        os.register_at_fork(after_in_child=lambda: setattr(self, "_selection_lock", threading.RLock()))

    @property
    def backends(self) -> list[str]:
        return list(dict.fromkeys(kernel.backend for kernel in self.kernels))

    @property
    def disabled_kernels(self) -> list[DisabledKernel]:
        """The kernels that failed their self-check."""
        return list(self._disabled_kernels.values())

    def select_kernel(
        self,
        operation: Operation,
        scheme: Scheme,
        device: torch.device,
        dtype: torch.dtype,
        layout: int = 0,
        backend: str | None = None,
    ) -> QuantizationKernel:
        request = KernelRequest(operation, scheme, device, dtype, Layout(layout))
        kernel: QuantizationKernel = self._select_cached(
            request, backend, backend is not None and emulation.is_enabled()
        )
        return kernel

    def select_kernel_for_problem(
        self, operation: Operation, problem: QuantizationProblem, device: torch.device, layout: int, backend: str | None
    ) -> QuantizationKernel:
        """A faster `select_kernel` for hot paths: a problem is hashed by identity, a scheme by all of its fields."""
        kernel: QuantizationKernel = self._select_for_problem_cached(
            operation, problem, device, layout, backend, 0, backend is not None and emulation.is_enabled()
        )
        return kernel

    def select_matmul_kernel(
        self, problem: QuantizationProblem, device: torch.device, layout: int, backend: str | None, token_bucket: int
    ) -> MatmulKernel:
        """`problem` has the weight's scheme and shape, and the activations' dtype."""
        kernel: MatmulKernel = self._select_for_problem_cached(
            "linear", problem, device, layout, backend, token_bucket, backend is not None and emulation.is_enabled()
        )
        return kernel

    def select_feedback_kernel(self, scheme: Scheme, device: torch.device, backend: str | None) -> FeedbackKernel:
        request = KernelRequest("feedback", scheme, device, torch.float32)
        kernel: FeedbackKernel = self._select_cached(request, backend, backend is not None and emulation.is_enabled())
        return kernel

    def get_kernels(self, operation: Operation) -> list[Kernel]:
        return [kernel for kernel in self.kernels if operation in kernel.operations]

    def get_rejection_reason(self, kernel: Kernel, request: KernelRequest) -> str | None:
        """Returns why `kernel` does not support `request` or is disabled for it, or None. Runs no self-check."""
        if request.operation not in kernel.operations:
            return f"the operation {request.operation!r} is not supported"
        reason = kernel.get_unsupported_reason(request, self.get_device_properties(request.device))
        disabled = self._disabled_kernels.get((kernel, _get_checked_request(kernel, request)))
        return reason or (f"disabled: {disabled.reason}" if disabled else None)

    def parse_backend(self, name: str | None) -> str | None:
        if name is not None and str(name).lower() not in self.backends:
            raise BackendError(format_unknown_name("backend", name, self.backends))
        return name and name.lower()

    @contextmanager
    def prefer_kernels(self, *kernels: Kernel) -> Iterator[None]:
        """Registers `kernels` with the highest priority for the duration of the `with` block."""
        self.kernels[:0] = kernels
        self._clear_caches()
        try:
            yield
        finally:
            self.kernels = [kernel for kernel in self.kernels if kernel not in kernels]
            self._disabled_kernels = {
                key: disabled for key, disabled in self._disabled_kernels.items() if disabled.kernel not in kernels
            }
            self._clear_caches()

    def _clear_caches(self) -> None:
        self._select_cached.cache_clear()
        self._select_for_problem_cached.cache_clear()

    def _find_kernel_for_problem(
        self,
        operation: Operation,
        problem: QuantizationProblem,
        device: torch.device,
        layout: int,
        backend: str | None,
        token_bucket: int,
        is_emulating: bool,
    ) -> Any:
        buckets = (problem.block_width_bucket, token_bucket)
        request = KernelRequest(operation, problem.scheme, device, problem.dtype, Layout(layout), *buckets)
        return self._select_cached(request, backend, is_emulating)

    def _find_kernel(self, request: KernelRequest, backend: str | None, _is_emulating: bool) -> Any:
        """Returns a kernel of the class that implements `request.operation`. `_is_emulating` is only a cache key."""
        backend = self.parse_backend(backend)
        kernels = self.get_kernels(request.operation)
        candidates = [kernel for kernel in kernels if kernel.backend == backend or not (backend or kernel.emulated)]
        with self._selection_lock:
            for kernel in candidates:
                if not self.get_rejection_reason(kernel, request) and self._check_kernel(kernel, request):
                    return kernel
        reasons = "; ".join(dict.fromkeys(str(self.get_rejection_reason(kernel, request)) for kernel in candidates))
        raise BackendError(
            f"{backend} cannot {request.operation} {get_dtype_name(request.dtype)} with {request.scheme} on "
            f"{request.device} ({reasons or 'it has no kernel for this operation'}); omit the backend argument"
        )

    def _check_kernel(self, kernel: Kernel, request: KernelRequest) -> bool:
        if kernel.backend == "reference" and kernel in self._built_in_kernels:
            return True
        request, properties = _get_checked_request(kernel, request), self.get_device_properties(request.device)
        check = partial(self._check, kernel, request, properties)
        # Several matmul kernels share a name, so the key includes the class.
        check_key = (
            f"{kernel.name} {request.operation} {request.scheme} {request.dtype} {request.block_width_bucket} "
            f"{request.token_bucket} {request.layout.name} {type(kernel).__name__}"
        )
        # The key of a cached result covers only quantmill's source and the probed libraries.
        is_cacheable = kernel in self._built_in_kernels and self._check is run_self_check and not kernel.emulated
        error_message = run_cached_check(properties, check_key, check) if is_cacheable else check()
        if error_message:
            self._disabled_kernels[kernel, request] = DisabledKernel(kernel, request, error_message)
            _LOG.warning("kernel disabled on %s: %s: %s", request.device, check_key, error_message)
        return not error_message


def _get_checked_request(kernel: Kernel, request: KernelRequest) -> KernelRequest:
    return request._replace(layout=request.layout & kernel.checked_layout)


REGISTRY = Registry(create_built_in_kernels())
select_kernel, select_kernel_for_problem = REGISTRY.select_kernel, REGISTRY.select_kernel_for_problem
select_matmul_kernel, parse_backend = REGISTRY.select_matmul_kernel, REGISTRY.parse_backend
