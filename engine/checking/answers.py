"""Whether a decider gives the known answers, and what follows if it does not."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean

from turnout.engine.checking.plain import PlainModel
from turnout.engine.checking.questions import NAME, PLAIN_QUESTIONS, SENTENCES, PlainQuestion, probabilities
from turnout.engine.checking.report import Finding, Status
from turnout.engine.loading import Served
from turnout.heads.checkpoint.recognise import Checkpoint
from turnout.heads.questions import Request, as_text

FINDING = "Answers"
LEAST_RIGHT = 18  # Of 24. A model that ignores the state gets at most 12.
LEAST_FOLLOWED = 10  # Of 12. A fault in one type of question leaves at most 8.
# SmolLM2 answers at chance with 135M and 360M parameters, and well with 1.7B.
LEAST_ABLE_PARAMETERS = 1.5e9
# SmolLM2-135M gives Yes and No over half of its probability, and under a tenth after a wrong chat template.
LEAST_LABEL_SHARE = 0.15
WRONG_MODEL = (
    "Do not rely on its answers. If the forward pass is right, then the fault is in the prompt, the chat template "
    "or the weights: download the model again, and report it if this stays."
)


@dataclass(frozen=True)
class Marks:
    right: int
    followed: int  # Questions whose probabilities moved the right way from one state to the other.
    mistakes: list[str]

    @property
    def good(self) -> bool:
        return self.right >= LEAST_RIGHT and self.followed >= LEAST_FOLLOWED

    def __str__(self) -> str:
        return (
            f"{self.right} of {len(SENTENCES)} known answers are right, and "
            f"{self.followed} of {len(PLAIN_QUESTIONS)} questions follow the state."
        )


@dataclass(frozen=True)
class LabelledPrompt:
    """A prompt, and the tokens with which the model should reply to it."""

    tokens: Sequence[int]
    labels: list[int]


def mark(served: Served, questions: Sequence[PlainQuestion] = PLAIN_QUESTIONS) -> Marks:
    right, followed, mistakes = 0, 0, []
    for plain in questions:
        first, second = (probabilities(served, request) for request in plain.requests())
        first_answer, second_answer = plain.answers.values()
        # The odds of the first state's answer against the second's must be higher on the first state.
        followed += first[first_answer] * second[second_answer] > first[second_answer] * second[first_answer]
        for (state, expected), found in zip(plain.answers.items(), (first, second), strict=True):
            if (top := max(found, key=found.__getitem__)) == expected:
                right += 1
            else:
                mistakes.append(f'"{state} {as_text(plain.question.instructions)}" gave {top}, not {expected}.')
    return Marks(right, followed, mistakes)


def judge(marks: Marks, checkpoint: Checkpoint, parameters: int) -> Finding | None:
    """None for a stock model that is too small to be held to the answers. `judge_small_model` is for those."""
    if marks.good:
        return Finding(FINDING, Status.PASSED, str(marks))
    if checkpoint.files:
        detail = f"{marks} It was trained for other questions, so that shows no fault."
        return Finding(FINDING, Status.UNPROVEN, detail, how_to_prove_trained(checkpoint))
    if not checkpoint.base.kind and parameters < LEAST_ABLE_PARAMETERS:
        return None
    return Finding(FINDING, Status.FAILED, f"{marks} {' '.join(marks.mistakes[:3])}", WRONG_MODEL)


def judge_small_model(marks: Marks, plain: PlainModel | None, prompts: list[LabelledPrompt]) -> Finding:
    """A small chat model guesses. But if its weights and prompt are sound, it does reply with a label."""
    too_small = "A stock model of this size guesses. Train it with `turnout train` before you rely on it."
    if plain is None or not prompts:
        return Finding(FINDING, Status.UNPROVEN, f"{marks} The model is too small to be held to them.", too_small)
    share = mean(float(plain.next_token_probabilities(each.tokens)[each.labels].sum()) for each in prompts)
    if not share >= LEAST_LABEL_SHARE:
        detail = f"{marks} It does not reply Yes or No when asked to: they get {share:.1%} of its probability."
        return Finding(FINDING, Status.FAILED, detail, WRONG_MODEL)
    detail = f"{marks} The model is too small to be held to them. It does reply Yes or No when asked to ({share:.0%})."
    return Finding(FINDING, Status.UNPROVEN, detail, too_small)


def judge_set_head(served: Served) -> Finding:
    """It knows only its own questions, and its folder holds no states with known answers."""
    questions = list(served.known_questions().values())[: len(PLAIN_QUESTIONS)]
    for question in questions or [PLAIN_QUESTIONS[0].question]:  # An older folder does not hold its questions.
        answers = [probabilities(served, Request(state=state, questions={NAME: question})) for state in SENTENCES[::6]]
        if len(question.outcomes) > 1 and all(answer == answers[0] for answer in answers):
            return Finding(FINDING, Status.FAILED, "It gives the very same answer to different states.", WRONG_MODEL)
    detail = "Its answers depend on the state. A set head knows only its own questions, so none has a known answer."
    return Finding(FINDING, Status.UNPROVEN, detail, how_to_prove_trained(served.checkpoint))


def judge_calibration(served: Served) -> Finding:
    """A calibration names the weights, tokenizer, chat template and wording that it was fitted to."""
    if served.calibrator.applies:
        return Finding("Calibration", Status.PASSED, "It was fitted to these very weights, prompt and quantisation.")
    return Finding(
        "Calibration",
        Status.FAILED,
        "It was fitted to other weights, another prompt or another quantisation, so no answer would be accepted.",
        "Restore the files and the --quantize that it was fitted with, or run `turnout calibrate` again.",
    )


def how_to_prove_trained(checkpoint: Checkpoint) -> str:
    return (
        "Only your own cases can prove a trained decider's answers: "
        f"run `turnout eval {checkpoint.source.short_name} --cases FILE`."
    )
