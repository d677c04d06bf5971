"""`Decider`: requests in, answers out. The server and the command line both sit on it."""

import re
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, Self

import torch

from turnout.engine import answering
from turnout.engine.counters import Statistics
from turnout.engine.interface import Engine
from turnout.engine.loading import Served, load
from turnout.engine.machine.threads import in_passing_thread, use_threads
from turnout.engine.option_encodings import option_cache
from turnout.engine.settings import Settings
from turnout.heads.answers import Decision
from turnout.heads.calibration.calibrator import Calibrator
from turnout.heads.errors import BadRequest, Overloaded, TurnoutError
from turnout.heads.formats.patches import PatchesFormat
from turnout.heads.images import Asset
from turnout.heads.questions import Request, parse
from turnout.heads.segments import Segment

# The hosted models' names, which clients send by default. They all mean the default model here.
HOSTED_NAME = re.compile(
    r"(~?typesafe(-ai)?/)?jev(-latest|-preview|-[\d.]+(-\d{8})?)?|(openai/)?gpt-6-luna|decisions-prerelease"
)
REQUESTS_IN_FLIGHT = 128
POLL_S = 1  # How often a wait on an engine makes sure that it is still healthy.
WARM_UP = parse(Request, {"state": "Hi", "questions": {"q": {"type": "noul", "instructions": "Polite?"}}})
ONE_PIXEL = Asset(b"GIF89a\1\0\1\0\x80\0\0\0\0\0\xff\xff\xff,\0\0\0\0\1\0\1\0\0\2\2D\1\0;")


class Decider:
    """A loaded model, safe to share between threads. Concurrent calls share passes.

    `model` is a Hub id or a folder. `adapters` maps further names to LoRA adapters on the same base.
    The other keywords are the fields of `Settings`.
    """

    def __init__(
        self, model: str | Path | None = None, *, adapters: Mapping[str, str | Path] | None = None, **settings: Any
    ) -> None:
        self._model = model
        self._adapters = dict(adapters or {})
        self.settings = Settings(**settings)
        self._option_cache = option_cache(self.settings.cache_gib)
        self._threads = torch.get_num_threads()  # Noted now, since a busy CPU engine changes what a new thread gets.
        self._reloading = threading.Lock()
        self._changed = threading.Condition()  # Guards `served`, `default` and the four fields below.
        self._open_requests = Counter[Engine]()
        self._open_engines: set[Engine] = set()  # Two while a reload waits for the old one's requests.
        self._closed_engines_totals = Statistics()
        self._former_names: set[str] = set()  # Of the default model. Callers may still send them after a reload.
        self._switch_to(self._load(None))

    @property
    def engine(self) -> Engine:
        return self.default.engine

    def reload(self) -> None:
        """Read the model and adapters again from where they were named, and switch to them with no request lost.

        New weights are loaded beside the old. If that fails, this raises, and the old ones go on serving.
        An engine that is not healthy is replaced, even if the weights are the same.
        """
        with self._reloading:
            old, close_old_engine = self.default, self._close
            served = self._load(old if old.engine.health().ok else None)
            with self._changed:
                self._former_names.add(old.name)
                self._switch_to(served)
                if self.engine is old.engine:
                    close_old_engine.detach()
                    return
                while old.engine in self._open_requests and old.engine.health().ok:
                    self._changed.wait(POLL_S)
            close_old_engine()
            with self._changed:
                self._open_engines.remove(old.engine)
                self._closed_engines_totals += replace(old.engine.statistics(), unanswered=0)

    def decide(
        self,
        state: Any,
        questions: Mapping[str, Any],
        model: str | None = None,
        *,
        images: Sequence[Any] | None = None,
        assets: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Takes and returns the same JSON values as `POST /v1/systemone`.

        Each of `images`, and each value of `assets`, may also be bytes, a `Path` or a Pillow image.
        """
        fields = {"state": state, "questions": dict(questions)}
        if images:
            fields["images"] = images
        if assets:
            fields["assets"] = dict(assets)
        pending = self.submit(parse(Request, fields), model)
        try:
            return pending.result().reply()
        finally:
            pending.cancel()

    def decide_many(self, requests: Iterable[Mapping[str, Any]], model: str | None = None) -> Iterator[dict[str, Any]]:
        """The replies to many `{"state", "questions"}` objects, batched and in order. The first refusal is raised."""
        for outcome in self.outcomes((parse(Request, dict(request)) for request in requests), model):
            if isinstance(outcome, TurnoutError):
                raise outcome
            yield outcome.reply()

    def outcomes(self, requests: Iterable[Request], model: str | None = None) -> Iterator[Decision | TurnoutError]:
        """Each request's decision, or why it has none, in order. Only a few are held at a time."""
        waiting: deque[Future[Decision]] = deque()
        requests = iter(requests)
        window = max(1, min(REQUESTS_IN_FLIGHT, self.settings.max_queue // 2))  # Other callers need room too.
        try:
            while True:
                for request in islice(requests, window - len(waiting)):
                    waiting.append(self._submit_or_refuse(request, model))
                if not waiting:
                    return
                error = waiting[0].exception()
                pending = waiting.popleft()
                yield error if isinstance(error, TurnoutError) else pending.result()
        finally:
            for pending in waiting:
                pending.cancel()

    def submit(self, request: Request, model: str | None = None) -> Future[Decision]:
        """Start a request without waiting for it. Cancel the future to abandon it."""
        with self._changed:
            served = self.find(model)
            self._open_requests[served.engine] += 1
        try:
            future = answering.submit(served, request)
        except BaseException:
            self._release(served.engine)
            raise
        future.add_done_callback(lambda _: self._release(served.engine))
        return future

    def find(self, model: str | None) -> Served:
        """The decider that answers to this name now."""
        with self._changed:
            if model in self.served:
                return self.served[model]
            if model is None or model in self._former_names or HOSTED_NAME.fullmatch(model):
                return self.default
        raise BadRequest(f"model: {model[:80]!r} is not served. Use jev-latest, or one of: {', '.join(self.served)}.")

    def statistics(self) -> Statistics:
        """A snapshot of the totals since this was made. They carry on across reloads."""
        with self._changed:
            totals = self._closed_engines_totals + Statistics(cached_results=self._option_cache.hits)
            for engine in self._open_engines:
                totals += engine.statistics()
        return totals

    def summary(self) -> str:
        lines = []
        for served in self.served.values():
            lines += [f"Model    {served.description}", f"Licence  {served.checkpoint.licence}"]
            if encoder := served.checkpoint.list_encoder:
                lines.append(f"Lists    {encoder.source.short_name} helps it with long lists of options")
        lines.append(f"Engine   {', '.join(self.engine.facts.values())}")
        lines.append(f"Limit    {self.default.max_tokens:,} tokens for a state and one question")
        return "\n".join(lines)

    def close(self) -> None:
        for served in self.served.values():
            if served.list_encoder:
                served.list_encoder.close()
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _load(self, running: Served | None) -> list[Served]:
        """Load the deciders and try each once. They keep the engine of `running` if its weights are the same."""

        def load_with_threads() -> list[Served]:
            use_threads(self._threads)
            return load(self._model, self._adapters, self.settings, self._option_cache, running)

        served = in_passing_thread(load_with_threads, self.settings.background)
        try:
            for decider in served:  # A model that cannot give a finite answer never counts as loaded.
                _warm_up(decider, is_new=not running or decider.engine is not running.engine)
        except BaseException:
            if not running or served[0].engine is not running.engine:
                served[0].engine.close()
            raise
        return served

    def _switch_to(self, served: list[Served]) -> None:
        self.served, self.default = {decider.name: decider for decider in served}, served[0]
        self._open_engines.add(self.engine)
        self._close = weakref.finalize(self, self.engine.close)

    def _release(self, engine: Engine) -> None:
        with self._changed:
            self._open_requests[engine] -= 1
            if not self._open_requests[engine]:
                del self._open_requests[engine]
                self._changed.notify_all()

    def _submit_or_refuse(self, request: Request, model: str | None) -> Future[Decision]:
        try:
            return self.submit(request, model)
        except TurnoutError as error:
            refused: Future[Decision] = Future()
            refused.set_exception(error)
            return refused


def _warm_up(served: Served, is_new: bool) -> None:
    """Wait for one small request to be answered, or raise.

    A new engine's first pass may compile kernels for minutes, so its health is not asked. An engine that a reload
    keeps is serving meanwhile, so its queue may be full, and it may get stuck.
    """
    pending = None
    while pending is None or not pending.done():
        if not is_new and not served.engine.health().ok:
            raise TurnoutError("The engine stopped answering during the reload. Reload again to replace it.")
        try:
            pending = pending or _submit_warm_up(served)
            wait([pending], POLL_S)
        except Overloaded:
            time.sleep(0.01)
    pending.result()


def _submit_warm_up(served: Served) -> Future[Any]:
    if served.checkpoint.head == "match":  # It answers only its own questions, so the engine is asked directly.
        return served.engine.submit(served.variant, [Segment([0], reads=[(0, 1)], two_way=True)], len)
    if isinstance(served.format, PatchesFormat):  # The same goes for this one.
        return served.engine.submit(served.variant, served.format.squares.segments(ONE_PIXEL), len)
    # A calibrator may refuse a question that it never saw.
    return answering.submit(replace(served, calibrator=Calibrator()), WARM_UP)
