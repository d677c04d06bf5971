"""The baseline in every report: a linear model on the words, which needs no pretrained model at all."""

from collections.abc import Mapping, Sequence

from turnout.heads.cases import Case
from turnout.heads.formats.match import asked_text
from turnout.heads.matching.fields import arrange, texts_by_field
from turnout.heads.matching.head import question_keys
from turnout.heads.matching.scorers import NGrams
from turnout.heads.matching.words import Words
from turnout.training.matching.ngram_fit import top_outcome
from turnout.training.matching.question_fit import WordsFit, fit_ngrams_alone
from turnout.training.matching.rows import Row, deal_folds, rows_by_key, rows_of


class NGramBaseline:
    """A `Baseline`. A case that it learned from is answered by the fold that lacked it."""

    def __init__(self, fits: Mapping[str, WordsFit]) -> None:
        self._fits = fits
        self._shares = {key: fit.lessons.shares_without(fit.lessons.fold_count) for key, fit in fits.items()}
        self._held_out = {
            (id(row.case), row.name): top
            for fit in fits.values()
            for row, top in zip(fit.lessons.rows, fit.tops, strict=True)
        }

    @classmethod
    def on(cls, cases: Sequence[Case], seed: int = 0) -> "NGramBaseline":
        rows = rows_of(cases, deal_folds(cases, seed))
        by_key = rows_by_key([row for row in rows if row.question.labels_are_outcomes])
        # A question about nothing but an image has no words to learn from.
        worded = [key for key, some in by_key.items() if any(_has_words(row, key) for row in some)]
        return cls({key: fit_ngrams_alone(key, by_key[key], seed) for key in worded})

    def __call__(self, case: Case, name: str) -> str | None:
        if (id(case), name) in self._held_out:
            return self._held_out[id(case), name]
        question = case.questions[name]
        key = next((key for key in question_keys(question) if key in self._fits), None)
        if key is None:  # It has never seen this question, and can only guess.
            return question.outcomes[0]
        layout, scorer = self._fits[key].layout, self._fits[key].ngrams.scorer
        texts = arrange(texts_by_field(case.state), asked_text(question, key), layout.fields)
        estimates = scorer.scores(NGrams.of(list(map(Words, texts)), layout.with_letters)) + self._shares[key]
        return top_outcome(question.outcomes, layout.columns_of(question.outcomes), estimates)


def _has_words(row: Row, key: str) -> bool:
    return not row.case.has_images or bool(texts_by_field(row.case.state) or asked_text(row.question, key))
