"""`Decider`: requests in, answers out. The server and the command line both sit on it."""

import re
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from turnout.engine.budget import GIB
from turnout.engine.cpu import in_passing_thread
from turnout.engine.loading import Served, Settings, load
from turnout.heads.answers import Decision
from turnout.heads.calibration import Calibrator
from turnout.heads.errors import BadRequest, NotFinite, TurnoutError
from turnout.heads.format import render
from turnout.heads.questions import Request, parse

HOSTED_NAME = re.compile(r"(~?typesafe(-ai)?/)?jev(-latest|-preview|-[\d.]+(-\d{8})?)?|gpt-6-luna")
REQUESTS_IN_FLIGHT = 128
WARM_UP = parse(Request, {"state": "Hi", "questions": {"q": {"type": "noul", "instructions": "Polite?"}}})


class Decider:
    """A loaded model, safe to share between threads. Concurrent calls share passes.

    `model` is a Hub id or a folder. `adapters` maps further names to LoRA adapters on the same base.
    The other keywords are the fields of `Settings`.
    """

    def __init__(
        self, model: str | Path | None = None, *, adapters: Mapping[str, str | Path] | None = None, **settings: Any
    ) -> None:
        self.engine, served, self.max_tokens = in_passing_thread(
            lambda: load(model, adapters or {}, Settings(**settings))
        )
        self.served = {decider.name: decider for decider in served}
        self.default = served[0]
        self._close = weakref.finalize(self, self.engine.close)
        # A model that cannot give a finite answer never counts as loaded.
        for decider in served:
            self._submit(WARM_UP, replace(decider, calibrator=Calibrator())).result()

    def decide(self, state: Any, questions: Mapping[str, Any], model: str | None = None) -> dict[str, Any]:
        """Takes and returns the same JSON values as `POST /v1/systemone`."""
        pending = self.submit(parse(Request, {"state": state, "questions": dict(questions)}), model)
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
        requests, window = iter(requests), min(REQUESTS_IN_FLIGHT, self.engine.max_queue // 2 or 1)
        try:
            while True:
                waiting.extend(self._try(request, model) for request in islice(requests, window - len(waiting)))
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
        return self._submit(request, self._find(model))

    def _submit(self, request: Request, served: Served) -> Future[Decision]:
        readouts, tokens = render(served.format, request, self.max_tokens)

        segments = [segment for readout in readouts for segment in readout.segments]
        asked, lists = len(segments), {readout.options.key: readout.options for readout in readouts if readout.options}
        encoded = {key: self.engine.results.get((served.name, key)) for key in lists}
        uncached = [options for key, options in lists.items() if encoded[key] is None]
        segments += [segment for options in uncached for segment in options.segments]

        def finish(vectors: list[Tensor]) -> Decision:
            remaining = iter(vectors[asked:])
            for options in uncached:
                matrix = served.format.encode_options(torch.cat(list(islice(remaining, len(options.segments)))))
                self.engine.results.put((served.name, options.key), matrix)
                encoded[options.key] = matrix
            remaining, answers = iter(vectors), {}
            for name, readout in zip(request.questions, readouts, strict=True):
                reads = list(islice(remaining, len(readout.segments)))
                raw = served.format.logits(readout, reads, encoded[readout.options.key] if readout.options else None)
                if not np.isfinite(logits := raw.numpy().astype(np.float64)).all():
                    raise NotFinite(f"The model produced NaN or infinity for questions.{name[:80]}.")
                answers[name] = served.calibrator.answer(name, readout.question, request.state, logits)
            return Decision(served.name, answers, tokens)

        return self.engine.submit(served.variant, segments, finish)

    def summary(self) -> str:
        lines = [f"Model   {served.description}" for served in self.served.values()]
        lines.append(f"Device  {self.engine.backbone.device}, {self.default.dtype}")
        lines.append(f"Limits  {self.max_tokens:,} tokens, {self.engine.budget.total_bytes / GIB:.1f} GiB of cache")
        return "\n".join(lines)

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _try(self, request: Request, model: str | None) -> Future[Decision]:
        try:
            return self.submit(request, model)
        except TurnoutError as error:
            refused: Future[Decision] = Future()
            refused.set_exception(error)
            return refused

    def _find(self, model: str | None) -> Served:
        if model in self.served:
            return self.served[model]
        if model is None or HOSTED_NAME.fullmatch(model):
            return self.default
        raise BadRequest(f"model: {model[:80]!r} is not served. Use jev-latest, or one of: {', '.join(self.served)}.")
