"""Decoding requests' images off the event loop, with a bound on the memory that their pixels take."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from hashlib import sha256

from cachetools import LRUCache

from turnout.engine.futures import fail, settle
from turnout.heads.answers import Decision
from turnout.heads.errors import Overloaded, TurnoutError
from turnout.heads.images import Asset, DecodedImage
from turnout.heads.images.limits import MAX_REQUEST_PIXELS, check_request_pixels
from turnout.heads.questions import Request

THREADS = 2
MAX_WAITING_REQUESTS = 256
MAX_HELD_PIXELS = MAX_REQUEST_PIXELS  # By all the requests that are being answered.
BYTES_PER_PIXEL = 4
CACHE_BYTES = 256 << 20  # It holds the largest image that is allowed, or about 30 full-HD screenshots.


class ImageDecoder:
    """A request's pixels count from before they are decoded until it is answered. Others wait their turn, undecoded."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(THREADS, "turnout-images")
        self._places_in_queue = threading.Semaphore(MAX_WAITING_REQUESTS)
        self._budget = PixelBudget(MAX_HELD_PIXELS)
        self._cache_lock = threading.Lock()
        self._cache: LRUCache[bytes, DecodedImage] = LRUCache(CACHE_BYTES, _bytes_held)  # By the digest of the file.

    def submit(self, request: Request, ask: Callable[[Request], Future[Decision]]) -> Future[Decision]:
        """`ask` gets the request with its images decoded, on one of these threads. Cancelling reaches its future."""
        if not self._places_in_queue.acquire(blocking=False):
            raise Overloaded(f"{MAX_WAITING_REQUESTS} requests are waiting for their images to be decoded. Retry.")
        decision: Future[Decision] = Future()
        self._threads.submit(self._decode_and_ask, request, ask, decision)
        return decision

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._budget.close()

    def _decode_and_ask(
        self, request: Request, ask: Callable[[Request], Future[Decision]], decision: Future[Decision]
    ) -> None:
        self._places_in_queue.release()
        if decision.cancelled():
            return
        try:
            pixels = sum(asset.header().pixel_count for asset in request.all_assets)
            check_request_pixels(pixels)
            self._budget.take(pixels)
            try:
                # The caller may have left during the wait.
                asked = decision if decision.cancelled() else ask(self._with_decoded_images(request))
            except BaseException:
                self._budget.give_back(pixels)
                raise
            asked.add_done_callback(lambda _: self._budget.give_back(pixels))
            _pass_outcome_on(asked, decision)
        except Exception as error:
            fail(decision, error)

    def _with_decoded_images(self, request: Request) -> Request:
        images = [self._decoded(asset) for asset in request.images]
        assets = {reference: self._decoded(asset) for reference, asset in request.assets.items()}
        return request.model_copy(update={"images": images, "assets": assets})

    def _decoded(self, asset: Asset) -> Asset:
        key = sha256(asset.read_bytes()).digest()
        with self._cache_lock:
            image = self._cache.get(key)
        if image is None:
            image = asset.decode()
            with self._cache_lock:
                self._cache[key] = image
        return replace(asset, decoded=image)


class PixelBudget:
    def __init__(self, pixels: int) -> None:
        self._free = pixels
        self._is_closed = False
        self._freed = threading.Condition()
        self._turn = threading.Lock()  # Its holder is served next, so small requests cannot starve a large one.

    def take(self, pixels: int) -> None:
        with self._turn, self._freed:
            self._freed.wait_for(lambda: self._free >= pixels or self._is_closed)
            if self._is_closed:
                raise TurnoutError("The server is stopping. Retry.")
            self._free -= pixels

    def give_back(self, pixels: int) -> None:
        with self._freed:
            self._free += pixels
            self._freed.notify()

    def close(self) -> None:
        """A thread that went on waiting, as for an engine that is stuck, would keep the process from ending."""
        with self._freed:
            self._is_closed = True
            self._freed.notify()


def _bytes_held(image: DecodedImage) -> int:
    # Pillow's own structures take about a kilobyte, which matters for very small images.
    return BYTES_PER_PIXEL * image.pixels.width * image.pixels.height + len(image.data) + 1024


def _pass_outcome_on(asked: Future[Decision], decision: Future[Decision]) -> None:
    """`asked` is put in a list so that it can be taken out. Otherwise the two would keep each other's pixels alive."""
    only_asked = [asked]
    decision.add_done_callback(lambda _: only_asked.pop().cancel())
    asked.add_done_callback(lambda done: settle(decision, done.result))
