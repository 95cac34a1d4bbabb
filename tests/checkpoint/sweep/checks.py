"""Quantizes one checkpoint, and classifies the outcome as right, rejected or wrong."""

import re
from collections import Counter
from dataclasses import dataclass

import torch
from safetensors import safe_open

from quantmill.checkpoint import load_model, quantize_checkpoint
from quantmill.formats.errors import QuantmillError

from tests.checkpoint.sweep.models import compute_output, compute_output_error, load_pretrained

MAX_UNQUANTIZED_FRACTION = 0.15
# The limits for int8. A random, zeroed or transposed weight has a relative error of at least 1.
MAX_WEIGHT_ERROR = 0.02
MIN_OUTPUT_TOLERANCE = 0.03
MAX_OUTPUT_TOLERANCE = 0.25
# The limits of the other schemes are multiples of those.
_ERROR_FACTOR_8_BITS = 5
_ERROR_FACTOR_4_BITS = 15


@dataclass(frozen=True)
class CheckResult:
    # `right`, `rejected`, `wrong`, or `unbuildable` if transformers gives no working tiny model.
    status: str
    reason: str
    runtime: str | None = None
    unquantized_fraction: float | None = None
    output_error: float | None = None


def check_quantization(case, reference, source, output, scheme="int8"):
    try:
        report = quantize_checkpoint(source, output, scheme=scheme)
    except QuantmillError as error:
        # The paths contain the model type, and must not count as naming it.
        message = " ".join(str(error).replace(str(source), "SOURCE").replace(str(output), "OUTPUT").split())
        if _names_type_or_tensor(message, case.model_type, source):
            return CheckResult("rejected", message)
        return CheckResult("wrong", f"the error names neither the model type nor a tensor: {message}")
    runtime = "transformers" if report["runtimes"]["transformers"]["loads"] else "quantmill"
    return check_output(case, reference, output, runtime, scheme)


def check_output(case, reference, output, runtime="transformers", scheme="int8"):
    """Loads `output` in `runtime`, and compares it with `reference`. It does not rely on quantmill's report."""
    model, problems = load_pretrained(case, output) if runtime == "transformers" else (load_model(output), set())
    if new_problems := sorted(problems - reference.loading_problems):
        return CheckResult("wrong", f"{len(new_problems)} loading problems, such as {new_problems[0]}", runtime)
    output_error = compute_output_error(compute_output(model, reference.inputs), reference.output)
    # transformers decompresses the weights in the first forward pass.
    parameters = dict(model.named_parameters(remove_duplicate=False))
    unquantized_counts = _count_unquantized_elements(reference, parameters)
    fraction = unquantized_counts.total() / sum(reference.parameters[n].numel() for n in reference.linear_weight_names)

    factor = 1 if scheme == "int8" else _ERROR_FACTOR_8_BITS if "8" in scheme.split(":")[0] else _ERROR_FACTOR_4_BITS
    tolerance = min(factor * min(max(3 * reference.int8_error, MIN_OUTPUT_TOLERANCE), MAX_OUTPUT_TOLERANCE), 0.8)
    status, reason = "wrong", f"{fraction:.0%} unquantized"
    if name := _find_incorrect_parameter(reference, parameters, factor * MAX_WEIGHT_ERROR):
        reason = f"parameter {name} differs from the source's"
    elif not output_error <= tolerance:
        reason = f"output error {output_error:.3f} exceeds {tolerance:.3f}"
    elif fraction > MAX_UNQUANTIZED_FRACTION:
        reason += ": " + ", ".join(name for name, _ in unquantized_counts.most_common(4))
    else:
        status, reason = "right", f"{reason}, output error {output_error:.3f} of {tolerance:.3f}, in {runtime}"
    return CheckResult(status, reason, runtime, fraction, output_error)


def _count_unquantized_elements(reference, parameters):
    """Counts the elements of the linear weights that are loaded unchanged, by name without layer indices."""
    counts = Counter()
    for name in reference.linear_weight_names:
        expected, actual = reference.parameters[name], parameters.get(name)
        if actual is not None and actual.shape == expected.shape:
            # By row, because a fused parameter can hold both quantized and unquantized matrices.
            counts[_mask_indices(name)] += int((actual == expected).all(-1).sum()) * expected.shape[-1]
    return +counts


def _find_incorrect_parameter(reference, parameters, max_error):
    """Also covers the modules that the inputs do not reach, such as a vision tower. Packed weights are skipped."""
    for name, expected in reference.parameters.items():
        actual = parameters.get(name)
        if actual is None or not actual.is_floating_point() or actual.element_size() == 1:
            continue
        if actual.shape != expected.shape:
            return name
        if not torch.dist(actual.float(), expected.float()) <= max_error * expected.float().norm():
            return name
    return None


def _names_type_or_tensor(message, model_type, source):
    with safe_open(source / "model.safetensors", "pt") as file:
        names = {_mask_indices(name).removesuffix(".weight") for name in file.keys()}  # noqa: SIM118
    names = {name for name in names if "." in name} | {model_type}
    return any(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", _mask_indices(message)) for name in names)


def _mask_indices(name):
    return re.sub(r"\.\d+(?=\.)", ".*", name)
