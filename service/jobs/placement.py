"""Selects the device for a job. Each device runs one job at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

from quantmill.checkpoint.planning.options import RunOptions
from quantmill.registry.devices import can_use_gpu

_CLUSTER = "cluster"
PlacementKey = tuple[tuple[str, str], ...]


def get_placement_key(options: Mapping[str, Any]) -> PlacementKey:
    """Returns the items of `options` that `list_device_slots` reads."""
    return tuple((name, options[name].lower()) for name in ("device", "backend") if name in options)


def list_device_slots(options: Mapping[str, Any], gpus: Sequence[str], on_ray: bool) -> dict[str, str]:
    """Maps each eligible device slot, in order of preference, to the job's `device` option on that slot."""
    device, backend = str(options.get("device", RunOptions.device)).lower(), options.get("backend", "").lower()
    if on_ray:
        return {_CLUSTER: device}
    if device in gpus:
        return {device: device}
    if gpus and (device in ("cuda", "gpu") or (device == "auto" and can_use_gpu(backend))):
        return {gpu: gpu for gpu in gpus}
    # A job whose GPU has become unavailable also gets this slot, and then fails with a device error.
    return {"cpu": "cpu" if device == "auto" else device}
