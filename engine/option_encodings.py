"""Remembering what a head makes of a list of options, which does not depend on the state."""

from uuid import uuid4

from torch import Tensor

from turnout.engine.results import ResultCache
from turnout.heads.formats.format import Options

DEFAULT_BYTES = 128 << 20
SHARE_OF_CACHE = 1 / 16


def option_cache(cache_gib: float | None) -> ResultCache:
    """One for all the heads of a `Decider`. It is in the host's memory, and fills only if a head encodes options."""
    return ResultCache(DEFAULT_BYTES if cache_gib is None else int(cache_gib * 2**30 * SHARE_OF_CACHE))


class OptionEncodings:
    """One head's entries in that cache. No other head sees them, nor does the same one once it is reloaded."""

    def __init__(self, cache: ResultCache) -> None:
        self._cache = cache
        self._head_id = uuid4().bytes

    def get(self, options: Options) -> Tensor | None:
        return self._cache.get((self._head_id, options.key))

    def put(self, options: Options, encoding: Tensor) -> None:
        self._cache.put((self._head_id, options.key), encoding)
