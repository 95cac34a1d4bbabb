"""Speeds up importing torch and Numba, which takes half of a small job's time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def freeze_imports() -> Iterator[None]:
    """Excludes the objects created in the block from garbage collection, because modules live until process exit."""
    gc.disable()
    try:
        yield
        from quantmill.backends.thread_budget import apply_cpu_quota

        apply_cpu_quota()
    finally:
        gc.freeze()
        gc.enable()
