"""JevK5: a chat model that is shown each question as JSON and read at one of 16 letters, with a knockout for more."""

import json
import math
from collections.abc import Iterator, Sequence
from functools import partial
from string import ascii_uppercase

import numpy as np
import torch
from torch import Tensor

from turnout.heads.bases.base import BaseCheckpoint, BaseRules
from turnout.heads.bases.files import Source
from turnout.heads.bases.temperatures import ShippedTemperature
from turnout.heads.formats.format import OutcomeWordings, OutputRows, Readout, word_outcomes
from turnout.heads.formats.rows import MAX_OPTIONS, RowsFormat, row_scores
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.published.reading import first_present, single_tokens
from turnout.heads.published.rounds import Round
from turnout.heads.published.settings import MakersSettings, Temperature, objections_to_two_way, read_settings
from turnout.heads.questions import Question, Request
from turnout.heads.segments import Segment, last

SYSTEM = (
    "Apply the supplied criterion to the supplied evidence. Choose exactly one listed option. "
    "Respond with only its uppercase letter, with no explanation or reasoning."
)
LETTERS = ascii_uppercase[:16]
SETTINGS_FILE = "jevk5_config.json"
AFTER_STATE = ', "criterion'  # The prompt's JSON is cut here, so that all the questions share the state.
# Its makers print a structured description as Python does.
OUTCOME_WORDINGS: OutcomeWordings = {
    "noul": lambda outcome, side: f"{outcome}: {side or f'The proposition is {outcome}.'}",
    "choice": lambda name, description: f"{name}: {description or name}",
    "score": lambda level, text: f"{level}: {text}",
}


class JevK5Settings(MakersSettings):
    temperature: Temperature = 1.0
    knockout_temperature: Temperature = 0.77

    def shipped(self) -> tuple[ShippedTemperature, ShippedTemperature]:
        """The temperature of each reading of the letters, and the further one of a knockout's result."""
        return (
            ShippedTemperature("every question", self.temperature),
            ShippedTemperature(f"over {len(LETTERS)} options", self.knockout_temperature),
        )


def claim(source: Source) -> str | None:
    return first_present(source, SETTINGS_FILE)


def read(source: Source) -> BaseCheckpoint:
    path = source.path / SETTINGS_FILE
    settings = read_settings(path, JevK5Settings)
    return BaseCheckpoint(
        source=source,
        weights=source,
        tokenizer=source.path,
        kind="JevK5",
        format=partial(JevK5Format, settings),
        files=(path,),
        window=16_384,
        temperatures=settings.shipped(),
        objections=settings.objections(path) + objections_to_two_way(source.path / "config.json"),
    )


class JevK5Format(RowsFormat):
    max_options = MAX_OPTIONS  # That makes at most 16 heats, so one final always has room for every winner.

    def __init__(
        self, settings: JevK5Settings, rules: BaseRules, vocabulary: Vocabulary, output_rows: OutputRows
    ) -> None:
        self.vocabulary = vocabulary
        self._temperature, self._knockout_temperature = (shipped.under(rules) for shipped in settings.shipped())
        self._rows = output_rows(single_tokens(vocabulary, LETTERS))
        self._frame = vocabulary.frame(*vocabulary.chat_frame(SYSTEM))
        self._opening = Segment(self._frame.opening) if self._frame.opening else None
        vocabulary.check_cut(AFTER_STATE, '": "x')

    def render(self, request: Request) -> Iterator[Readout]:
        evidence = json.dumps({"evidence": request.state}, ensure_ascii=False).removesuffix("}")
        state = Segment(self.vocabulary.text(self._frame.lead + evidence + AFTER_STATE), self._opening)
        for question in request.questions.values():
            count = question.outcome_count
            heats = [heat.tolist() for heat in np.array_split(range(count), math.ceil(count / len(LETTERS)))]
            yield Round(question, self._ask(question, heats, state), heats=heats)

    def scores(self, readout: Readout, vectors: Sequence[Tensor]) -> Tensor | Readout:
        assert isinstance(readout, Round)
        question = readout.question
        logits = [
            row_scores(self._rows, read, len(heat)) / self._temperature
            for heat, read in zip(readout.heats, vectors, strict=True)
        ]
        if len(logits) > 1:
            earlier = [(heat, some.log_softmax(0)) for heat, some in zip(readout.heats, logits, strict=True)]
            final = [_finalists(earlier)]
            return Round(question, self._ask(question, final, readout.segments[0].parent), heats=final, earlier=earlier)
        if readout.earlier:
            return _combined(readout, logits[0].log_softmax(0)) / self._knockout_temperature
        return logits[0].flip(0) if question.type == "noul" else logits[0]

    def _ask(self, question: Question, heats: list[list[int]], state: Segment | None) -> list[Segment]:
        texts, segments = word_outcomes(question, OUTCOME_WORDINGS), []
        if question.type == "noul":  # The prompt has true first.
            texts.reverse()
        for heat in heats:
            options = [{"letter": letter, "description": texts[n]} for letter, n in zip(LETTERS, heat, strict=False)]
            criterion = "" if question.instructions is None else question.instructions
            asked = json.dumps({"criterion": criterion, "options": options}, ensure_ascii=False)
            text = asked.removeprefix('{"criterion') + self._frame.trail
            tokens = [*self.vocabulary.phrase(text), *self._frame.closing]
            segments.append(Segment(tokens, state, [last(tokens)]))
        return segments


def _finalists(heats: list[tuple[list[int], Tensor]]) -> list[int]:
    """Each heat has as many sure places, and the likeliest of the rest fill the final. A tie goes to the earlier."""
    sure_places = len(LETTERS) // len(heats)
    through: list[int] = []
    others: dict[int, float] = {}  # Each one's log-probability in its heat.
    for heat, log_p in heats:
        by_option = dict(zip(heat, log_p.tolist(), strict=True))
        ranked = sorted(heat, key=by_option.__getitem__, reverse=True)
        through += ranked[:sure_places]
        others |= {option: by_option[option] for option in ranked[sure_places:]}
    through += sorted(others, key=others.__getitem__, reverse=True)[: len(LETTERS) - len(through)]
    return sorted(through)


def _combined(final: Round, final_log_p: Tensor) -> Tensor:
    """Every option's log-probability, up to a constant.

    An option that went out gets its probability in its heat, times the share of the final that its heat won. The
    finalists divide what is left, which is the chance that the answer is among them, as they divided the final.
    """
    finalists = final.heats[0]
    scores = torch.empty(final.question.outcome_count)
    for heat, log_p in final.earlier:
        places = [place for place, option in enumerate(finalists) if option in heat]
        scores[heat] = log_p + final_log_p[places].logsumexp(0)
    among_finalists = scores[finalists].logsumexp(0)
    scores[finalists] = final_log_p + among_finalists
    return scores
