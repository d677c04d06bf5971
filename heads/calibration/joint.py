"""Thresholds that were chosen for several questions together, under one promise about what follows from the answers.

`turnout trial` promises a task's success, and `calibrate --policy` a function's actions. Neither says how often one
answer is wrong, so these thresholds replace their questions' own thresholds and limits. Temperatures stay as they are.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Literal, Self

from pydantic import Field

from turnout.heads.calibration.keys import Keys, question_key
from turnout.heads.calibration.question_set import QuestionSet
from turnout.heads.calibration.scope import OptionList
from turnout.heads.questions import Question, Schema

# If more than this share of the steps had an option, a list or a wording that no other episode had, new ones are
# taken to be part of the task.
MAX_NOVEL_SHARE = 0.01


class JointPromise(Schema):
    kind: Literal["trial", "policy"]
    subject: str  # The task or the policy, as `FILE.py:name`.
    limit: float  # On the loss of success, or on the share of wrong actions.
    samples: int  # The seeds or the cases that confirmed it.

    def in_words(self) -> str:
        if self.kind == "trial":
            return (
                f"With the teacher taking each step that is not accepted, {self.subject} succeeds at most "
                f"{100 * self.limit:g} points less often than with the teacher alone (95% confidence, from "
                f"{self.samples:,} seeds). There is no limit on single wrong answers."
            )
        return (
            f"Where all its answers are accepted, at most {100 * self.limit:g}% of the actions of {self.subject} are "
            f"wrong (95% confidence, from {self.samples:,} cases). There is no limit on single wrong answers."
        )


class TriedForms(Schema):
    """The forms in which a trial met one question. None stands for any, where new ones came all the time."""

    type: str
    wordings: Keys | None  # See `question_key`. With None, the question is known by its name and type.
    options: Keys | None
    lists: Keys | None
    guard: int | None = None  # An index into the calibration's guards.
    # The whole sets of questions with which it was asked. It is also None if the model answers each by itself.
    asked_in: list[QuestionSet] | None = None

    @classmethod
    def of(cls, asked: Sequence[tuple[int, Question]], asked_in: Sequence[tuple[int, QuestionSet]] = ()) -> Self:
        """`asked` has the episode and the question of each step. The questions are of one type.

        `asked_in` has the episode and all the questions of each step, for a model whose questions sway each other.
        """
        listed = [(episode, OptionList.of(question)) for episode, question in asked]
        return cls(
            type=asked[0][1].type,
            wordings=_closed_set([(episode, [question_key(question)]) for episode, question in asked]),
            options=_closed_set([(episode, each.option_keys) for episode, each in listed]),
            lists=_closed_set([(episode, [each.key]) for episode, each in listed]),
            asked_in=_recurring_sets(asked_in) if asked_in else None,
        )

    def has_options(self, listed: OptionList) -> bool:
        return self.options is None or listed.option_keys <= self.options

    def has_list(self, listed: OptionList) -> bool:
        return self.lists is None or listed.key in self.lists


def _recurring_sets(steps: Sequence[tuple[int, QuestionSet]]) -> list[QuestionSet] | None:
    """One for each set of questions that these steps had, or None if another episode is likely to bring more."""
    keys = _closed_set([(episode, [each.key]) for episode, each in steps])
    if keys is None:
        return None
    return [QuestionSet.common_to([each for _, each in steps if each.key == key]) for key in sorted(keys)]


def _closed_set(steps: Sequence[tuple[int, Collection[str]]]) -> frozenset[str] | None:
    """All the keys of these steps, or None if another episode is likely to bring more."""
    episodes_with: dict[str, set[int]] = defaultdict(set)
    for episode, keys in steps:
        for key in keys:
            episodes_with[key].add(episode)
    novel_steps = sum(any(len(episodes_with[key]) == 1 for key in keys) for _, keys in steps)
    return frozenset(episodes_with) if novel_steps <= MAX_NOVEL_SHARE * len(steps) else None


class JointThreshold(Schema):
    name: str
    threshold: float | None  # None accepts nothing.
    threshold_after_error: float | None
    kept_outcomes: list[str] = Field(default_factory=list)  # An answer that is one of these is never accepted.
    # None leaves the wordings, the lists of options and the guard to the calibration's fits of this name.
    tried: TriedForms | None = None

    def threshold_for(self, after_error: bool | None) -> float | None:
        """The stricter of the two, if the state does not say."""
        if after_error is not None:
            return self.threshold_after_error if after_error else self.threshold
        if self.threshold is None or self.threshold_after_error is None:
            return None
        return max(self.threshold, self.threshold_after_error)


class JointThresholds(Schema):
    """A request's answers to these questions are accepted all together or not at all, as they were when tested."""

    promise: JointPromise
    questions: list[JointThreshold]

    def find(self, name: str, question: Question, fit_name: str | None) -> JointThreshold | None:
        """`fit_name` is that of the calibration's own fit for the question. `name` settles a tie."""
        found = list(self._matching(name, question, fit_name))
        return next((each for each in found if each.name == name), found[0] if found else None)

    def _matching(self, name: str, question: Question, fit_name: str | None) -> Iterable[JointThreshold]:
        key = question_key(question)
        for each in self.questions:
            if each.tried is None:
                matches = each.name == fit_name
            elif each.tried.wordings is None:
                matches = (each.name, each.tried.type) == (name, question.type)
            else:
                matches = key in each.tried.wordings
            if matches:
                yield each
