"""Answering a request that came before from memory, with no tokenising, no head and no turn on the engine's thread."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from typing import Self
from uuid import uuid4
from weakref import WeakKeyDictionary

from cachetools import LRUCache
from pydantic_core import PydanticSerializationError, from_json, to_json

from turnout.engine import Decider
from turnout.engine.loading import Served
from turnout.engine.option_encodings import SHARE_OF_CACHE
from turnout.heads.answers import Decision
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import Request

DEFAULT_BYTES = 32 << 20
ENTRY_OVERHEAD_BYTES = 640  # The key, the objects around the JSON, and the cache's own links.


@dataclass(frozen=True, slots=True)
class _Remembered:
    answers_json: bytes  # As JSON, their size is known, and no reader can change them for the next.
    without_answers: Decision

    @classmethod
    def of(cls, decision: Decision) -> Self:
        return cls(to_json(decision.answers), replace(decision, answers={}))

    def decision(self) -> Decision:
        return replace(self.without_answers, answers=from_json(self.answers_json))

    def size_bytes(self) -> int:
        return len(self.answers_json) + ENTRY_OVERHEAD_BYTES


class RecentDecisions:
    """Stands in front of a `Decider`, and keeps its latest decisions up to a size in bytes. Any thread may use it.

    A decision depends on nothing but the request and the loaded decider, so it holds until a reload. Refusals are not
    kept, and neither is a request's state.
    """

    def __init__(self, decider: Decider, on_repeat: Callable[[int], None]) -> None:
        """`on_repeat` is told how many questions were answered from memory, by one thread at a time."""
        self._decider = decider
        self._on_repeat = on_repeat
        cache_gib = decider.settings.cache_gib
        max_bytes = DEFAULT_BYTES if cache_gib is None else min(DEFAULT_BYTES, cache_gib * 2**30 * SHARE_OF_CACHE)
        self._lock = threading.Lock()  # Guards the two fields below.
        self._decisions: LRUCache[bytes, _Remembered] = LRUCache(max_bytes, getsizeof=_Remembered.size_bytes)
        # Keys name a decider by a random id. With the decider itself in them, its weights would outlive a reload.
        self._decider_ids: WeakKeyDictionary[Served, bytes] = WeakKeyDictionary()

    def submit(self, request: Request, model: str | None) -> Future[Decision]:
        """As `Decider.submit`. For a request that came before, the future is done already."""
        served = self._decider.find(model)
        # The decider words the refusal. There may be none, if a reload has closed this engine since `find`.
        key = self._key(served, request) if _takes_requests(served) else None
        if key is None:
            return self._decider.submit(request, model)
        with self._lock:
            remembered = self._decisions.get(key)
            if remembered:
                self._on_repeat(len(request.questions))
        if remembered:
            known: Future[Decision] = Future()
            known.set_result(remembered.decision())
            return known
        pending = self._decider.submit(request, model)
        pending.add_done_callback(partial(self._remember, key))
        return pending

    def _key(self, served: Served, request: Request) -> bytes | None:
        """None if the request cannot be remembered. JSON keeps the order of keys, and tells 1 from 1.0 and true."""
        if request.has_images:  # Writing them out would take longer than finding their vectors in the engine's cache.
            return None
        try:
            request_json = to_json(request)
        except PydanticSerializationError:  # A lone surrogate, which the decider refuses in its own words.
            return None
        with self._lock:
            if served not in self._decider_ids:
                self._decider_ids[served] = uuid4().bytes
            decider_id = self._decider_ids[served]
        return decider_id + sha256(request_json).digest()

    def _remember(self, key: bytes, done: Future[Decision]) -> None:
        if done.cancelled() or done.exception():
            return
        remembered = _Remembered.of(done.result())
        with self._lock:
            if remembered.size_bytes() <= self._decisions.maxsize:
                self._decisions[key] = remembered


def _takes_requests(served: Served) -> bool:
    try:
        served.engine.check_accepting()
    except TurnoutError:
        return False
    return True
