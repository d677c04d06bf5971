"""From `--max-error` and `--max-miss`, as a user wrote them, to limits on the cases' own questions and outcomes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches

from turnout.heads.calibration.limits import Limits
from turnout.heads.cases import Case
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import Question

NO_LIMIT = 1.0  # As a limit on misses, it lifts an earlier one.
SHOWN_NAMES = 10


@dataclass(frozen=True)
class AskedLimits:
    """What is not given here stays as the earlier decider had it, if there is one."""

    max_error: float | None = None
    max_error_by_question: Mapping[str, float] = field(default_factory=dict)
    max_miss: Mapping[str, float] = field(default_factory=dict)  # By "QUESTION:OUTCOME".

    def __post_init__(self) -> None:
        general = {} if self.max_error is None else {"--max-error": self.max_error}
        named = {f"--max-error for {name}": rate for name, rate in self.max_error_by_question.items()}
        misses = {f"--max-miss for {subject}": rate for subject, rate in self.max_miss.items() if rate != NO_LIMIT}
        for option, rate in (general | named | misses).items():
            if not 0 < rate < 1:
                raise TurnoutError(f"{option} is {rate}; it is a share between 0 and 1, such as 0.05.")

    @classmethod
    def parse(cls, max_errors: Sequence[str], max_misses: Sequence[str]) -> "AskedLimits":
        """From the command line's values."""
        errors = _rates_by_subject("--max-error", max_errors, "RATE or QUESTION=RATE, such as 0.05 or team=0.02")
        misses = _rates_by_subject("--max-miss", max_misses, "QUESTION:OUTCOME=RATE, such as refund:true=0.02")
        return cls(errors.pop("", None), errors, misses)

    def on(self, cases: Iterable[Case], earlier: Limits | None = None) -> tuple[Limits, list[str]]:
        """The limits, and lines that say which were kept. It refuses a question or an outcome that no case has."""
        before = earlier or Limits()
        questions: dict[str, list[Question]] = {}
        for case in cases:
            for name, question in case.questions.items():
                questions.setdefault(name, []).append(question)
        for name in self.max_error_by_question:
            if name not in questions:
                raise TurnoutError(f"--max-error: the cases have no question {name!r}. {_hint(name, questions)}")

        max_miss = {name: dict(rates) for name, rates in before.max_miss.items()}
        kept_misses = {(name, outcome): rate for name, rates in max_miss.items() for outcome, rate in rates.items()}
        known_misses = {f"{name}:{outcome}": (name, outcome) for name, outcome in kept_misses}
        for subject, rate in self.max_miss.items():
            name, outcome = known_misses.get(subject) or _question_and_outcome(subject, questions)
            max_miss.setdefault(name, {})[outcome] = rate
            kept_misses.pop((name, outcome), None)
        max_miss = {
            name: {o: rate for o, rate in rates.items() if rate != NO_LIMIT} for name, rates in max_miss.items()
        }
        limits = Limits(
            self.max_error or before.max_error,
            {**before.max_error_by_question, **self.max_error_by_question},
            {name: rates for name, rates in max_miss.items() if rates},
        )

        is_usual = self.max_error or before.max_error == Limits.max_error
        kept = [] if is_usual else [f"--max-error {before.max_error:g}"]
        kept += [
            f"--max-error {name}={rate:g}"
            for name, rate in before.max_error_by_question.items()
            if name not in self.max_error_by_question
        ]
        kept += [f"--max-miss {name}:{outcome}={rate:g}" for (name, outcome), rate in kept_misses.items()]
        return limits, [f"Keeping the decider's limits: {' '.join(kept)}."] if kept else []


def _rates_by_subject(option: str, values: Sequence[str], form: str) -> dict[str, float]:
    """The subject is what stands before the last "=", and is empty if there is none."""
    rates: dict[str, float] = {}
    for value in values:
        subject, _, rate = value.rpartition("=")
        if subject in rates:
            raise TurnoutError(f"{option} is given twice{f' for {subject}' if subject else ''}. Keep one.")
        try:
            rates[subject] = float(rate)
        except ValueError:
            raise TurnoutError(f"{option} is {value!r}; write {form}.") from None
    return rates


def _question_and_outcome(subject: str, questions: Mapping[str, list[Question]]) -> tuple[str, str]:
    """A name or an outcome may hold a colon itself, so the cases settle where the one ends."""
    if ":" not in subject:
        raise TurnoutError(f"--max-miss needs a question and an outcome, as in {subject or 'refund'}:OUTCOME=0.02.")
    names = sorted((name for name in questions if subject.startswith(f"{name}:")), key=len, reverse=True)
    if not names:
        name = subject.partition(":")[0]
        raise TurnoutError(f"--max-miss: the cases have no question {name!r}. {_hint(name, questions)}")
    name, label = names[0], subject.removeprefix(f"{names[0]}:")
    if not all(question.labels_are_outcomes for question in questions[name]):
        raise TurnoutError(f"--max-miss: {name!r} is a box, which has no outcomes. Use --max-error {name}=RATE.")
    if not all(question.labels_are_outcomes for question in questions[name]):
        raise TurnoutError(f"--max-miss: {name!r} is a box, which has no outcomes. Use --max-error {name}=RATE.")
    for question in questions[name]:
        if (outcome := question.outcome_of(label)) is not None:
            return name, outcome
    outcomes = dict.fromkeys(outcome for question in questions[name] for outcome in question.outcomes)
    raise TurnoutError(f"--max-miss: the question {name!r} has no outcome {label!r}. {_hint(label, outcomes)}")


def _hint(misspelt: str, names: Iterable[str]) -> str:
    known = list(names)
    if close := get_close_matches(misspelt, known, n=1):
        return f"Did you mean {close[0]!r}?"
    more = f" and {len(known) - SHOWN_NAMES:,} more" if len(known) > SHOWN_NAMES else ""
    return f"There are {', '.join(map(repr, known[:SHOWN_NAMES]))}{more}."
