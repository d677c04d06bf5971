"""One request on one decider: from readouts, through the engine, to a decision."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from turnout.engine.futures import fail, settle
from turnout.engine.loading import Served
from turnout.heads.answers import Decision
from turnout.heads.calibration.calibrator import StateFacts
from turnout.heads.errors import NotFinite
from turnout.heads.formats.format import Options, Readout, check_length, render
from turnout.heads.masking.requests import MaskedRequest
from turnout.heads.questions import Request


def submit(served: Served, request: Request) -> Future[Decision]:
    served.engine.check_accepting()  # Before the tokenising, so that a refusal costs next to nothing.
    masked = served.as_in_its_cases(request)
    if served.calibrator.repertoire:
        served.calibrator.repertoire.check(masked.request)
    readouts, tokens = render(served.format, masked.request, served.max_tokens)
    answering = Answering(served, masked, tokens)
    answering.start(dict(zip(masked.request.questions, readouts, strict=True)))
    return answering.future


class Answering:
    """One request on its way. Each round is one job for the engine.

    Most formats need one round. One that cannot show all its options at once needs a second, among the best of them.
    """

    def __init__(self, served: Served, masked: MaskedRequest, tokens: int) -> None:
        self.served, self.masked, self.tokens = served, masked, tokens
        self.future: Future[Decision] = Future()
        self._state = StateFacts.of(masked.request)
        self._answers: dict[str, Any] = dict.fromkeys(masked.request.questions)  # In the request's order.
        self._encodings: dict[bytes, Tensor] = {}  # By the key of the option list.

    def start(self, readouts: dict[str, Readout]) -> None:
        """The list encoder goes first, if there is one and it has a list to look at."""
        encoder = self.served.list_encoder
        if job := encoder and encoder.compare(self.masked.request.state, readouts):
            self._wait_for(job, then=self.start_round)
        else:
            self.start_round(readouts)

    def start_round(self, readouts: dict[str, Readout]) -> None:
        """`readouts` is by the questions' names. The job has the uncached options' segments, and then theirs."""
        option_lists = {readout.options.key: readout.options for readout in readouts.values() if readout.options}
        uncached = []
        for key, options in option_lists.items():
            if (encoding := self.served.option_encodings.get(options)) is not None:
                self._encodings[key] = encoding
            else:
                uncached.append(options)
        segments = [segment for options in uncached for segment in options.segments]
        segments += [segment for readout in readouts.values() for segment in readout.segments]
        job = self.served.engine.submit(self.served.variant, segments, partial(self._use_vectors, readouts, uncached))
        self._wait_for(job, then=self._end_round)

    def _wait_for(self, job: Future[dict[str, Readout]], then: Callable[[dict[str, Readout]], None]) -> None:
        """A failure of `job` or of `then` is the request's, and abandoning the request cancels the job."""

        def go_on(done: Future[dict[str, Readout]]) -> None:
            if done.cancelled():
                return
            if failure := done.exception():
                fail(self.future, failure)
                return
            try:
                then(done.result())
            except Exception as error:  # This is a future's callback, so nobody else would hear of it.
                fail(self.future, error)

        self.future.add_done_callback(partial(_cancel, [job]))
        job.add_done_callback(go_on)

    def _use_vectors(
        self, readouts: dict[str, Readout], uncached: list[Options], vectors: list[Tensor]
    ) -> dict[str, Readout]:
        """Answer the questions that this round settles, and return the next round's readouts for the others."""
        served, remaining = self.served, iter(vectors)
        for options in uncached:
            encoding = served.format.encode_options(torch.cat(list(islice(remaining, len(options.segments)))))
            served.option_encodings.put(options, encoding)
            self._encodings[options.key] = encoding
        next_round = {}
        for name, readout in readouts.items():
            own_vectors = list(islice(remaining, len(readout.segments)))
            own_options = self._encodings[readout.options.key] if readout.options else None
            result = served.format.logits(readout, own_vectors, own_options)
            if isinstance(result, Readout):
                next_round[name] = result
                continue
            logits = result.numpy().astype(np.float64)
            if not np.isfinite(logits).all():
                raise NotFinite(f"The model produced NaN or infinity for questions.{name[:80]}.")
            is_foreign = not served.format.knows_image(readout, own_vectors)
            self._answers[name] = served.calibrator.answer(name, readout.question, self._state, logits, is_foreign)
        return next_round

    def _end_round(self, next_round: dict[str, Readout]) -> None:
        if not next_round:
            settle(self.future, self._decision)
            return
        for name, readout in next_round.items():
            check_length(name, readout, self.served.max_tokens)
            self.tokens += sum(len(segment.tokens) for segment in readout.segments)
        self.start_round(next_round)

    def _decision(self) -> Decision:
        answers = self.served.calibrator.hold_together(self.masked.request.questions, self._answers)
        return Decision(self.served.name, self.masked.restore_answers(answers), self.tokens)


def _cancel(only_job: list[Future[Any]], _: Future[Decision]) -> None:
    """The job comes in a list so that it can be taken out. Otherwise the two futures would keep each other alive."""
    only_job.pop().cancel()
