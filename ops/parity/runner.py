"""Runs the parity check: every backend must produce the reference's bytes. A run that compares nothing fails."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import product
from typing import Any

import torch

from quantmill.backends.dtypes import FLOAT_TYPES
from quantmill.backends.kernel import KernelRequest
from quantmill.formats.errors import TensorError
from quantmill.formats.scheme import Scheme
from quantmill.ops.inputs import parse_float_dtype
from quantmill.ops.parity.cases import DEFAULT_SCHEMES, ParityCase, build_tensor_cases, generate_cases
from quantmill.ops.parity.checks import ParityTarget, find_case_mismatches
from quantmill.registry.devices import CPU, get_available_devices
from quantmill.registry.report import describe_disabled_kernel
from quantmill.registry.selection import REGISTRY

Names = Iterable[str] | str | None
_DISABLED_KERNEL_MESSAGE = "{kernel} was disabled for {operation} of {dtype} with {scheme} on {device}: {reason}"


@dataclass(frozen=True)
class ParityRun:
    """A prepared run, so that the service can estimate its memory before starting it."""

    targets: list[ParityTarget]
    cases: list[ParityCase]
    skipped: list[dict[str, str]]
    setup_errors: list[str]

    def run_cases(self) -> dict[str, Any]:
        results, mismatches = [], []
        for case in self.cases if len(self.targets) > 1 else ():
            case_mismatches = list(find_case_mismatches(case, self.targets[1:]))
            results.append({"case": str(case), "ok": not case_mismatches})
            mismatches += case_mismatches
        backend_names = {target.name for target in self.targets}
        errors = self.setup_errors + [
            _DISABLED_KERNEL_MESSAGE.format(**describe_disabled_kernel(disabled))
            for disabled in REGISTRY.disabled_kernels
            if disabled.kernel.backend in backend_names
        ]
        return {
            "ok": not errors and not mismatches,
            "backends": [asdict(target) | {"device": str(target.device)} for target in self.targets],
            "cases": len(results),
            "skipped": self.skipped,
            "mismatches": mismatches,
            "problems": errors,
            "results": results,
        }


def parity(
    schemes: Iterable[Scheme | str] | Scheme | str | None = None,
    backends: Names = None,
    dtypes: Iterable[torch.dtype | str] | torch.dtype | str | None = None,
    shapes: Iterable[Sequence[int]] | None = None,
    seed: int = 0,
    require: Names = None,
    tensors: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Compares each backend with the reference, on seeded edge cases or on `tensors`. The result is under "ok".

    `require` names devices, such as "cuda" or "cuda:1", on which a non-emulated kernel must run.
    """
    return prepare_parity(schemes, backends, dtypes, shapes, seed, require, tensors).run_cases()


def prepare_parity(
    schemes: Iterable[Scheme | str] | Scheme | str | None,
    backends: Names,
    dtypes: Iterable[torch.dtype | str] | torch.dtype | str | None,
    shapes: Iterable[Sequence[int]] | None,
    seed: int,
    require: Names,
    tensors: Mapping[str, Any] | None,
) -> ParityRun:
    parsed_schemes = [Scheme.parse(scheme) for scheme in _to_list(schemes, DEFAULT_SCHEMES)]
    if not isinstance(seed, int) or seed < 0:
        raise TensorError(f"seed must be a non-negative integer, got {seed!r}")
    if tensors is None:
        parsed_dtypes = [parse_float_dtype(dtype) for dtype in _to_list(dtypes, FLOAT_TYPES)]
        cases, skipped = generate_cases(parsed_schemes, parsed_dtypes, shapes, seed)
    elif dtypes is None and shapes is None:
        cases, skipped = build_tensor_cases(parsed_schemes, tensors)
    else:
        raise TensorError("dtypes and shapes apply only to the built-in inputs; omit them when passing tensors")
    requested_backends = [str(REGISTRY.parse_backend(backend)) for backend in _to_list(backends, ())]
    targets, unavailable = _find_targets(REGISTRY.backends if backends is None else requested_backends)
    errors = [f"{name} cannot run: {unavailable[name]}" for name in requested_backends if name in unavailable]
    if len(targets) < 2:
        errors.append("fewer than two backends can run, so nothing was compared")
    if not cases:
        errors.append("no case is valid for the schemes and shapes, so nothing was compared")
    for device in _to_list(require, ()):
        if not any(target.matches_device(str(device).lower()) for target in targets):
            errors.append(f"{device} is required, but no non-emulated kernel ran on it")
    skipped += [{"case": f"every case on {name}", "reason": reason} for name, reason in unavailable.items()]
    return ParityRun(targets, cases, skipped, errors)


def _to_list(value: Any, default: Iterable[Any]) -> list[Any]:
    if value is None:
        return list(default)
    return [value] if isinstance(value, str | Scheme | torch.dtype | torch.device) else list(dict.fromkeys(value))


def _find_targets(backends: list[str]) -> tuple[list[ParityTarget], dict[str, str]]:
    """Returns the reference and each backend on each supported device, and why the other backends cannot run."""
    targets, reasons = [ParityTarget("reference", CPU, emulated=False)], {}
    for backend in (name for name in dict.fromkeys(backends) if name != "reference"):
        unsupported_reasons = []
        for device, kernel in product(get_available_devices(), REGISTRY.get_kernels("quantize")):
            if kernel.backend == backend:
                request = KernelRequest("quantize", Scheme("q8s"), device, torch.float32)
                reason = kernel.get_unsupported_reason(request, REGISTRY.get_device_properties(device))
                unsupported_reasons.append(reason)
                targets += [] if reason else [ParityTarget(backend, device, kernel.emulated)]
        if all(unsupported_reasons):
            reasons[backend] = "; ".join(dict.fromkeys(map(str, unsupported_reasons)))
    return list(dict.fromkeys(targets)), reasons
