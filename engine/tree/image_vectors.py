"""From the views of images in a pass to their vectors: resizing, the vision tower, and a cache of its outputs."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from weakref import WeakKeyDictionary

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from turnout.engine.batching.views import ViewPart
from turnout.engine.models.towers import Tower
from turnout.engine.results import ResultCache
from turnout.heads.formats.image_layouts import Pixels
from turnout.heads.segments import View

RESIZING_THREADS = 2
IMAGES_RESIZED_AHEAD = 4
RESIZED_IMAGES_KEPT = 2 * IMAGES_RESIZED_AHEAD  # The tiles of an image may be encoded over several passes.


class ImageVectors:
    """Safe to share between threads. It caches nothing until `keep_up_to` gives it room.

    No adapter changes the tower, so all variants share the cache.
    """

    def __init__(self, tower: Tower, multiplications_per_row: int) -> None:
        """`multiplications_per_row` is what a token costs in the language model."""
        self.tower = tower
        self._rows_per_token = tower.multiplications / multiplications_per_row
        self._cache = ResultCache(0)
        self._lock = threading.Lock()  # Guards the two below.
        # Views of which passes have taken only the first tokens. Whatever the cache's size, the next pass must not
        # encode them again. They go when their last token is taken, or with their request.
        self._begun: WeakKeyDictionary[View, Tensor] = WeakKeyDictionary()
        self._resized: LRUCache[bytes, Future[Sequence[Pixels]]] = LRUCache(RESIZED_IMAGES_KEPT)
        self._resizing = ThreadPoolExecutor(RESIZING_THREADS, "turnout-resize")

    def keep_up_to(self, cache_bytes: int) -> None:
        self._cache = ResultCache(cache_bytes)

    def cost(self, view: View) -> int:
        """The tower's work for this view, in rows of a pass that would take as long. It is 0 if that work is done."""
        return 0 if self._known(view) is not None else round(view.token_count * self._rows_per_token)

    def resize_ahead(self, views: Iterable[View]) -> None:
        """Starts on the first few images that will need the tower, on other threads, while the device is busy."""
        started = set[bytes]()
        for view in views:
            if view.image_key not in started and self._known(view) is None:
                self._start_resizing(view)
                started.add(view.image_key)
                if len(started) == IMAGES_RESIZED_AHEAD:
                    return

    def of(self, parts: Sequence[ViewPart]) -> Tensor:
        """[the parts' tokens, width], on the device."""
        views = {part.view.key: part.view for part in parts}
        vectors: dict[bytes, Tensor] = {}
        new_by_image: dict[bytes, list[View]] = defaultdict(list)
        for key, view in views.items():
            if (known := self._known(view)) is not None:
                vectors[key] = known
            else:
                new_by_image[view.image_key].append(view)
        for new in new_by_image.values():
            for view, encoded in zip(new, self._encode(new), strict=True):
                vectors[view.key] = encoded.clone()  # A slice would keep all the image's tiles alive in the cache.
                self._cache.put(view.key, vectors[view.key])
        with self._lock:
            for part in parts:
                if part.ends_view:
                    self._begun.pop(part.view, None)
                else:
                    self._begun[part.view] = vectors[part.view.key]
        return torch.cat([vectors[part.view.key][part.first : part.first + part.count] for part in parts])

    def forget(self, views: Iterable[View]) -> None:
        """For the views of a pass that failed, since they may be why it did."""
        with self._lock:
            for view in views:
                self._cache.remove(view.key)
                self._begun.pop(view, None)
                self._resized.pop(view.image_key, None)

    def _known(self, view: View) -> Tensor | None:
        cached = self._cache.get(view.key)
        with self._lock:
            return self._begun.get(view) if cached is None else cached

    def _encode(self, views: list[View]) -> Tensor:
        """[views, tokens, width], for views of one image."""
        pixels_by_number = self._start_resizing(views[0]).result()
        if any(view.number == len(pixels_by_number) - 1 for view in views):  # No later pass will need its pixels.
            with self._lock:
                self._resized.pop(views[0].image_key, None)
        pixels = torch.from_numpy(np.stack([pixels_by_number[view.number] for view in views]))
        return self.tower(pixels.to(self.tower.device))

    def _start_resizing(self, view: View) -> Future[Sequence[Pixels]]:
        with self._lock:
            if view.image_key not in self._resized:
                self._resized[view.image_key] = self._resizing.submit(view.cut_image)
            return self._resized[view.image_key]
