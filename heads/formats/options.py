"""Lists of options that are encoded without the state. The same list comes again and again, so it is tokenised once."""

import threading
from collections.abc import Callable, Iterable
from hashlib import blake2b
from typing import Any, Generic, TypeVar

from cachetools import LRUCache
from pydantic_core import to_json

from turnout.heads.errors import TooManyTokens
from turnout.heads.formats.format import MAX_REQUEST_TOKENS, Options
from turnout.heads.segments import Segment

MAX_OPTIONS = 4096
REMEMBERED_TOKENS = 4 * MAX_REQUEST_TOKENS

Drawn = TypeVar("Drawn", bound=Options)


class RememberedLists(Generic[Drawn]):
    """The lists that came last, up to a number of tokens. Safe to share between threads."""

    def __init__(self) -> None:
        self._known: LRUCache[bytes, Drawn] = LRUCache(REMEMBERED_TOKENS, getsizeof=lambda known: known.tokens)
        self._lock = threading.Lock()

    def get(self, listed: Any, draw: Callable[[bytes], Drawn]) -> Drawn:
        """`listed` is a JSON value that settles the options. `draw` is given its key, and only if it is new."""
        key = blake2b(to_json(listed), digest_size=16).digest()
        with self._lock:
            known = self._known.get(key)
        if known is None:
            known = draw(key)
            with self._lock:
                self._known[key] = known
        return known


class OptionLists:
    def __init__(self, max_option_tokens: int) -> None:
        self.max_option_tokens = max_option_tokens
        self._lists = RememberedLists[Options]()

    def get(self, listed: Any, segments: Iterable[Segment]) -> Options:
        """`listed` is a JSON value that settles `segments`, which are drawn only if it is new."""
        return self._lists.get(listed, lambda key: self._draw(key, segments))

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
