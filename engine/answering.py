"""One request on one decider: from readouts, through the engine, to a decision."""

from concurrent.futures import Future
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from turnout.engine.interface import fail, settle
from turnout.engine.loading import Served
from turnout.heads.answers import Decision
from turnout.heads.calibration.calibrator import StateFacts
from turnout.heads.errors import NotFinite, TurnoutError
from turnout.heads.formats.format import Options, Readout, check_length, render
from turnout.heads.masking.requests import MaskedRequest
from turnout.heads.questions import Request


def submit(served: Served, request: Request) -> Future[Decision]:
    served.engine.admissions.check()  # Before the tokenising, so that a refusal costs next to nothing.
    masked = served.as_in_its_cases(request)
    if served.calibrator.repertoire:
        served.calibrator.repertoire.check(masked.request)
    readouts, tokens = render(served.format, masked.request, served.max_tokens)
    answering = Answering(served, masked, tokens)
    answering.start_round(dict(zip(masked.request.questions, readouts, strict=True)))
    return answering.future


class Answering:
    """Most formats need one round. A knockout needs two."""

    def __init__(self, served: Served, masked: MaskedRequest, tokens: int) -> None:
        self.served, self.masked, self.tokens = served, masked, tokens
        self._state = StateFacts(masked.request.state)
        self.future: Future[Decision] = Future()
        self._answers: dict[str, Any] = dict.fromkeys(masked.request.questions)
        self._encoded: dict[bytes, Tensor | None] = {}

    def start_round(self, readouts: dict[str, Readout]) -> None:
        engine = self.served.engine
        lists = {readout.options.key: readout.options for readout in readouts.values() if readout.options}
        self._encoded = {key: engine.results.get((self.served.token, key)) for key in lists}
        uncached = [options for key, options in lists.items() if self._encoded[key] is None]
        engine.counters.cached_results += len(lists) - len(uncached)
        segments = [segment for options in uncached for segment in options.segments]
        segments += [segment for readout in readouts.values() for segment in readout.segments]
        round_ = engine.submit(self.served.variant, segments, partial(self._read, readouts, uncached))
        self.future.add_done_callback(partial(_cancel, [round_]))
        round_.add_done_callback(self._end_round)

    def _read(self, readouts: dict[str, Readout], uncached: list[Options], vectors: list[Tensor]) -> dict[str, Readout]:
        """Returns the readouts of the next round."""
        served, remaining, unfinished = self.served, iter(vectors), {}
        for options in uncached:
            matrix = served.format.encode_options(torch.cat(list(islice(remaining, len(options.segments)))))
            served.engine.results.put((served.token, options.key), matrix)
            self._encoded[options.key] = matrix
        for name, readout in readouts.items():
            reads = list(islice(remaining, len(readout.segments)))
            result = served.format.logits(
                readout, reads, self._encoded[readout.options.key] if readout.options else None
            )
            if isinstance(result, Readout):
                unfinished[name] = result
            elif np.isfinite(logits := result.numpy().astype(np.float64)).all():
                self._answers[name] = served.calibrator.answer(name, readout.question, self._state, logits)
            else:
                raise NotFinite(f"The model produced NaN or infinity for questions.{name[:80]}.")
        return unfinished

    def _end_round(self, round_: Future[dict[str, Readout]]) -> None:
        if round_.cancelled():
            return
        if error := round_.exception():
            fail(self.future, error)
        elif unfinished := round_.result():
            try:
                for name, readout in unfinished.items():
                    check_length(name, readout, self.served.max_tokens)
                    self.tokens += sum(len(segment.tokens) for segment in readout.segments)
                self.start_round(unfinished)
            except TurnoutError as refusal:
                fail(self.future, refusal)
        else:
            settle(
                self.future, lambda: Decision(self.served.name, self.masked.restore_answers(self._answers), self.tokens)
            )


def _cancel(rounds: list[Future[Any]], _: Future[Decision]) -> None:
    rounds.pop().cancel()  # Taken out, or the two futures would keep each other and the request alive.
