"""Writes checkpoints of any size with random weights."""

import json
import os

import torch

from quantmill.ops.files.safetensors_header import TensorSpec, build_header


def write_model(directory, shapes, shard_count=1):
    directory.mkdir()
    config = {"model_type": "llama", "dtype": "bfloat16", "hidden_size": next(iter(shapes.values()))[-1]}
    (directory / "config.json").write_text(json.dumps(config))
    weight_map = {
        name: f"model-{index % shard_count + 1:05}-of-{shard_count:05}.safetensors" for index, name in enumerate(shapes)
    }
    (directory / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    for file_name in set(weight_map.values()):
        _write_shard(
            directory / file_name, {name: shape for name, shape in shapes.items() if weight_map[name] == file_name}
        )
    return directory


def _write_shard(path, shapes):
    header_bytes, header = build_header({name: TensorSpec(torch.bfloat16, shape) for name, shape in shapes.items()}, {})
    noise = (torch.randn(1 << 23) * 0.02).bfloat16().view(torch.uint8).numpy().data
    with path.open("wb") as file:
        file.write(header_bytes)
        while file.tell() < header.file_size:
            file.write(noise[: header.file_size - file.tell()])
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
