"""The questions that were asked together, for the models on which they sway each other's answers.

Such a model answers the same question differently beside other ones, so a threshold that was fitted with one set of
questions says nothing about another set.
"""

import json
from collections.abc import Mapping, Sequence

from turnout.heads.calibration.keys import digest, question_key
from turnout.heads.calibration.scope import OptionList
from turnout.heads.questions import Question, Schema


class QuestionSet(Schema):
    key: str  # Of the questions' names and wordings, in order.
    lists: list[str | None]  # The key of each one's options or criteria. None allows any.

    @classmethod
    def of(cls, questions: Mapping[str, Question]) -> "QuestionSet":
        wordings = [[name, question_key(question)] for name, question in questions.items()]
        lists: list[str | None] = [OptionList.of(question).key for question in questions.values()]
        return cls(key=digest(json.dumps(wordings)), lists=lists)

    @classmethod
    def common_to(cls, sets: Sequence["QuestionSet"]) -> "QuestionSet":
        """`sets` have one key. A list that changed among them, as an agent's tools do, may go on changing."""
        by_question = zip(*(each.lists for each in sets), strict=True)
        return cls(key=sets[0].key, lists=[keys[0] if len(set(keys)) == 1 else None for keys in by_question])

    def covers(self, asked: "QuestionSet") -> bool:
        if self.key != asked.key:
            return False
        return all(fitted in (None, given) for fitted, given in zip(self.lists, asked.lists, strict=True))
