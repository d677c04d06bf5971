"""An outcome as people read and write it, in a report or in a table."""

from turnout.heads.questions import Noul, Question, Score, as_text

NO_OPTION = "(none)"


def in_words(question: Question, outcome: str | None) -> str:
    """As a label column would have it, so that an answer can be copied into one. None is "no option is right"."""
    if outcome is None:
        return NO_OPTION
    if isinstance(question, Noul):
        return "yes" if question.label_of(outcome) else "no"
    return as_text(question.described_outcomes()[outcome]) if isinstance(question, Score) else outcome
