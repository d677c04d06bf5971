"""Reading which of several replies a model would write, from their own tokens.

Replies that begin alike share those tokens, so together they are a tree. The model is read only where the tree forks,
and a reply's probability is the product of its shares at the forks on its way. Nothing past a reply's last fork is
computed, so replies that differ in their first token cost no more than letters would.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from turnout.heads.formats.format import OutputRows
from turnout.heads.segments import Segment, last


@dataclass(frozen=True)
class _Fork:
    parent: int | None  # An index among the forks, of which the first alone has no parent.
    tokens: Sequence[int]  # Those between its parent and it.
    replies_by_token: dict[int, list[int]]  # For each token that may come next, the replies that go on with it.


class ReplyTree:
    """Safe to share between threads. Replies with the same tokens divide their probability equally."""

    def __init__(self, replies: Sequence[Sequence[int]], output_rows: OutputRows) -> None:
        self._forks = _find_forks(replies)
        next_tokens = sorted({token for fork in self._forks for token in fork.replies_by_token})
        column_of = {token: column for column, token in enumerate(next_tokens)}
        self._weight, self._bias = output_rows(next_tokens)

        # A step is one reply taking one of a fork's tokens.
        steps = [
            (reply, row, column_of[token])
            for row, fork in enumerate(self._forks)
            for token, taking_it in fork.replies_by_token.items()
            for reply in taking_it
        ]
        self._step_replies, self._step_rows, self._step_columns = torch.tensor(steps).T
        self._is_closed = torch.ones(len(self._forks), len(next_tokens), dtype=torch.bool)
        self._is_closed[self._step_rows, self._step_columns] = False
        self._log_copies = torch.tensor([replies.count(reply) for reply in replies]).log()

    @property
    def size_bytes(self) -> int:
        """Roughly."""
        return self._weight.nbytes + sum(32 * len(fork.tokens) for fork in self._forks)

    def segments(self, prompt_end: Sequence[int], parent: Segment) -> list[Segment]:
        """One for each fork, read at its last token. The first begins with `prompt_end`, and continues `parent`."""
        segments: list[Segment] = []
        for fork in self._forks:
            if fork.parent is None:
                tokens, continued = [*prompt_end, *fork.tokens], parent
            else:
                tokens, continued = list(fork.tokens), segments[fork.parent]
            segments.append(Segment(tokens, continued, [last(tokens)]))
        return segments

    def log_probabilities(self, vectors: Tensor) -> Tensor:
        """[replies], from the reads of `segments` as [forks, width]."""
        logits = torch.addmm(self._bias, vectors, self._weight.T)
        log_shares = logits.masked_fill(self._is_closed, -torch.inf).log_softmax(1)
        return (-self._log_copies).index_add(0, self._step_replies, log_shares[self._step_rows, self._step_columns])


def _find_forks(replies: Sequence[Sequence[int]]) -> list[_Fork]:
    """Parents come first. If all the replies are the same, their first token counts as a fork with one way on."""
    forks: list[_Fork] = []
    # Each is a parent, how many tokens lead up to that parent, and the replies that all left it by the same token.
    unexplored: list[tuple[int | None, int, list[int]]] = [(None, 0, list(range(len(replies))))]
    while unexplored:
        parent, start, together = unexplored.pop()
        stop = _first_difference([replies[reply] for reply in together], start)
        if stop is None and parent is not None:
            continue
        stop = stop or 0
        replies_by_token = defaultdict(list)
        for reply in together:
            replies_by_token[replies[reply][stop]].append(reply)
        unexplored += [(len(forks), stop, going_on) for going_on in replies_by_token.values()]
        forks.append(_Fork(parent, replies[together[0]][start:stop], dict(replies_by_token)))
    return forks


def _first_difference(replies: Sequence[Sequence[int]], start: int) -> int | None:
    """The first position from `start` at which they do not all have the same token. None if one ends before that."""
    for position in range(start, min(map(len, replies))):
        if any(reply[position] != replies[0][position] for reply in replies):
            return position
    return None
