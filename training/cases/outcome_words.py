"""An outcome as people read and write it, in a report or in a table."""

from turnout.heads.questions import Question

NO_OPTION = "(none)"


def in_words(question: Question, outcome: str | None) -> str:
    """As a label column would have it, so that an answer can be copied into one. None is "no option is right"."""
    return NO_OPTION if outcome is None else question.in_words(outcome)
