"""Device properties. The registry probes them, and kernels use them to decide which requests they support."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class DeviceProperties:
    """The field names are public: they are keys in the result of `capabilities()`."""

    name: str
    vendor: Literal["cpu", "nvidia", "amd", "other"]
    # Such as x86_64, sm_90 or gfx942.
    architecture: str
    driver: str | None = None
    libraries: Mapping[str, str] = field(default_factory=dict)
    # Maps a backend name to the reason that it cannot run on this device.
    unusable: Mapping[str, str] = field(default_factory=dict)
    # Maps a backend name and a target type to the error in the conversion from float32, or None if it is correct.
    conversions: Mapping[str, Mapping[str, str | None]] = field(default_factory=dict)
    # For a CPU: the instruction set extensions that the kernels use.
    features: tuple[str, ...] = ()

    @property
    def compute_capability(self) -> int:
        """The compute capability of an NVIDIA GPU, such as 90, or 0 for any other device."""
        return int(self.architecture.removeprefix("sm_")) if self.vendor == "nvidia" else 0
