"""Parses adapter_config.json, and rejects each setting that a merge of plain low-rank updates would get wrong."""

import math
import re
import reprlib
from dataclasses import dataclass
from typing import Any, Self

from quantmill.checkpoint.architectures.model_config import Config
from quantmill.checkpoint.storage.model_directory import ADAPTER_CONFIG_FILE
from quantmill.formats.errors import CheckpointError

MERGE_ADVICE = "merge it with peft's merge_and_unload(), and quantize the result"
# The valid types of each key that the merge reads.
_KEY_TYPES: dict[str, tuple[type, ...]] = {
    "r": (int,),
    "lora_alpha": (int, float),
    "task_type": (str,),
    **dict.fromkeys(("rank_pattern", "alpha_pattern", "auto_mapping"), (dict,)),
    **dict.fromkeys(("modules_to_save", "target_parameters"), (list,)),
    **dict.fromkeys(("use_rslora", "fan_in_fan_out", "ensure_weight_tying"), (bool,)),
}
# These affect only training, or select modules, which the adapter's tensor names show too.
_IGNORED_KEYS = frozenset(
    """peft_type peft_version base_model_name_or_path revision inference_mode target_modules exclude_modules bias
    layers_to_transform layers_pattern lora_dropout init_lora_weights megatron_core loftq_config eva_config corda_config
    astra_config lora_ga_config qalora_group_size runtime_config modules_to_tie target_modules_to_tie merge_weights
    unsloth_fixed""".split()  # noqa: SIM905
)
_VARIANT_NAMES = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "lora_bias": "LoRA with a bias in lora_B",
    "alora_invocation_tokens": "activated LoRA",
    "trainable_token_indices": "LoRA with trainable tokens",
    "layer_replication": "LoRA with replicated layers",
}
# The other initializations, such as PiSSA, OLoRA, CorDA and LoftQ, also modify the base model's weights.
_SUPPORTED_INITIALIZATIONS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_DEFAULT_RANK = _DEFAULT_ALPHA = 8


@dataclass(frozen=True)
class LoraConfig:
    r: int = _DEFAULT_RANK
    lora_alpha: float = _DEFAULT_ALPHA
    task_type: str | None = None
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    auto_mapping: dict[str, Any] | None = None
    modules_to_save: list[str] | None = None
    target_parameters: list[str] | None = None
    use_rslora: bool = False
    fan_in_fan_out: bool = False
    ensure_weight_tying: bool = False

    @classmethod
    def parse_json(cls, config: Config, label: str) -> Self:
        _check_supported(config, label)
        values = {key: config[key] for key in _KEY_TYPES if config.get(key) is not None}
        for key, value in values.items():
            if type(value) not in _KEY_TYPES[key] or not _is_valid_value(key, value):
                raise CheckpointError(f"{ADAPTER_CONFIG_FILE} of {label} has an invalid {key}: {reprlib.repr(value)}")
        return cls(**values)

    def get_rank(self, module: str, parameter: str) -> int:
        return int(self._match_pattern(self.rank_pattern, module, parameter, self.r))

    def get_scaling(self, module: str, parameter: str) -> float:
        rank, alpha = (
            self.get_rank(module, parameter),
            self._match_pattern(self.alpha_pattern, module, parameter, self.lora_alpha),
        )
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def is_saved_module(self, tensor_name: str) -> bool:
        """Returns whether peft trained a separate copy of the tensor, which is no longer tied to any other."""
        return any(f"{module}." in tensor_name for module in self.modules_to_save or ())

    def _match_pattern(self, patterns: dict[str, Any] | None, module: str, parameter: str, default: float) -> float:
        """The first regular expression that matches a suffix of whole name components applies."""
        name = f"{module}.{parameter}"
        is_targeted = any(f".{name}".endswith(f".{target}") for target in self.target_parameters or ())
        key = name if is_targeted or parameter != "weight" else module
        matches = (value for pattern, value in (patterns or {}).items() if _compile_pattern(pattern).fullmatch(key))
        return next(matches, default)


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?:.*\.)?(?:{pattern})")


def _is_valid_value(key: str, value: Any) -> bool:
    if key == "r":
        return type(value) is int and 0 < value < 1 << 31
    if key == "lora_alpha":
        return type(value) in (int, float) and abs(value) < 1 << 63
    if key.endswith("_pattern"):
        try:
            list(map(_compile_pattern, value))
        except re.error:
            return False
        return all(_is_valid_value("r" if key == "rank_pattern" else "lora_alpha", entry) for entry in value.values())
    return not isinstance(value, list) or all(isinstance(entry, str) for entry in value)


def _check_supported(config: Config, label: str) -> None:
    if (peft_type := config.get("peft_type")) != "LORA":
        raise CheckpointError(
            f"the adapter {label} has peft_type={peft_type!r}, and only 'LORA' is merged; if its method changes "
            f"weights, {MERGE_ADVICE}; otherwise quantize the base model alone"
        )
    if (initialization := config.get("init_lora_weights")) not in _SUPPORTED_INITIALIZATIONS:
        raise CheckpointError(
            f"the adapter {label} has init_lora_weights={initialization!r}, so it was trained on modified base "
            f"weights; convert it with peft's path_initial_model_for_weight_conversion, or {MERGE_ADVICE}"
        )
    # peft's convention is that a null, false or empty value disables a feature.
    for key, value in config.items():
        if key not in _KEY_TYPES and key not in _IGNORED_KEYS and (value or (value == 0 and value is not False)):
            setting = f"{key}={reprlib.repr(value)}"
            if key in _VARIANT_NAMES:
                raise CheckpointError(f"the adapter {label} is {_VARIANT_NAMES[key]} ({setting}); {MERGE_ADVICE}")
            raise CheckpointError(
                f"the adapter {label} has the unsupported setting {setting}; remove it from {ADAPTER_CONFIG_FILE} "
                f"if it does not change the result, or {MERGE_ADVICE}"
            )
