"""Selects the batches that run directly on the event loop, because their kernels are faster than a thread dispatch."""

from collections.abc import Hashable

from quantmill.registry.devices import CPU
from quantmill.service.tensors.compute import choose_device
from quantmill.service.tensors.memory_estimate import Batch
from quantmill.service.tensors.operations import BatchOperation

# A compiled kernel processes this many bytes in microseconds.
_MAX_BATCH_BYTES = 256 << 10
_MAX_CACHE_ENTRIES = 256


class FastPathCache:
    """A batch qualifies after one with the same key has run on a thread, because the first run may compile kernels."""

    def __init__(self) -> None:
        self._keys: set[Hashable] = set()

    def has_batch(self, batch: Batch, operation: BatchOperation) -> bool:
        return _get_cache_key(batch, operation) in self._keys

    def add_batch(self, batch: Batch, operation: BatchOperation) -> None:
        """Must be called on the thread that converted `batch`."""
        key = _get_cache_key(batch, operation)
        if key is not None and choose_device(batch, operation) == CPU:
            if len(self._keys) >= _MAX_CACHE_ENTRIES:
                self._keys.clear()
            self._keys.add(key)


def _get_cache_key(batch: Batch, operation: BatchOperation) -> Hashable | None:
    byte_count = sum(problem.element_count * problem.dtype.itemsize for problem in batch.problems.values())
    selection = batch.body.selection
    byte_count += selection.checked_bytes if selection else 0
    if max(byte_count, batch.memory_bytes) > _MAX_BATCH_BYTES or operation.backend not in (None, "numba"):
        return None
    return operation, selection and selection.kernel_key, *batch.problems.values()
