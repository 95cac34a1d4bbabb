"""Rejects a plan that would leave much of the model unquantized, unless the user asked for that."""

from collections import defaultdict
from collections.abc import Sequence

from quantmill.checkpoint.architectures.layers import KeepReason
from quantmill.checkpoint.plan import TensorPlan
from quantmill.checkpoint.planning.source_model import format_names

_ADVICE = {
    KeepReason.UNRECOGNIZED: "if they are linear layers, name them with --override GLOB=SCHEME",
    KeepReason.UNUSED: "check `architectures` in config.json",
    KeepReason.NOT_LINEAR: "no loader reads them quantized",
    KeepReason.CONVOLUTION: "no loader reads them quantized",
    KeepReason.UNSUPPORTED_FUSED_EXPERTS: "use --format native",
    None: "use a scheme without blocks, such as int8, or --format native",
}
_MAX_KEPT_FRACTION, _MAX_SILENT_KEPT_FRACTION = 0.5, 0.15


def check_coverage(tensors: Sequence[TensorPlan]) -> tuple[list[str], list[str]]:
    """Returns problems and notes. Embeddings, heads, towers and other tensors that are kept by design do not count."""
    weights = [tensor for tensor in tensors if tensor.is_quantized or tensor.keep_reason in _ADVICE]
    kept = [tensor for tensor in weights if not (tensor.is_quantized or tensor.is_kept_on_request)]
    fraction = sum(tensor.element_count for tensor in kept) / max(1, sum(tensor.element_count for tensor in weights))
    # Experts are most of any real mixture.
    has_kept_experts = any(tensor.keep_reason is KeepReason.UNSUPPORTED_FUSED_EXPERTS for tensor in kept)
    if fraction <= _MAX_SILENT_KEPT_FRACTION and not has_kept_experts:
        return [], []
    summary = f"{fraction:.0%} of the weights of the model's layers would stay unquantized"
    if fraction <= _MAX_KEPT_FRACTION and not has_kept_experts:
        return [], [f"warning: {summary}"]
    names_by_reason = defaultdict(list)
    for tensor in kept:
        names_by_reason[tensor.keep_reason, tensor.note].append(tensor.name)
    details = (
        f"{format_names(names)} ({note}; {_ADVICE[reason]})" for (reason, note), names in names_by_reason.items()
    )
    return [f"{summary}: {'; '.join(details)}. To accept that, name them with --keep GLOB"], []
