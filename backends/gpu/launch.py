"""A GPU kernel launch as plain data, which either backend can run and the emulation worker can unpickle."""

from typing import Any, NamedTuple


class KernelConfig(NamedTuple):
    """A kernel's compile-time parameters. CUDA kernels are also specialized on the code, scale and search formats."""

    kernel_name: str
    # Offsets and counts are 64-bit integers.
    use_int64_indices: bool
    dtype: str = "f32"
    bits: int = 8
    float_codes: bool = False
    two_level: bool = False
    power_of_two_scales: bool = False
    # Strided and tiled kernels only. Vector kernels access `data` in vectors, regardless of the word size.
    codes_per_word: int = 1
    # The target type of the hardware float32 conversion instruction; empty to convert with integer arithmetic.
    conversion: str = ""
    # Scales are derived from the `scale_input` buffer, not from an amax that the kernel computes.
    has_scale_input: bool = False
    # The search weights each column's error by `importance`.
    weighted: bool = False
    # A thread block processes `tile_count` tiles of `height` by `width` elements; a strided kernel, `tile_count` words.
    # In a matmul these three are the number of weight rows, of tokens, and of codes that share a scale.
    # With feedback, `width` is the block width, rounded up to a power of two.
    thread_count: int = 256
    tile_count: int = 1
    height: int = 1
    width: int = 1
    # The tensor is processed as a single row.
    flat: bool = False
    # Tiled kernels only, relative to a row-major tensor: words are packed along the row axis; `data` is column-major.
    packed_rows: bool = False
    transposed_data: bool = False
    # gemm only: the number of K steps whose loads are in flight at once.
    stage_count: int = 1
    # gemm only: the product of a code and its scale is represented as the sum of two 16-bit terms.
    splits_weights: bool = False


class Launch(NamedTuple):
    """All launch parameters except the buffer addresses, which each call supplies."""

    config: KernelConfig
    grid: int
    buffer_names: tuple[str, ...]
    # The values are ints, floats, and the named tuples of `backends.constants`.
    constants: dict[str, Any]


class BufferDescriptor(NamedTuple):
    """Locates a tensor within a storage that is sent to the emulation worker."""

    storage_address: int
    offset: int
    item_size: int
