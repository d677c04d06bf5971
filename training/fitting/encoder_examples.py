"""The temporary head under which an encoder is tuned: a vote of the training examples that lie nearest to a state."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from turnout.heads.calibration.keys import question_key
from turnout.heads.formats.format import Readout
from turnout.heads.segments import Segment
from turnout.training.cases.truth import group_key
from turnout.training.fitting.rendered import RenderedCases

# An outcome that is right in fewer groups than this is "rare". Its own text then votes for it, as one more example.
MIN_EXAMPLE_GROUPS = 5
MIN_VOTES = 1e-30  # So that an outcome with no vote has a finite logit.
ABSENT = -1  # As an index, it finds the column of zeros that ends each table of votes.
PADDING = -2

OutcomeKey = tuple[str, bytes]  # The keys of a question's wording and of the outcome's own segment.


@dataclass(frozen=True)
class Ballot:
    """Where the votes for a question's outcomes come from. Each tensor has one entry for each outcome."""

    outcomes: Tensor  # Its number among the outcomes that have examples, or ABSENT.
    texts: Tensor  # If it is rare, the index of its text in `Examples.texts`. Otherwise ABSENT.


@dataclass(frozen=True)
class EncodedTexts:
    indices: Tensor  # Into `Examples.texts`.
    vectors: Tensor  # [texts, width], of unit length.


class Examples(nn.Module):
    """Keeps a unit vector for each training row. It has no weights, so all the learning falls to the encoder.

    A state need only lie near some of its outcome's examples. One vector for each outcome would pull all of them
    together, and lose the differences among them, which the final head uses.
    """

    vectors: Tensor  # [rows, width]. A buffer, so that it is saved with an interrupted run.

    def __init__(self, training: RenderedCases, width: int, device: torch.device) -> None:
        super().__init__()
        self.register_buffer("vectors", torch.zeros(len(training.targets), width, device=device))
        self.texts: list[Segment] = []  # Of the rare outcomes that any ballot lists.
        self._text_indices: dict[bytes, int] = {}
        self._ballots: dict[tuple[str, bytes], Ballot] = {}
        self._outcome_numbers: dict[OutcomeKey, int] = {}

        group_numbers: dict[str, int] = {}
        groups = []
        for index, case in enumerate(training.cases):
            group = group_numbers.setdefault(group_key(case), len(group_numbers))
            groups += [group] * len(training.rows_of([index]))
        self._groups = torch.tensor(groups, device=device)

        # A row casts one vote for each outcome that has a share in its label.
        voters, outcomes, weights = [], [], []
        for row, (readout, target) in enumerate(zip(training.readouts, training.targets, strict=True)):
            wording, options = question_key(readout.question), _option_segments(readout)
            for position, share in target.shares.items():
                key = (wording, options[position].key)
                voters.append(row)
                outcomes.append(self._outcome_numbers.setdefault(key, len(self._outcome_numbers)))
                weights.append(share * target.weight)
        self._voters = torch.tensor(voters, dtype=torch.long, device=device)
        self._voted_outcomes = torch.tensor(outcomes, dtype=torch.long, device=device)
        self._vote_weights = torch.tensor(weights, device=device)
        outcomes_and_groups = {(outcome, groups[row]) for outcome, row in zip(outcomes, voters, strict=True)}
        self._groups_by_outcome = Counter(outcome for outcome, _ in outcomes_and_groups)

    def ballot(self, readout: Readout) -> Ballot:
        assert readout.options is not None
        wording = question_key(readout.question)
        if (wording, readout.options.key) not in self._ballots:
            outcomes, texts = [], []
            for option in readout.options.segments:
                outcome = self._outcome_numbers.get((wording, option.key), ABSENT)
                is_rare = self._groups_by_outcome[outcome] < MIN_EXAMPLE_GROUPS
                outcomes.append(outcome)
                texts.append(self._text_index(option) if is_rare else ABSENT)
            self._ballots[wording, readout.options.key] = Ballot(torch.tensor(outcomes), torch.tensor(texts))
        return self._ballots[wording, readout.options.key]

    def logits(
        self,
        states: Tensor,
        ballots: Sequence[Ballot],
        texts: EncodedTexts,
        sharpness: float,
        training_rows: Sequence[int] | None = None,
    ) -> Tensor:
        """[states, most outcomes], padded with -inf: the logarithm of each outcome's votes.

        A vote weighs exp(sharpness x cosine). A rare outcome's text votes only if it is among `texts`. If the states
        are `training_rows`, their own groups do not vote, since a new state would have no such relatives.
        """
        cosines = states @ self.vectors.T
        if training_rows is not None:
            cosines = cosines.masked_fill(self._groups[list(training_rows), None] == self._groups, -torch.inf)
        text_cosines = states @ texts.vectors.T
        # Only ratios of votes matter. Measured from the nearest voter, they stay within float32's range.
        nearest = torch.cat([cosines, text_cosines], dim=1).detach().amax(1, keepdim=True).clamp(min=-1)
        row_votes, text_votes = ((sharpness * (own - nearest)).exp() for own in (cosines, text_cosines))

        no_votes = states.new_zeros(len(states), len(self._outcome_numbers) + 1)
        by_outcome = no_votes.index_add(1, self._voted_outcomes, row_votes[:, self._voters] * self._vote_weights)
        no_votes = states.new_zeros(len(states), len(self.texts) + 1)
        by_text = no_votes.index_add(1, texts.indices.to(states.device), text_votes)

        outcomes = _padded([ballot.outcomes for ballot in ballots], PADDING, states.device)
        text_indices = _padded([ballot.texts for ballot in ballots], ABSENT, states.device)
        rows = torch.arange(len(states), device=states.device)[:, None]
        votes = by_outcome[rows, outcomes.clamp(min=ABSENT)] + by_text[rows, text_indices]
        return (votes + MIN_VOTES).log().masked_fill(outcomes == PADDING, -torch.inf)

    def _text_index(self, option: Segment) -> int:
        if option.key not in self._text_indices:
            self._text_indices[option.key] = len(self.texts)
            self.texts.append(option)
        return self._text_indices[option.key]


def _option_segments(readout: Readout) -> list[Segment]:
    assert readout.options is not None
    return readout.options.segments


def _padded(rows: list[Tensor], padding: int, device: torch.device) -> Tensor:
    return pad_sequence(rows, batch_first=True, padding_value=padding).to(device)
