"""Reading the answers in an upstream's reply, and holding them to the questions that it was asked."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json, to_json

from turnout.heads.calibration.calibrator import Reason
from turnout.heads.questions import Box, Choice, MalformedAnswer, Noul
from turnout.server.dialects.call import ApiCall, Json
from turnout.server.exchange import Reply

INPUT_TOKENS = ("input_tokens", "inputTokens", "total_input_tokens")


@dataclass(frozen=True)
class UpstreamAnswers:
    envelope: Json  # The whole reply.
    answers: dict[str, Json]  # The sound ones by question, in the dialect's words.
    opinions: dict[str, Json]  # Those of them that give a label, in our words.
    faults: dict[str, MalformedAnswer]  # What is wrong with each of the others.

    def field(self, name: str) -> str | None:
        return str(self.envelope[name]) if self.envelope.get(name) else None

    @property
    def input_tokens(self) -> int | None:
        """In any dialect's spelling. None unless it is a plausible count."""
        usage = self.envelope.get("usage")
        count = next((usage[name] for name in INPUT_TOKENS if name in usage), None) if isinstance(usage, dict) else None
        return count if isinstance(count, int) and 0 < count < 1 << 31 else None


@contextmanager
def well_formed() -> Iterator[None]:
    """Turns the errors of reading JSON that has another shape into `MalformedAnswer`."""
    try:
        yield
    except MalformedAnswer:
        raise
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError):
        raise MalformedAnswer("an answer or one of its fields is missing, or does not fit the question") from None


def read_answers(call: ApiCall, reply: Reply, names: Collection[str]) -> UpstreamAnswers:
    """From a reply to these questions of the call. It raises `MalformedAnswer` if the reply as a whole is unusable."""
    envelope = _read_json(reply)
    with well_formed():
        given = call.answers_in(envelope, names)
    read = UpstreamAnswers(envelope, answers={}, opinions={}, faults={})
    for name, answer in given.items():
        try:
            with well_formed():
                _check_name(name, answer)
                opinion = call.request.questions[name].read_opinion(call.from_wire(name, answer))
        except MalformedAnswer as fault:
            read.faults[name] = fault
            continue
        read.answers[name] = answer
        if opinion:
            read.opinions[name] = opinion
    return read


def as_deferred(answer: Json, reason: str) -> Json:
    """The upstream's answer, with why it was asked. If it is another Turnout, its own verdict on its answer stands."""
    return answer | {"x_source": "upstream"} | ({} if "x_accept" in answer else {"x_reason": reason})


def relay_unread(reply: Reply) -> Reply:
    """The reply to a request that we could not read, such as one with audio, with each answer's source marked."""
    envelope = _read_json(reply)
    with well_formed():
        answers = envelope["answers"]
        for answer in answers.values() if isinstance(answers, dict) else answers:
            _check_against_itself(answer)
            answer |= as_deferred(answer, Reason.NO_LOCAL_ANSWER)
    return Reply(to_json(envelope))


def _read_json(reply: Reply) -> Any:
    try:
        return from_json(reply.body, allow_inf_nan=False)
    except ValueError:
        raise MalformedAnswer("the body is not JSON") from None


def _check_name(name: str, answer: Json) -> None:
    """Where answers come in a list, one that is out of order would go to another question."""
    goes_by_place = name.startswith("#")
    if not goes_by_place and answer.get("name") not in (None, name):
        raise MalformedAnswer("an answer has the name of another question")


def _check_against_itself(answer: Json) -> None:
    """All that can be checked without the question."""
    if answer.get("type") == "noul":
        Noul(type="noul", instructions="").read_opinion(answer)
    elif answer.get("type") == "box":
        Box(type="box").read_opinion(answer)
    elif answer.get("type") == "choice" and isinstance(answer.get("probabilities"), dict):
        Choice(type="choice", criteria=dict.fromkeys(answer["probabilities"])).read_opinion(answer)
