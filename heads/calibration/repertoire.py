"""The questions that a `set` or `match` head has learned.

Such a head never learns to read a question, only to tell its few questions apart. To any other it would give the
answer to one of those, with the same confidence.
"""

from functools import cached_property

from turnout.heads.calibration.keys import Keys, question_key
from turnout.heads.calibration.scope import OptionList
from turnout.heads.errors import BadRequest
from turnout.heads.questions import Question, Request, Schema, as_text

VARIED_WORDINGS = 30  # With this many wordings of one type, a head has had to read them.
MAX_QUESTIONS_NAMED, MAX_SHOWN_CHARACTERS = 10, 120


class LearnedQuestion(Schema):
    name: str
    key: str  # See `question_key`.
    options: Keys | None  # See `option_names`. None if new ones came all the time.
    example: Question | None = None  # Only of a wording that recurs. One that does not may be a user's text.

    def knows_options(self, question: Question) -> bool:
        if self.options is None:
            return True
        asked = OptionList.of(question).name_keys
        return 2 * len(asked & self.options) >= len(asked)

    def includes(self, other: "LearnedQuestion") -> bool:
        has_options = self.options is None or (other.options is not None and other.options <= self.options)
        return self.key == other.key and has_options

    def describe(self) -> str:
        if self.example is None or self.example.instructions is None:
            return repr(self.name[:MAX_SHOWN_CHARACTERS])
        instructions = as_text(self.example.instructions)[:MAX_SHOWN_CHARACTERS]
        return f"{self.name[:MAX_SHOWN_CHARACTERS]!r} ({self.example.type}: {instructions!r})"


class Repertoire(Schema):
    questions: list[LearnedQuestion]
    varied_types: list[str]  # Any wording of these types is answered.

    @cached_property
    def _by_key(self) -> dict[str, list[LearnedQuestion]]:
        by_key: dict[str, list[LearnedQuestion]] = {}
        for learned in self.questions:
            by_key.setdefault(learned.key, []).append(learned)
        return by_key

    def knows(self, question: Question) -> bool:
        if question.type in self.varied_types:
            return True
        return any(learned.knows_options(question) for learned in self._by_key.get(question_key(question), ()))

    def unknown_in(self, request: Request) -> list[str]:
        return [name for name, question in request.questions.items() if not self.knows(question)]

    def examples(self) -> dict[str, Question]:
        return {learned.name: learned.example for learned in reversed(self.questions) if learned.example}

    def check(self, request: Request) -> None:
        for name in self.unknown_in(request)[:1]:
            same_wording = question_key(request.questions[name]) in self._by_key
            varying_part = request.questions[name].varying_part
            what = f"this question with these {varying_part}" if same_wording else "this question"
            known = list(dict.fromkeys(learned.describe() for learned in self.questions))
            if (more := len(known) - MAX_QUESTIONS_NAMED) > 0:
                known[MAX_QUESTIONS_NAMED:] = [f"{more:,} more"]
            known += [f"any {kind} question" for kind in self.varied_types]
            raise BadRequest(
                f"questions.{name[:80]}: this decider was not trained on {what}, so its answer would mean nothing. "
                f"It knows {', '.join(known)}. Send the type, instructions and criteria as they were in its cases, "
                "or train it on this question too."
            )
