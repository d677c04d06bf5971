"""Fitting one question's part of a head, and answering each of its rows without that row's fold."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from turnout.heads.answers import Outcome
from turnout.heads.matching.blend import Blend, Evidence
from turnout.heads.matching.comparing import usual_weights
from turnout.heads.matching.head import Layout, QuestionHead, Scorers
from turnout.heads.matching.scorers import Vector
from turnout.training.matching import ridge
from turnout.training.matching.blend_fit import BLEND_FOLDS, Answered, fit_blends
from turnout.training.matching.encoding import Encoder
from turnout.training.matching.example_fit import ExampleFit, fit_examples, tune_examples
from turnout.training.matching.lessons import PROSE_CHARACTERS, Lessons, lessons_of
from turnout.training.matching.mention_fit import MentionFit, fit_mentions
from turnout.training.matching.ngram_fit import NGramFit, fit_ngrams, held_out_tops
from turnout.training.matching.rows import Row

MAX_ENCODED_FIELDS = 3
LEAST_FIELD_SHARE = 0.2  # Of the best field's weight. Each field that the encoder reads costs a request time.
MOST_CATEGORIES = 100  # A field with fewer values, each of which recurs, is a category, which n-grams learn as well.
USUAL_MENTION_WEIGHT = np.float32(0.5)
# In accuracy. The other evidence remembers which options were right before. That gains a little on held-out cases, but
# overrules a sound rule where familiar things come in a new combination.
LEAST_GAIN_OVER_MENTIONS = 0.01
LEAST_PROBABILITY = 1e-4  # In a comparison, so that one wrong label cannot decide it.


@dataclass(frozen=True)
class WordsFit:
    """All that does not depend on the encoder."""

    lessons: Lessons
    ngrams: NGramFit
    layout: Layout
    tops: list[str | None]  # Each row's held-out answer from the n-grams alone.
    mentions: MentionFit | None = None

    def with_mentions(self, row: int, matches: Vector) -> Vector:
        """A row's matches, [options, kinds], with its held-out scores as one more kind if there are any."""
        return np.column_stack([matches, self.mentions.held_out[row]]) if self.mentions else matches

    @property
    def best_tops(self) -> Sequence[str | None]:
        """The best held-out answers that need no encoder."""
        return self.mentions.tops if self.mentions else self.tops

    @property
    def encoded_texts(self) -> set[str]:
        return {text for texts in self.lessons.texts for text in self.layout.texts_to_encode(texts)}


@dataclass(frozen=True)
class QuestionFit:
    words: WordsFit
    head: QuestionHead
    outcomes: dict[int, Outcome]  # By the number of each row that can be judged: its held-out answer.
    ngrams_only: bool
    examples: ExampleFit
    blends: Sequence[Blend]  # One without each of the blend's folds, and then the head's own.

    @cached_property
    def losses(self) -> dict[int, float]:
        """The log loss of each row that has a right outcome."""
        rows = self.words.lessons.rows
        return {
            number: float(-rows[number].shares @ np.log(outcome.probabilities() + LEAST_PROBABILITY))
            for number, outcome in self.outcomes.items()
            if rows[number].truth.shares
        }

    @cached_property
    def rights(self) -> dict[int, bool]:
        rows = self.words.lessons.rows
        return {
            number: rows[number].question.outcomes[int(outcome.logits.argmax())] == rows[number].truth.label
            for number, outcome in self.outcomes.items()
            if rows[number].truth.shares
        }


def fit_words(key: str, rows: Sequence[Row], seed: int) -> WordsFit:
    """The n-grams, and also the options' mentions where those give clearly better answers than the n-grams do."""
    words = fit_ngrams_alone(key, rows, seed)
    ngram_rights = {
        number: words.tops[number] == row.truth.label
        for number, row in enumerate(rows)
        if row.is_real and row.truth.shares
    }
    if mentions := fit_mentions(words.lessons, ngram_rights, seed):
        gains = [(mentions.tops[n] == rows[n].truth.label) - float(right) for n, right in ngram_rights.items()]
        if is_gain(gains, [rows[number].group for number in ngram_rights]):
            return replace(words, mentions=mentions)
    return words


def fit_ngrams_alone(key: str, rows: Sequence[Row], seed: int) -> WordsFit:
    lessons = lessons_of(key, rows)
    ngrams = fit_ngrams(lessons, seed)
    layout = lessons.layout.model_copy(update={"encoded_fields": _fields_to_encode(lessons, ngrams.field_weights)})
    return WordsFit(lessons, ngrams, layout, held_out_tops(lessons, ngrams))


def _fields_to_encode(lessons: Lessons, weights: Vector) -> list[str]:
    """The prose whose words matter most. An array as a whole is left to the n-grams, as it is long and never cached."""
    fields = lessons.layout.fields
    presence = np.mean([[bool(text) for text in texts[:-1]] for texts in lessons.texts], axis=0)
    distinct = np.array([len({texts[place] for texts in lessons.texts}) for place in range(len(fields))])
    is_category = distinct < min(MOST_CATEGORIES, len(lessons.texts) / 4)
    is_array = np.array([f"{name}[-1]" in fields for name in fields])
    is_prose = (lessons.characters >= PROSE_CHARACTERS) & ~is_category & ~is_array
    worths = weights * presence * (is_prose if is_prose.any() else 1)
    best_first = np.argsort(-worths, kind="stable")[:MAX_ENCODED_FIELDS]
    return [fields[place] for place in best_first if worths[place] >= LEAST_FIELD_SHARE * worths.max()]


def fit_question(words: WordsFit, encoder: Encoder, seed: int, tuned_on: frozenset[str] = frozenset()) -> QuestionFit:
    """`tuned_on` are the groups that shaped the encoder. Their vectors flatter it, so they are only learned from."""
    lessons, layout = words.lessons, words.layout
    encoded = encoder.encode(lessons, layout)
    settings = tune_examples(lessons, encoded.vectors, ridge.tuning_sample(lessons, seed, tuned_on))
    examples = fit_examples(lessons, encoded.vectors, settings, seed)

    fit = _blended(words, examples, encoded.matches, seed, tuned_on)
    rows = lessons.rows
    groups = [rows[number].group for number in fit.rights]
    # For each judged row, 1 if only the blend is right, and -1 if only the words are.
    gains = [float(right) - (words.best_tops[n] == rows[n].truth.label) for n, right in fit.rights.items()]
    if words.mentions and not is_gain([gain - LEAST_GAIN_OVER_MENTIONS for gain in gains], groups):
        words = replace(words, layout=layout.model_copy(update={"mentions_only": True}))
        return _blended(words, examples, encoded.matches, seed, tuned_on)
    if not words.mentions and is_gain([-gain for gain in gains], groups):
        return _blended(words, examples, encoded.matches, seed, tuned_on, ngrams_only=True)
    return fit


def _blended(
    words: WordsFit,
    examples: ExampleFit,
    matches: Mapping[int, Vector],
    seed: int,
    tuned_on: frozenset[str],
    ngrams_only: bool = False,
) -> QuestionFit:
    """Fits the weights of the evidence, and answers each row by those that did not see it."""
    lessons, layout = words.lessons, words.layout
    shares = [lessons.shares_without(fold) for fold in range(lessons.fold_count + 1)]
    taught = _taught_columns(lessons)
    answered = {}
    for number, row in enumerate(lessons.rows):
        if row.is_real and row.group not in tuned_on:
            evidence = held_out_evidence(words, number, shares[row.fold], examples.held_out[number], matches[number])
            was_taught = bool(taught[row.fold] @ lessons.targets[number] > 0)
            answered[number] = Answered(evidence, row.shares, float(lessons.weights[number]), row.fold, was_taught)
    rows = [row for row in answered.values() if row.weight] or [_stand_in(words, matches[0], shares[-1])]
    blends = fit_blends(rows, _usual_match_weights(words), lessons.rows[0].question.has_options, seed, ngrams_only)
    outcomes = {
        number: Outcome.of(
            lessons.rows[number].question, blends[row.fold % BLEND_FOLDS].logits(row.evidence).astype(np.float64)
        )
        for number, row in answered.items()
    }
    scorers = (
        None if layout.mentions_only else Scorers(shares[-1], words.ngrams.scorer, examples.space, examples.scorer)
    )
    head = QuestionHead(layout, blends[-1], scorers, words.mentions.scorer if words.mentions else None)
    return QuestionFit(words, head, outcomes, ngrams_only, examples, blends)


def _usual_match_weights(words: WordsFit) -> Vector:
    layout = words.layout
    usual = usual_weights(len(layout.encoded_fields), len(layout.fields), layout.by_token)
    if layout.mentions_only or not words.lessons.rows[0].question.has_options:
        usual = usual[:0]
    return np.append(usual, USUAL_MENTION_WEIGHT) if words.mentions else usual


def held_out_evidence(
    words: WordsFit, number: int, shares: Vector, example_scores: Vector, matches: Vector
) -> Evidence:
    """For the row of this number. `shares` and `example_scores` are those without its fold."""
    if words.mentions and words.layout.mentions_only:
        return Evidence.of_mentions(words.mentions.held_out[number])
    question, columns = words.lessons.rows[number].question, words.lessons.known_columns(number)
    estimates = np.stack([words.ngrams.held_out[number], example_scores]) + shares
    return Evidence.of(question, words.with_mentions(number, matches), estimates, shares, columns)


def is_gain(gains: Sequence[float], groups: Sequence[str]) -> bool:
    """Whether paired differences are above zero by more than their standard error, taken over whole groups."""
    numbers = np.unique(groups, return_inverse=True)[1]
    if len(gains) == 0 or numbers.max() == 0:
        return False
    sums = np.bincount(numbers, np.array(gains) - np.mean(gains))
    return sum(gains) > math.sqrt(sums @ sums)


def _taught_columns(lessons: Lessons) -> NDArray[np.bool_]:
    """[folds, columns]: whether a real row outside the fold has that label. An option's own text is no such row."""
    count = len(lessons.rows)
    return np.array(
        [lessons.learned_without(fold)[:count] @ lessons.targets[:count] > 0 for fold in range(lessons.fold_count)]
    )


def _stand_in(words: WordsFit, matches: Vector, shares: Vector) -> Answered:
    """For a question with no row to judge by. It has no weight, so the blend keeps its usual weights."""
    evidence = held_out_evidence(words, 0, shares, np.zeros_like(shares), matches)
    return Answered(evidence, words.lessons.rows[0].shares, 0.0, 0, was_taught=False)
