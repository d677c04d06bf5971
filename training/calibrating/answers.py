"""The answers that one threshold is fitted on, as arrays, with what the labels say of each."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from turnout.heads.calibration.calibrator import Judge
from turnout.heads.questions import Floats
from turnout.training.judging.bounds import Sample
from turnout.training.judging.predictions import Prediction, sample_of
from turnout.training.judging.thresholds import AssistedLabels, Labels

Mask = NDArray[np.bool_]  # One entry for each answer.

MIN_OUTCOMES = 20  # Fewer may all be complaints, so they never overturn the opinions.


@dataclass(frozen=True)
class Verdicts:
    """What one judge says: the true outcomes, or the upstream's opinions. It may have no label for some answers."""

    has_label: Mask
    labels: NDArray[np.object_]  # Outcomes of the question, or None.
    errors: Sample


@dataclass(frozen=True)
class LabelledAnswers:
    predictions: Sequence[Prediction]
    temperature: float
    certainty: Floats
    is_eligible: Mask  # Whether the guard and the scope would let it through.
    verdicts: Mapping[Judge, Verdicts]
    multiple: float = 1.0  # See `multiplied`.

    @classmethod
    def of(cls, predictions: Sequence[Prediction], eligible: Collection[int], temperature: float) -> "LabelledAnswers":
        """`eligible` holds predictions by their `id()`."""
        is_opinion = np.array([p.is_opinion for p in predictions], dtype=bool)
        opinions = np.array([p.opinion for p in predictions], dtype=object)
        errors = sample_of(predictions, (p.top != p.truth.label for p in predictions))
        disagreements = Sample(
            np.array([p.top for p in predictions], dtype=object) != opinions,
            errors.groups,
            np.array([p.opinion_weight for p in predictions]),
        )
        has_opinion = is_opinion | np.array([opinion is not None for opinion in opinions], dtype=bool)
        verdicts: dict[Judge, Verdicts] = {
            "outcomes": Verdicts(~is_opinion, np.array([p.truth.label for p in predictions], dtype=object), errors),
            "opinions": Verdicts(has_opinion, opinions, disagreements),
        }
        certainty = np.array([p.outcome.certainty(temperature) for p in predictions])
        is_eligible = np.array([id(p) in eligible for p in predictions], dtype=bool)
        return cls(predictions, temperature, certainty, is_eligible, verdicts)

    def __len__(self) -> int:
        return len(self.predictions)

    @property
    def opinion_count(self) -> int:
        """Of the answers that have an opinion and no true outcome."""
        return int((~self.verdicts["outcomes"].has_label).sum())

    def labels(self, judge: Judge, among: Mask) -> Labels:
        verdicts = self.verdicts[judge]
        chosen = among & verdicts.has_label
        return Labels(self.certainty[chosen], verdicts.errors.where(chosen))

    def assisted_outcomes(self, among: Mask) -> AssistedLabels | None:
        """Opinions can correct the outcomes only if nearly every outcome has one to compare with."""
        opinions = self.verdicts["opinions"]
        has_outcome = among & self.verdicts["outcomes"].has_label
        is_paired = opinions.has_label[has_outcome]
        if not is_paired.any() or is_paired.mean() < 0.95 or not self.opinion_count:
            return None
        # An outcome with no opinion counts as an agreement, where its error weighs the most.
        disagreed = is_paired & opinions.errors.events[has_outcome]
        return AssistedLabels(self.labels("opinions", among), self.labels("outcomes", among), disagreed)

    def share(self, chosen: Mask) -> float:
        """Of the traffic that these answers stand for, going by the judge that has more of them."""
        verdicts = self.verdicts["opinions" if 2 * self.opinion_count > len(self) else "outcomes"]
        weights = verdicts.errors.weights * verdicts.has_label
        return float(weights[chosen].sum() / weights.sum()) if chosen.any() else 0.0

    def multiplied(self, multiple: float) -> "LabelledAnswers":
        """As if there were that many times as many. It is for guessing what more labels would buy."""
        verdicts = {
            judge: replace(each, errors=replace(each.errors, multiple=multiple))
            for judge, each in self.verdicts.items()
        }
        return replace(self, verdicts=verdicts, multiple=multiple)
