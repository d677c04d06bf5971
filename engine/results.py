"""A thread-safe cache of finished tensors, bounded in bytes."""

import threading
from collections.abc import Hashable

from cachetools import LRUCache
from torch import Tensor

from turnout.heads.segments import Segment

ENTRY_OVERHEAD_BYTES = 1024  # The key, the tensor object and the cache's own links.


class ResultCache:
    def __init__(self, max_bytes: int) -> None:
        self._entries: LRUCache[Hashable, Tensor] = LRUCache(max_bytes, getsizeof=_size)
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Tensor | None:
        with self._lock:
            return self._entries.get(key)

    def put(self, key: Hashable, value: Tensor) -> None:
        with self._lock:
            if _size(value) <= self._entries.maxsize:
                self._entries[key] = value


def result_key(variant: Hashable, segment: Segment) -> Hashable:
    return variant, segment.key, segment.reads


def _size(value: Tensor) -> int:
    return value.untyped_storage().nbytes() + ENTRY_OVERHEAD_BYTES
