"""Named schemes, one for each format that model loaders read."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Preset:
    name: str
    # The equivalent scheme name in llm-compressor.
    alias: str
    definition: str


PRESETS = {
    preset.name: preset
    for preset in (
        Preset("int8", "W8A16", "q8s,block=row,scale=bf16"),
        Preset("int4", "W4A16", "q4f,block=128,scale=bf16"),
        Preset("fp8", "FP8_DYNAMIC", "e4m3,block=row,scale=bf16,store=native"),
        Preset("fp8-block", "FP8_BLOCK", "e4m3,block=128x128,scale=bf16,store=native"),
        Preset("mxfp8", "MXFP8A16", "e4m3,block=32,scale=ue8m0,store=native"),
        Preset("mxfp4", "MXFP4A16", "e2m1,block=32,scale=ue8m0,store=native"),
        Preset("nvfp4", "NVFP4A16", "e2m1,block=16,scale=ue4m3,two_level=true,store=native"),
    )
}
