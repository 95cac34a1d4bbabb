"""Decides whether vLLM loads an output, from rules on schemes and shapes and from the architecture's record."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from quantmill.checkpoint.architectures.experts import get_fused_experts_module
from quantmill.checkpoint.architectures.families import get_expert_naming, get_model_family
from quantmill.checkpoint.architectures.layers import FUSED_LAYERS, get_experts_module, get_leaf_name, get_serving_group
from quantmill.checkpoint.architectures.model_config import Config, get_config_size
from quantmill.checkpoint.architectures.row_selection import RowSelection
from quantmill.checkpoint.output_formats.compressed_tensors.config import FIXED_FORMATS, has_quantized_activations
from quantmill.checkpoint.output_formats.compressed_tensors.vllm_records import (
    ArchitectureRecord,
    LayerKind,
    get_layer_key,
    list_architectures,
    load_records,
)
from quantmill.checkpoint.plan import RuntimeSupport, TensorPlan
from quantmill.formats.geometry import ceil_div
from quantmill.formats.presets import PRESETS
from quantmill.formats.scheme import Scheme
from quantmill.formats.scheme_text import FULL_AXIS
from quantmill.ops.files.native_format import QuantizedSpec

# The test cases of a record, besides one for each preset.
FP8_TENSOR_CASE, KEEP_CASE, MIXED_CASE, PARALLEL_CASE = "fp8-tensor", "keep", "mixed", "tensor-parallel"
# No record has this case, because `--runtime vllm` never writes it.
_FUSED_EXPERTS_CASE = "unquantized fused experts"
UNQUANTIZABLE_NOTE = "vLLM loads it only unquantized"
_CASE_DESCRIPTIONS = {
    "int8": "integers with one scale for each row",
    "int4": "integers in blocks",
    FP8_TENSOR_CASE: "FP8 with one scale for each tensor",
    KEEP_CASE: "kept layers",
    MIXED_CASE: "several schemes",
    PARALLEL_CASE: "tensor parallelism",
}
_ROW, _TILE_SIZE = (FULL_AXIS,), 128
_VOCABULARY_ALIGNMENT = 64
_TILE = (_TILE_SIZE, _TILE_SIZE)
_INTEGER_BLOCKS = (_ROW, (256,), (128,), (64,), (32,), (16,))
_FLOAT_CASES: dict[tuple[int, ...] | None, str] = {None: FP8_TENSOR_CASE, _ROW: "fp8", _TILE: "fp8-block"}
_FIXED_FORMAT_CASES = {scheme: name for name in PRESETS if (scheme := Scheme.parse(name)) in FIXED_FORMATS}
_LEADING_PARTS = {leaf for leaves in FUSED_LAYERS for leaf in leaves[:-1]}


class _Layer(NamedTuple):
    name: str
    spec: QuantizedSpec
    kind: LayerKind | None
    # The shape of one rank's partition.
    out_features: int
    in_features: int


def keep_unquantizable_layers(config: Config | None, tensors: list[TensorPlan]) -> list[TensorPlan]:
    record = load_records().find_language_model_record(config)
    if record is None or LayerKind.UNQUANTIZED not in record.layers.values():
        return tensors
    return [
        tensor.to_unquantized(UNQUANTIZABLE_NOTE)
        if tensor.is_quantized and record.layers.get(get_layer_key(tensor.name)) is LayerKind.UNQUANTIZED
        else tensor
        for tensor in tensors
    ]


def check_support(config: Config | None, tensors: Sequence[TensorPlan]) -> RuntimeSupport:
    records = load_records()
    loader = f"the loader of vLLM {records.version}"
    if records.find_architecture(config) is None:
        reason = f"it has no model class for architectures={list_architectures(config)}"
        return RuntimeSupport(False, f"by the model registry of vLLM {records.version}", [reason])
    if layout_reason := _get_layout_reason(config, tensors):
        return RuntimeSupport(False, "by design", [layout_reason])
    record = records.find_language_model_record(config)
    rank_count = max(map(_get_rank_count, tensors), default=1)
    layers = [
        _build_layer(tensor, tensor.target, record, rank_count)
        for tensor in tensors
        if isinstance(tensor.target, QuantizedSpec)
    ]
    if reasons := [*_list_violations(config, layers, rank_count), *_iter_rank_count_violations(config, rank_count)]:
        return RuntimeSupport(False, f"by rules tested with {loader}", reasons)
    cases = _list_cases(config, tensors, layers, rank_count)
    if record and (failed_cases := [case for case in cases if case in record.failed]):
        reasons = [f"it fails on this architecture with {_CASE_DESCRIPTIONS.get(case, case)}" for case in failed_cases]
        return RuntimeSupport(False, f"tested with {loader}", reasons)
    if gaps := list(_iter_untested_features(records.find_record(config), cases, layers)):
        return RuntimeSupport(None, f"not tested with {loader}", gaps)
    return RuntimeSupport(True, f"this architecture and scheme are tested with {loader}; no kernel was run", [])


def _get_layout_reason(config: Config | None, tensors: Sequence[TensorPlan]) -> str | None:
    if get_model_family(config).uses_conv1d:
        return "it transposes Conv1D weights as it loads them, and cannot in a quantized model"
    if any(isinstance(tensor.source, RowSelection) for tensor in tensors):
        return "it expects the source's tensor names, which --runtime vllm keeps"
    naming = get_expert_naming(config)
    if naming and naming.gate != "gate_proj" and _has_resaved_experts(config, tensors):
        return "it skips this architecture's unquantized experts if they are fused; --runtime vllm splits them"
    return None


def _has_resaved_experts(config: Config | None, tensors: Sequence[TensorPlan]) -> bool:
    """Returns whether the output has fused experts, although the architecture's checkpoints have separate ones."""
    naming = get_expert_naming(config)
    stack_names = (tensor.name for tensor in tensors if len(tensor.source.shape) == 3)
    return bool(naming and naming.loads_in_transformers and any(map(get_fused_experts_module, stack_names)))


def _get_rank_count(tensor: TensorPlan) -> int:
    partition = tensor.partition
    return tensor.element_count // (partition.out_features * partition.in_features) if partition else 1


def _build_layer(tensor: TensorPlan, spec: QuantizedSpec, record: ArchitectureRecord | None, rank_count: int) -> _Layer:
    """The record's partition axis applies where the plan has none."""
    kind = record.layers.get(get_layer_key(tensor.name)) if record else None
    out_features, in_features = spec.shape[-2:]
    if tensor.partition and tensor.partition.partition_axis:
        out_features, in_features = tensor.partition[:2]
    elif kind is LayerKind.ROW:
        in_features //= rank_count
    # The plan partitions k and v unless each rank has a copy of the only head.
    elif kind not in (None, LayerKind.REPLICATED) and get_leaf_name(tensor.name) not in ("k_proj", "v_proj"):
        out_features //= rank_count
    return _Layer(tensor.name, spec, kind, out_features, in_features)


def _list_violations(config: Config | None, layers: list[_Layer], rank_count: int) -> list[str]:
    """Returns each violated rule once, with the first layer that violates it."""
    examples: dict[str, str] = {}
    schemes_by_group: dict[str, set[Scheme]] = defaultdict(set)
    for layer in layers:
        if reason := _get_unsupported_reason(config, layer, rank_count):
            examples.setdefault(reason, layer.name)
        schemes_by_group[get_serving_group(layer.name)].add(layer.spec.scheme)
    for group in (group for group, schemes in schemes_by_group.items() if len(schemes) > 1):
        examples.setdefault("it fuses layers that have different schemes here", group)
    return [f"{reason}, such as {name}" for reason, name in examples.items()]


def _iter_rank_count_violations(config: Config | None, rank_count: int) -> Iterator[str]:
    head_count = get_config_size(config, "num_key_value_heads") or 1
    if head_count % rank_count and rank_count % head_count:
        yield f"it can neither partition nor replicate {head_count} key-value heads over {rank_count} ranks"
    vocabulary_size = get_config_size(config, "vocab_size") or 0
    padded_size = ceil_div(vocabulary_size, _VOCABULARY_ALIGNMENT) * _VOCABULARY_ALIGNMENT
    if padded_size % rank_count:
        yield f"it cannot partition the padded vocabulary of {padded_size} over {rank_count} ranks"


def _get_unsupported_reason(config: Config | None, layer: _Layer, rank_count: int) -> str | None:
    scheme = layer.spec.scheme
    if layer.kind is LayerKind.UNQUANTIZED:
        return "it loads some layers only unquantized, which --runtime vllm keeps"
    if _get_scheme_case(scheme) is None:
        return f"it has no kernel for {scheme} in any layer"
    if get_experts_module(layer.name):
        if scheme.block == _ROW and not scheme.value_type.minifloat:
            return "it needs blocks, as in int8,block=128, for integer experts"
        if scheme.value == "e4m3" and scheme not in FIXED_FORMATS and not has_quantized_activations(layer.spec):
            return "it needs row scales, or tiles and sizes that are multiples of 128, for FP8 experts"
    # vLLM can copy a Mamba group to several ranks only if the weight is unpacked and has scales for each row.
    is_copyable = scheme.value == "e4m3" and scheme.block not in (None, _TILE)
    if _get_mamba_group_count(config, layer) % rank_count and not is_copyable:
        return "it needs fp8, or a rank count that divides the number of groups, for Mamba layers"
    # A partition must consist of whole blocks and whole 32-bit words.
    alignment = 32 // scheme.value_type.bits if scheme.store == "u32" else 1
    if scheme.block not in (None, _ROW):
        alignment = max(alignment, scheme.block[-1])
    if layer.in_features != layer.spec.shape[-1] and layer.in_features % alignment:
        return f"it needs a multiple of {alignment} inputs on each rank of some layers"
    if scheme.block == _TILE and any(size % _TILE_SIZE for size in _list_tile_aligned_sizes(config, layer, rank_count)):
        return "it cannot fuse or partition layers whose parts end in a partial tile"
    return None


def _get_mamba_group_count(config: Config | None, layer: _Layer) -> int:
    """Returns 0 unless `layer` is the input projection of a Mamba-2 mixer."""
    if layer.kind is not LayerKind.PARTS or get_leaf_name(layer.name) != "in_proj":
        return 0
    return get_config_size(config, "mamba_n_groups", "mamba_ngroups", "n_groups") or 0


def _list_tile_aligned_sizes(config: Config | None, layer: _Layer, rank_count: int) -> list[int]:
    """Returns the row counts, on one rank, that must be whole tiles. Only the end of a whole layer may be partial."""
    if group_count := _get_mamba_group_count(config, layer):
        state_size = get_config_size(config, "mamba_d_state", "ssm_state_size", "state_size") or 0
        # The last part has one row for each head.
        return [group_count * state_size // rank_count, layer.out_features if rank_count > 1 else 0]
    if layer.kind is LayerKind.HALVES:
        return [layer.out_features // 2]
    if layer.kind is LayerKind.QKV:
        head_count = get_config_size(config, "num_attention_heads", "n_head") or 1
        hidden_size = get_config_size(config, "hidden_size", "n_embd") or layer.spec.shape[-1]
        head_size = get_config_size(config, "head_dim") or hidden_size // head_count
        # This tensor interleaves q, k and v by head, and vLLM reorders its scales like its rows.
        if get_leaf_name(layer.name) == "query_key_value":
            return [head_size]
        key_size = (layer.spec.shape[0] - head_count * head_size) // 2
        return [head_count * head_size // rank_count, max(head_size, key_size // rank_count)]
    is_leading = layer.kind is LayerKind.LEADING_PART if layer.kind else get_leaf_name(layer.name) in _LEADING_PARTS
    is_partitioned = rank_count > 1 and (layer.kind is LayerKind.COLUMN or layer.out_features != layer.spec.shape[0])
    return [layer.out_features] if is_leading or is_partitioned else []


def _get_scheme_case(scheme: Scheme) -> str | None:
    """Returns the test case that has the tensors and the loading code of `scheme`, or None if vLLM has no kernel."""
    if scheme.value_type.minifloat:
        return _FIXED_FORMAT_CASES.get(scheme) or _FLOAT_CASES.get(scheme.block)
    if scheme.block not in _INTEGER_BLOCKS:
        return None
    return "int8" if scheme.block == _ROW else "int4"


def _list_cases(
    config: Config | None, tensors: Sequence[TensorPlan], layers: list[_Layer], rank_count: int
) -> list[str]:
    """Returns the test cases that cover the output."""
    # Each of these becomes a config group, which vLLM must match by name if there are several.
    groups = dict.fromkeys((layer.spec.scheme, has_quantized_activations(layer.spec)) for layer in layers)
    kept_names = (tensor.name for tensor in tensors if not (tensor.is_quantized or tensor.keep_reason))
    features = {
        KEEP_CASE: any(kept_names),
        MIXED_CASE: len(groups) > 1,
        PARALLEL_CASE: rank_count > 1,
        _FUSED_EXPERTS_CASE: _has_resaved_experts(config, tensors),
    }
    scheme_cases = filter(None, (_get_scheme_case(scheme) for scheme, _ in groups))
    return [*dict.fromkeys(scheme_cases), *(case for case, is_used in features.items() if is_used)]


def _iter_untested_features(record: ArchitectureRecord | None, cases: list[str], layers: list[_Layer]) -> Iterator[str]:
    if record is None:
        yield "it has a model class for this architecture, but its loader could not be tested with one"
        return
    for case in (case for case in cases if case not in record.passed):
        yield f"this architecture was not tested with {_CASE_DESCRIPTIONS.get(case, case)}"
    if name := next((layer.name for layer in layers if layer.kind is None), None):
        yield f"layers such as {name} were not quantized in the test"
    tiled_layers = (layer for layer in layers if layer.spec.scheme.block == _TILE)
    if name := next((layer.name for layer in tiled_layers if layer.kind is LayerKind.PARTS), None):
        yield f"it splits {name} into parts, whose sizes must be multiples of {_TILE_SIZE}"
