"""Moves tensors between the host and a GPU through pinned memory. On the CPU, each function does nothing.

With a separate stream for each thread, one thread's copies overlap with other threads' kernels.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from quantmill.backends.constants import VECTOR_WIDTH
from quantmill.backends.dtypes import view_as_integers
from quantmill.backends.error_flags import synchronize_stream
from quantmill.backends.memory import allocate_tensor
from quantmill.registry.devices import CPU

# torch caches pinned memory instead of freeing it, so large tensors are transferred in chunks of this size.
_PINNED_BYTES = 32 << 20
# Up to this size, starting a transfer takes longer than concatenating the tensor with others.
_MAX_SHARED_BYTES = 256 << 10


def set_thread_stream(device: torch.device) -> None:
    """Makes a new CUDA stream on `device` the calling thread's current stream."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream(device))  # type: ignore[no-untyped-call]


def upload_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies asynchronously. A pinned `tensor` must not be modified until the stream is synchronized."""
    if tensor.device == device or tensor.is_pinned():
        return tensor.to(device, non_blocking=True)
    target = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    for chunk, source in zip(_split_into_chunks(target), _split_into_chunks(tensor.contiguous()), strict=True):
        chunk.copy_(source.pin_memory(), non_blocking=True)
    return target


def upload_tensors(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Small tensors share a transfer, and their copies share storage."""
    results = list(tensors)
    if device != CPU:
        for indices in group_transfers(tensors):
            _split_joined_tensor(results, indices, upload_tensor(_join_tensors(tensors, indices), device))
    return results


def download_tensors(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies tensors from one device to the host. Synchronizes once, or once for each chunk above 32 MiB in total."""
    results = list(tensors)
    if not tensors or (device := tensors[0].device) == CPU:
        return results
    groups = [(indices, _join_tensors(tensors, indices)) for indices in group_transfers(tensors)]
    if sum(tensor.nbytes for tensor in tensors) <= _PINNED_BYTES:
        for indices, joined in groups:
            _split_joined_tensor(results, indices, joined.to(CPU, non_blocking=True))
        synchronize_stream(device)
        return results
    for indices, joined in groups:
        target = allocate_tensor(joined.shape, joined.dtype, CPU)
        for chunk, source in zip(_split_into_chunks(target), _split_into_chunks(joined.contiguous()), strict=True):
            chunk.copy_(download_tensor(source))
        _split_joined_tensor(results, indices, target)
    return results


def download_tensor(tensor: Tensor) -> Tensor:
    return download_tensors([tensor])[0]


def group_transfers(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    """Yields, for each transfer, the indices of the tensors that share it."""
    shared: dict[torch.dtype, list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if tensor.nbytes > _MAX_SHARED_BYTES:
            yield [index]
        else:
            shared[tensor.dtype].append(index)
    for indices in shared.values():
        # Unaligned sizes are sorted last, because they would misalign the tensors after them.
        indices.sort(key=lambda index: tensors[index].nbytes % VECTOR_WIDTH != 0)
        group_size = _PINNED_BYTES // max(VECTOR_WIDTH, *(tensors[index].nbytes for index in indices))
        yield from (indices[start : start + group_size] for start in range(0, len(indices), group_size))


def _join_tensors(tensors: Sequence[Tensor], indices: list[int]) -> Tensor:
    if len(indices) == 1:
        return tensors[indices[0]]
    joined = torch.cat([view_as_integers(tensors[index]).reshape(-1) for index in indices])
    return joined.view(tensors[indices[0]].dtype)


def _split_joined_tensor(results: list[Tensor], indices: list[int], joined: Tensor) -> None:
    """Replaces the entries of `results` at `indices` with views of `joined`."""
    segments = [joined] if len(indices) == 1 else joined.split_with_sizes([results[index].numel() for index in indices])
    for index, segment in zip(indices, segments, strict=True):
        results[index] = segment.view(results[index].shape)


def _split_into_chunks(tensor: Tensor) -> tuple[Tensor, ...]:
    return tuple(torch.split(view_as_integers(tensor).view(-1), _PINNED_BYTES // tensor.element_size()))
