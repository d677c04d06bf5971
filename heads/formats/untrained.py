"""The `labels` head on a chat model that was never trained on it.

Such a model favours some letters and digits over others, loses its way among many of them, and is far too sure of
itself. So a score's levels and a long list's options are read in their own words, and every logit is scaled.
"""

import json
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from cachetools import LRUCache, cached
from torch import Tensor

from turnout.heads.formats.format import Options, OutputRows, Readout
from turnout.heads.formats.labels import LabelsFormat, one_line
from turnout.heads.formats.replies import ReplyTree
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.formats.wording import Untrained, Wording
from turnout.heads.questions import Content, Question, Score, as_text, option_text
from turnout.heads.segments import Segment

REMEMBERED_TREE_BYTES = 64 << 20
REMEMBERED_LIST_BYTES = 16 << 20


@dataclass(frozen=True, kw_only=True)
class RepliesReadout(Readout):
    """Its segments are the forks of `replies`."""

    replies: ReplyTree


@dataclass(frozen=True, kw_only=True)
class LongListReadout(RepliesReadout):
    """The segments of its `options` are the same forks, after the list alone."""

    cosines: Tensor | None = None  # One for each option. The list encoder fills it in, if there is one.


@dataclass(frozen=True)
class LongList:
    """What a long list of options comes to, whatever the state and the instructions are."""

    names: tuple[str, ...]  # As the model would write them.
    text: str  # As the prompt shows it.
    tokens: int  # In that text.
    prior: Options

    def size_bytes(self) -> int:
        """Roughly, and with its key."""
        return 16 * (len(self.text) + self.tokens + self.prior.tokens) + 512 * len(self.names)


class UntrainedFormat(LabelsFormat):
    def __init__(self, vocabulary: Vocabulary, output_rows: OutputRows, wording: Wording) -> None:
        super().__init__(vocabulary, output_rows, wording)
        assert wording.untrained
        self.untrained = wording.untrained
        self._turn_change = vocabulary.markup(self._turn_change_text)
        gap = wording.gap_after(self._turn_change_text)
        self._no_state = self._state("", self._opening)
        self._long_lists = LRUCache[str, LongList](REMEMBERED_LIST_BYTES, getsizeof=LongList.size_bytes)
        self._long_lists_lock = threading.Lock()
        remembered = LRUCache[object, ReplyTree](REMEMBERED_TREE_BYTES, getsizeof=lambda tree: tree.size_bytes)

        # Not a method, since that would make a cycle, which keeps the weights behind `output_rows` after a reload.
        @cached(remembered, lock=threading.Lock())
        def reply_tree(reply: str, names: tuple[str, ...]) -> ReplyTree:
            return ReplyTree([vocabulary.text(gap + reply.format(name=name)) for name in names], output_rows)

        self._reply_tree = reply_tree

    def logits(self, readout: Readout, vectors: Sequence[Tensor], options: Tensor | None = None) -> Tensor:
        temperature = self.untrained.temperatures[readout.question.type]
        if not isinstance(readout, RepliesReadout):
            return self.scores(readout, vectors) / temperature
        replied = readout.replies.log_probabilities(torch.cat(list(vectors)))
        if not isinstance(readout, LongListReadout):
            return replied / temperature
        assert options is not None
        return list_logits(self.untrained, replied, readout.replies.log_probabilities(options), readout.cosines)

    def _readout(self, question: Question, state: Segment) -> Readout:
        if isinstance(question, Score):
            return self._score_readout(question, state)
        if self.untrained.is_long_list(question):
            return self._long_list_readout(question, state)
        return super()._readout(question, state)

    def _score_readout(self, question: Score, state: Segment) -> Readout:
        levels = tuple(_quoted(as_text(level)) for level in question.criteria)
        replies = self._reply_tree(self.untrained.level_reply, levels)
        listed = "".join(f"\n{level}" for level in levels)
        asked, parent = self._ask(question.instructions, listed, state, list_first=False)
        return RepliesReadout(question, replies.segments([*asked, *self._turn_change], parent), replies=replies)

    def _long_list_readout(self, question: Question, state: Segment) -> Readout:
        options = self._long_list(question)
        replies = self._reply_tree(self.untrained.option_reply, options.names)
        is_longer_than_state = len(state.tokens) < options.tokens
        asked, parent = self._ask(question.instructions, options.text, state, list_first=is_longer_than_state)
        segments = replies.segments([*asked, *self._turn_change], parent)
        return LongListReadout(question, segments, options.prior, replies=replies)

    def _long_list(self, question: Question) -> LongList:
        """The same list comes again and again, so it is worded once."""
        key = repr(question.described_outcomes())  # Unlike `==`, this tells 1 from true, and sees the order of keys.
        with self._long_lists_lock:
            known = self._long_lists.get(key)
        if known:
            return known
        options = {_quoted(name): description for name, description in spoken_options(question).items()}
        replies = self._reply_tree(self.untrained.option_reply, tuple(options))
        text = "".join(f"\n{option_text(name, about and one_line(about))}" for name, about in options.items())
        worded = LongList(tuple(options), text, len(self.vocabulary.phrase(text)), self._prior(text, replies))
        with self._long_lists_lock:
            if worded.size_bytes() <= self._long_lists.maxsize:
                self._long_lists[key] = worded
        return worded

    def _prior(self, listed: str, replies: ReplyTree) -> Options:
        """What the model picks from the list alone, which shows the positions and the words that it favours.

        The instructions are left out with the state, since they may hold all that the answer depends on.
        """
        asked, parent = self._ask(None, listed, self._no_state, list_first=True)
        segments = replies.segments([*asked, *self._turn_change], parent)
        # The list settles the replies, so the first segment's key names them all.
        return Options(segments[0].key, segments, sum(len(segment.tokens) for segment in segments))


def list_logits(untrained: Untrained, replied: Tensor, prior: Tensor, cosines: Tensor | None) -> Tensor:
    """Each of the three has a value for each option of a long list. `ListWeights` says what they are."""
    alone, together = untrained.weights_alone, untrained.weights_with_encoder
    without_encoder = alone.reply * replied - alone.prior * prior
    if cosines is None:
        return without_encoder
    with_encoder = together.reply * replied - together.prior * prior + together.similarity * cosines
    return torch.lerp(without_encoder, with_encoder, untrained.trust_in_encoder(float(cosines.max())))


def spoken_options(question: Question) -> dict[str, Content | None]:
    """The descriptions by name, in order. Names get spaces for underscores, unless two would then be the same."""
    described = {name: None if text == name else text for name, text in question.described_outcomes().items()}
    spoken = {name.replace("_", " "): text for name, text in described.items()}
    return spoken if len(spoken) == len(described) else described


def _quoted(text: str) -> str:
    """As a JSON string, so that no reply is the beginning of another, and no text passes for further options."""
    return json.dumps(text, ensure_ascii=False)
