"""Answering a fitted head's held-out rows again, with the numbers that a server in int8 would have."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from turnout.heads.answers import Outcome
from turnout.training.matching.blend_fit import BLEND_FOLDS
from turnout.training.matching.encoding import Encoder
from turnout.training.matching.question_fit import QuestionFit, held_out_evidence


def outcomes_in_int8(fit: QuestionFit, encoder: Encoder, numbers: Collection[int]) -> dict[int, Outcome]:
    """`fit.outcomes` for these rows, from an `encoder` in int8. Each still comes from the head that lacked its fold."""
    lessons, examples = fit.words.lessons, fit.examples
    encoded = encoder.encode(lessons, fit.words.layout, only=numbers)
    outcomes = {}
    for fold in range(lessons.fold_count):
        own = [number for number in numbers if lessons.rows[number].fold == fold]
        scorer = replace(examples.scorer, votes=examples.votes_by_fold[fold]).in_int8()
        shares, blend = lessons.shares_without(fold), fit.blends[fold % BLEND_FOLDS]
        points, half_squares = examples.space.locate(encoded.vectors[own].flatten(1).numpy())
        for number, point, half_square in zip(own, points, half_squares, strict=True):
            scores = scorer.scores(point, half_square)
            evidence = held_out_evidence(fit.words, number, shares, scores, encoded.matches[number])
            outcomes[number] = Outcome.of(lessons.rows[number].question, blend.logits(evidence).astype(np.float64))
    return outcomes
