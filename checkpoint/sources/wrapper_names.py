"""Removes the components that training wrappers add to the names of a model's tensors."""

from collections.abc import Mapping

from quantmill.checkpoint.architectures.model_config import Config
from quantmill.formats.errors import CheckpointError

# The attributes under which torch.compile, FSDP, activation checkpointing and Lightning hold the wrapped module.
_PRIVATE_WRAPPERS = frozenset(
    {"_orig_mod", "_fsdp_wrapped_module", "_fpw_module", "_checkpoint_wrapped_module", "_forward_module"}
)
# The attribute of DistributedDataParallel and DeepSpeed.
_PARALLEL_WRAPPER = "module"
PEFT_PREFIX = "base_model.model."
_FLAT_PARAMETERS = ("_flat_param", "flat_param")


def remove_wrapper_names[Value](
    tensors: Mapping[str, Value], label: str, config: Config
) -> tuple[dict[str, Value], list[str]]:
    """Returns the renamed tensors and the removed wrappers.

    Remote code can have a submodule named like a wrapper, and LeViT has. There, a public name is removed only if all
    names start with it.
    """
    is_ambiguous = "auto_map" in config or config.get("model_type") == "levit"
    wrappers = _PRIVATE_WRAPPERS if is_ambiguous else _PRIVATE_WRAPPERS | {_PARALLEL_WRAPPER}
    new_names, removed_wrappers = {}, set()
    for name in tensors:
        *modules, leaf = name.split(".")
        if leaf in _FLAT_PARAMETERS:
            raise CheckpointError(f"{label} has FSDP's flattened parameter {name!r}; save a FULL_STATE_DICT instead")
        removed_wrappers |= {f"{wrapper}." for wrapper in wrappers.intersection(modules)}
        new_names[name] = ".".join([*(module for module in modules if module not in wrappers), leaf])
    has_prefix = all if is_ambiguous else any
    while new_names and (
        prefixes := [
            prefix
            for prefix in (PEFT_PREFIX, f"{_PARALLEL_WRAPPER}.")
            if has_prefix(name.startswith(prefix) for name in new_names.values())
        ]
    ):
        removed_wrappers.add(prefixes[0])
        new_names = {name: new_name.removeprefix(prefixes[0]) for name, new_name in new_names.items()}
    old_names: dict[str, str] = {}
    for name, new_name in new_names.items():
        if old_names.setdefault(new_name, name) != name:
            raise CheckpointError(
                f"{label} has both {old_names[new_name]!r} and {name!r}, which differ only by a training wrapper; "
                "save the unwrapped model"
            )
    return {new_name: tensors[name] for new_name, name in old_names.items()}, sorted(removed_wrappers)
