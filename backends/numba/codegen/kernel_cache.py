"""Adds checksums to Numba's disk cache, which raises on a truncated file and executes corrupt machine code."""

# mypy: allow-subclassing-any

import hashlib
import pickle
from collections.abc import Callable
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile


class VerifiedCache(FunctionCache):
    """A corrupt file is a cache miss, so the kernel is recompiled and the file is replaced."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        source_stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _VerifiedCacheFile(self.cache_path, self._impl.filename_base, source_stamp)


class _VerifiedCacheFile(IndexDataCacheFile):
    def save(self, key: Any, data: Any) -> None:
        # The key is stored with the data, because a rebuilt index can point at another signature's file.
        payload = self._dump((key, data))
        super().save(key, (hashlib.sha256(payload).digest(), payload))

    def load(self, key: Any) -> Any:
        try:
            checksum, payload = super().load(key) or (None, b"")
            if checksum != hashlib.sha256(payload).digest():
                return None
        # Unpickling a corrupt file can raise any exception.
        except Exception:
            return None
        stored_key, data = pickle.loads(payload)
        return data if stored_key == key else None

    def _load_index(self) -> dict[Any, str]:
        try:
            return dict(super()._load_index())
        except Exception:
            return {}
