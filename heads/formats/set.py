"""The `set` head: each option is encoded alone, once, and scored against the request's own vector."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from turnout.heads.formats.format import Format, OutcomeWordings, Readout, word_outcomes
from turnout.heads.formats.options import MAX_OPTIONS, OptionLists
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.questions import Question, Request, as_text, option_text
from turnout.heads.segments import Segment, last

# Stored deciders were trained on this layout. Changing it needs a new version of the folder format.
RECENT_TOKENS = (64, 16)  # Besides the whole state, its end is read twice: that is where the newest steps are.
REQUEST_READS = 1 + len(RECENT_TOKENS) + 2
HIDDEN, SPACE = 768, 256


class Tower(nn.Module):
    """Hidden states to a vector. They are standardised first, since a few of their dimensions dwarf the rest."""

    mean: Tensor
    spread: Tensor

    def __init__(self, inputs: int, outputs: int, dropout: float) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("spread", torch.ones(inputs))
        self.layers = nn.Sequential(
            nn.Dropout(dropout), nn.Linear(inputs, HIDDEN), nn.GELU(), nn.Dropout(dropout), nn.Linear(HIDDEN, outputs)
        )

    def forward(self, features: Tensor) -> Tensor:
        return self.layers((features - self.mean) / self.spread).float()


class SetHead(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.request = Tower(REQUEST_READS * width, SPACE + 1, dropout=0.3)
        self.option = Tower(width, SPACE, dropout=0.0)
        self.log_scale = nn.Parameter(torch.tensor(2.5))

    def encode_options(self, features: Tensor) -> Tensor:
        return F.normalize(self.option(features), dim=-1) * self.log_scale.exp()

    def encode_requests(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """A unit vector, whose product with an encoded option is its logit, and the logit of "none of these"."""
        vector, none = self.request(features).split([SPACE, 1], dim=-1)
        return F.normalize(vector, dim=-1), none


class SetFormat(Format):
    max_options = MAX_OPTIONS
    reads_last_only = False

    def __init__(self, vocabulary: Vocabulary, head: SetHead) -> None:
        self.vocabulary = vocabulary
        self.head = head
        # A model's first token takes on a role of its own, so no read may fall on it.
        self._state_opening = Segment(vocabulary.text("Text:\n"))
        self._option_opening = Segment(vocabulary.text("Option:\n"))
        self._lists = OptionLists(vocabulary.max_tokens)

    def render(self, request: Request) -> Iterator[Readout]:
        tokens = self.vocabulary.text(as_text(request.state) + "\n")
        state = Segment(tokens, self._state_opening, [last(tokens, n) for n in (len(tokens), *RECENT_TOKENS)])
        for question in request.questions.values():
            tokens_asked = self.vocabulary.phrase(_asked(question))
            asked = Segment(tokens_asked, state, [(0, len(tokens_asked)), last(tokens_asked)])
            listed = question.criteria if question.lists_outcomes else None
            yield Readout(question, [state, asked], self._lists.get(listed, self._option_segments(question)))

    def encode_options(self, vectors: Tensor) -> Tensor:
        return self.head.encode_options(vectors)

    def logits(self, readout: Readout, vectors: Sequence[Tensor], options: Tensor | None) -> Tensor:
        assert options is not None
        vector, none = self.head.encode_requests(torch.cat(list(vectors)).flatten())
        return torch.cat([options @ vector, none]) if readout.question.has_options else options @ vector

    def _option_segments(self, question: Question) -> Iterator[Segment]:
        for text in _option_texts(question):
            tokens = self.vocabulary.text(text + "\n")
            yield Segment(tokens, self._option_opening, [(0, len(tokens))])


def _asked(question: Question) -> str:
    sides = "".join(f"\n{word}: {as_text(side)}" for word, side in question.sides.items())
    return f"\n{as_text(question.instructions or '')}{sides}\n"


def _option_texts(question: Question) -> list[str]:
    wordings: OutcomeWordings = {
        "noul": lambda outcome, _: "yes" if outcome == "true" else "no",
        "choice": option_text,
        "score": lambda level, text: f"level {int(level) + 1} of {question.outcome_count}: {as_text(text)}",
    }
    return word_outcomes(question, wordings)
