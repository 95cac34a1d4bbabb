"""Candidate arguments for a model's `forward`. Text alone comes first, because most multimodal models accept it."""

import inspect

import torch

from tests.checkpoint.sweep.configs import MIN_SPECIAL_TOKEN_ID

TOKENS = torch.randint(5, MIN_SPECIAL_TOKEN_ID // 2, (1, 16), generator=torch.Generator().manual_seed(0))


def generate_candidate_inputs(model):
    config, argument_names = model.config, inspect.signature(model.forward).parameters
    text = {key: TOKENS for key in ("input_ids", "decoder_input_ids") if key in argument_names}
    text |= {"use_cache": False} if "use_cache" in argument_names else {}
    if build_inputs := _EXTRA_INPUT_BUILDERS.get(config.model_type):
        yield text | build_inputs(config)
        return
    if "input_ids" in text:
        yield text
        yield text | {"attention_mask": torch.ones_like(TOKENS)}
    shapes = {"input_values": [(1, 4000)]}
    if isinstance(
        size := getattr(getattr(config, "vision_config", getattr(config, "encoder", config)), "image_size", None), int
    ):
        shapes["pixel_values"] = [(1, 3, size, size)]
    shapes["input_features"] = [(1, getattr(config, "num_mel_bins", 80), 256), (1, 32, 80)]
    for key in shapes:
        for shape in shapes[key] if key in argument_names else ():
            yield text | {key: _generate_noise(*shape)}


def _generate_noise(*shape):
    return torch.randn(shape).bfloat16()


def _generate_image(config, *batch_shape):
    size = config.vision_config.image_size
    return {"pixel_values": _generate_noise(*batch_shape, 3, size, size)}


def _build_query_inputs(config, *batch_shape):
    return _generate_image(config, *batch_shape) | {"qformer_input_ids": TOKENS}


def _build_kosmos_inputs(config):
    mask = (torch.arange(TOKENS.numel()) < config.latent_query_num).long()[None]
    return _generate_image(config, 1) | {"image_embeds_position_mask": mask}


def _build_patch_inputs(config):
    """Each patch starts with its row and column."""
    patches = _generate_noise(1, 8, config.vision_config.patch_embed_hidden_size)
    return {"flattened_patches": torch.cat([torch.ones(1, 8, 2).bfloat16(), patches], -1)}


# The model types that require more than tokens and one image or audio tensor.
_EXTRA_INPUT_BUILDERS = {
    "idefics": lambda config: _generate_image(config, 1, 1) | {"image_attention_mask": torch.ones(1, 16, 1).long()},
    "instructblip": lambda config: _build_query_inputs(config, 1),
    "instructblipvideo": lambda config: _build_query_inputs(config, 1, 1),
    "kosmos-2": _build_kosmos_inputs,
    "pix2struct": _build_patch_inputs,
    "voxtral_realtime": lambda _: {"input_features": _generate_noise(1, 128, 128)},
    "udop": lambda _: {"bbox": torch.zeros(1, 16, 4).bfloat16(), "attention_mask": torch.ones_like(TOKENS)},
}
