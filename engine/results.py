"""A thread-safe cache of finished tensors, bounded in bytes.

An engine keeps segments' vectors in one, and a `Decider` keeps its heads' encodings of option lists in another.
"""

import threading
from collections.abc import Hashable

from cachetools import LRUCache
from torch import Tensor

from turnout.heads.segments import Segment

ENTRY_OVERHEAD_BYTES = 1024  # The key, the tensor object and the cache's own links.


class ResultCache:
    def __init__(self, max_bytes: int) -> None:
        self._entries: LRUCache[Hashable, Tensor] = LRUCache(max_bytes, getsizeof=_size)
        self._hits = 0
        self._lock = threading.Lock()

    @property
    def hits(self) -> int:
        """How often `get` has found its key."""
        return self._hits

    def get(self, key: Hashable) -> Tensor | None:
        with self._lock:
            found = self._entries.get(key)
            if found is not None:
                self._hits += 1
            return found

    def put(self, key: Hashable, value: Tensor) -> None:
        """A tensor that is larger than the whole cache is not kept."""
        with self._lock:
            if _size(value) <= self._entries.maxsize:
                self._entries[key] = value

    def remove(self, key: Hashable) -> None:
        with self._lock:
            self._entries.pop(key, None)


def result_key(variant: Hashable, segment: Segment) -> Hashable:
    """All that a segment's vectors depend on: the weights, the tokens up to its end, and the spans that are read."""
    return variant, segment.key, segment.reads


def _size(value: Tensor) -> int:
    return value.untyped_storage().nbytes() + ENTRY_OVERHEAD_BYTES
