"""Lists of options that are encoded without the state. The same list comes again and again, so it is tokenised once."""

import threading
from collections.abc import Iterable
from hashlib import blake2b
from typing import Any

from cachetools import LRUCache
from pydantic_core import to_json

from turnout.heads.errors import TooManyTokens
from turnout.heads.formats.format import MAX_REQUEST_TOKENS, Options
from turnout.heads.segments import Segment

MAX_OPTIONS = 4096
REMEMBERED_TOKENS = 4 * MAX_REQUEST_TOKENS


class OptionLists:
    def __init__(self, max_option_tokens: int) -> None:
        self.max_option_tokens = max_option_tokens
        self._known: LRUCache[bytes, Options] = LRUCache(REMEMBERED_TOKENS, getsizeof=lambda known: known.tokens)
        self._lock = threading.Lock()

    def get(self, listed: Any, segments: Iterable[Segment]) -> Options:
        """`listed` is a JSON value that settles `segments`, which are drawn only if it is new."""
        key = blake2b(to_json(listed), digest_size=16).digest()
        with self._lock:
            known = self._known.get(key)
        if known is None:
            known = self._draw(key, segments)
            with self._lock:
                self._known[key] = known
        return known

    def _draw(self, key: bytes, segments: Iterable[Segment]) -> Options:
        drawn, total = [], 0
        for segment in segments:
            drawn.append(segment)
            total += len(segment.tokens)
            if segment.end > self.max_option_tokens or total > MAX_REQUEST_TOKENS:
                raise TooManyTokens(
                    f"criteria: an option has {len(segment.tokens):,} tokens, and brings the options to {total:,}; "
                    f"the limits are {self.max_option_tokens:,} and {MAX_REQUEST_TOKENS:,}."
                )
        return Options(key, drawn, total)
