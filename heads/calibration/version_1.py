"""Reading a calibration of format 1, which Turnout 0.1 and 0.2 wrote."""

from typing import Literal

from turnout.heads.calibration.calibrator import Calibration, QuestionFit, ThresholdFit
from turnout.heads.calibration.keys import digest, list_key, option_names
from turnout.heads.calibration.repertoire import VARIED_WORDINGS, LearnedQuestion, Repertoire
from turnout.heads.calibration.scope import Scope
from turnout.heads.questions import Schema


class QuestionFitV1(Schema):
    name: str
    key: str
    options: frozenset[str] | None  # `listed_texts` of all its cases. None for a noul whose criteria varied.
    ordinary: ThresholdFit
    post_error: ThresholdFit | None

    def scope(self) -> Scope:
        """Which lists the cases had was not stored, so only the list of all the options keeps the threshold."""
        if self.options is None:
            return Scope(lists=frozenset(), options=frozenset(), other_sizes=[1], max_new_share=1.0)
        return Scope(lists=frozenset([list_key(self.options)]), options=frozenset(map(digest, self.options)))


class CalibrationV1(Schema):
    format_version: Literal[1]
    weights: str
    quantisation: str = "none"
    max_error: float
    temperatures: dict[str, float]
    questions: list[QuestionFitV1]

    def migrated(self) -> Calibration:
        fits = [
            QuestionFit(name=fit.name, key=fit.key, scope=fit.scope(), ordinary=fit.ordinary, post_error=fit.post_error)
            for fit in self.questions
        ]
        return Calibration.model_validate(dict(self) | {"questions": fits})

    def repertoire(self) -> Repertoire:
        """The folders of that time did not list what their head had learned. Its calibration split stands in."""
        learned = [
            LearnedQuestion(
                name=fit.name, key=fit.key, options=None if fit.options is None else option_names(fit.options)
            )
            for fit in self.questions
        ]
        # Wordings that came once or twice got no fit, and left only a temperature for their type.
        fitted_types = {_type_of(fit) for fit in self.questions}
        many = len({fit.key for fit in self.questions}) >= VARIED_WORDINGS
        varied = [kind for kind in self.temperatures if many or kind not in fitted_types]
        return Repertoire(questions=learned, varied_types=varied)


def _type_of(fit: QuestionFitV1) -> str:
    """A noul's criteria were stored as one digest, and a score had no options."""
    if fit.options is None or [len(text) for text in fit.options] == [len(digest(""))]:
        return "noul"
    return "choice" if fit.options else "score"
