"""Builds the module patterns of a compressed-tensors config.

Loaders add and remove prefixes such as `model.`, so a stored name can differ from the name in memory. A pattern on the
suffix matches both.
"""

import re
from collections.abc import Collection, Iterable, Iterator

from quantmill.checkpoint.architectures.layers import KEPT_SUBMODELS, TIED_HEADS, get_experts_module, get_leaf_name

SUBMODEL_PATTERN = re.compile(rf"(?:^|\.)({'|'.join(KEPT_SUBMODELS.values())})\.")
# Linear layers that a loader builds without a stored weight of that name: heads, and routers that it renames.
# The split leaves the alternatives inside parentheses whole.
_ADDED_BY_LOADERS = re.split(r"\|(?![^(]*\))", rf"{TIED_HEADS}|classifier|score|qa_outputs|pooler\.dense|router")
# vLLM looks up a layer's experts by the projections of expert 0, and by its own names for them.
_ANY_PROJECTION = r"\.\d+\.\w+"
# Sibling modules that vLLM may look up although no weight has their name: fused layers, and a v that reuses k.
_IMPLIED_SIBLINGS = {"k_proj": ("v_proj", "qkv_proj"), "gate_proj": ("gate_up_proj",)}


def build_target_list(modules: Collection[str], other_modules: Collection[str]) -> list[str]:
    """Returns patterns that match `modules`, which share a scheme, and none of the quantized `other_modules`."""
    if not other_modules:
        # vLLM's output head is not a `Linear`.
        return [
            "Linear",
            *_build_patterns([module for module in modules if module.endswith(("lm_head", "embed_out"))], ()),
        ]
    modules, other_modules = _add_implied_siblings(modules, other_modules)
    layers, experts = _group_experts(modules, other_modules)
    # transformers reads the experts with the first group whose patterns contain "experts", and the other layers with
    # the first group whose patterns do not. The character class hides that substring of `shared_experts`.
    dense_layers = [layer for layer in layers if not get_experts_module(layer)]
    return [
        *_build_patterns(experts, _list_experts_modules(other_modules), _ANY_PROJECTION),
        *_build_patterns(set(layers).difference(dense_layers), other_modules),
        *(
            pattern.replace("experts", "expert[s]") if pattern.startswith("re:") else pattern
            for pattern in _build_patterns(dense_layers, other_modules)
        ),
    ]


def build_ignore_list(kept: Collection[str], quantized: Collection[str]) -> list[str]:
    """Returns patterns for all unquantized linear layers and experts. A loader initializes unlisted ones randomly."""
    quantized_submodels = {match[1] for module in quantized if (match := SUBMODEL_PATTERN.search(module))}
    submodels = {
        module: match[1]
        for module in kept
        if (match := SUBMODEL_PATTERN.search(module)) and match[1] not in quantized_submodels
    }
    kept_modules, quantized = _add_implied_siblings([module for module in kept if module not in submodels], quantized)
    layers, experts = _group_experts(kept_modules, quantized)
    quantized_suffixes = {".".join(module.split(".")[-count:]) for module in quantized for count in (1, 2)}
    added_names = [name for name in _ADDED_BY_LOADERS if not any(map(re.compile(name).fullmatch, quantized_suffixes))]
    return [
        *sorted({"lm_head", *kept}.difference(quantized)),
        *([rf"re:(.*\.)?({'|'.join(added_names)})$"] if added_names else []),
        *sorted({rf"re:(.*\.)?{name}\..*" for name in submodels.values()}),
        *_build_patterns(experts, _list_experts_modules(quantized), r"(\..*)?"),
        *(pattern for pattern in _build_patterns(layers, quantized) if pattern not in kept),
    ]


def _add_implied_siblings(modules: Collection[str], other_modules: Collection[str]) -> tuple[set[str], set[str]]:
    """Returns both collections with their implied siblings. A name that would be in both is not added to either."""
    siblings, other_siblings = (
        {
            name.removesuffix(leaf) + sibling
            for name in names
            if (leaf := get_leaf_name(name)) in _IMPLIED_SIBLINGS and not get_experts_module(name)
            for sibling in _IMPLIED_SIBLINGS[leaf]
        }
        for names in (modules, other_modules)
    )
    return (
        siblings.difference(other_modules, other_siblings).union(modules),
        other_siblings.difference(modules, siblings).union(other_modules),
    )


def _group_experts(modules: Collection[str], other_modules: Collection[str]) -> tuple[list[str], set[str]]:
    """Returns the layers of `modules` to match one by one, and the experts modules that hold all the others."""
    experts = _list_experts_modules(modules) - _list_experts_modules(other_modules)
    return [module for module in modules if (get_experts_module(module) or module) not in experts], experts


def _list_experts_modules(modules: Iterable[str]) -> set[str]:
    names = (name if name.rpartition(".")[2] == "experts" else get_experts_module(name) for name in modules)
    return set(filter(None, names))


def _build_patterns(modules: Iterable[str], other_modules: Collection[str], child_pattern: str = "") -> list[str]:
    """Returns, for each of `modules`, a pattern on its shortest suffix that none of `other_modules` has."""
    excluded_suffixes = {suffix for other in other_modules for suffix in _iter_suffixes(other)}
    patterns = set()
    for module in modules:
        if suffix := next((suffix for suffix in _iter_suffixes(module) if suffix not in excluded_suffixes), None):
            patterns.add(rf"re:(.*\.)?{re.escape(suffix)}{child_pattern}$")
        else:
            patterns.add(f"re:{re.escape(module)}{child_pattern}$" if child_pattern else module)
    return sorted(patterns)


def _iter_suffixes(module: str) -> Iterator[str]:
    parts = module.split(".")
    return (".".join(parts[start:]) for start in reversed(range(len(parts))))
