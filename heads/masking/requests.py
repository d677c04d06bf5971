"""Masking keys, tokens and passwords in requests, by the name of their field and by their shape.

The recorder, the importer and a decider that was trained on masked cases all mask here, so a decider sees live requests
as it saw its cases. Masking what is already masked changes nothing.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from turnout.heads.images import references_in, split_at_references
from turnout.heads.masking.text import MASK, is_secret_name, mask_text, may_hold_secret
from turnout.heads.questions import Question, Request

Answers = Mapping[str, dict[str, Any]]  # By question name, as in `Decision.answers`.

# A digest tells apart names that differ only in their secrets. It is kept short, so that it gives no secret away.
DIGEST_LENGTHS = (2, 4, 8, 64)


@dataclass(frozen=True)
class MaskedRequest:
    """A request without its secrets, and the way back to the caller's own names.

    Questions and options keep their order, and no two of them get the same name.
    """

    request: Request
    original: Request  # The very same object as `request`, if there was nothing to mask.

    def restore_answers(self, answers: Answers) -> dict[str, dict[str, Any]]:
        """Answers to the masked request, as answers to the caller's."""
        return _translate_answers(answers, self.request, self.original)

    def mask_answers(self, answers: Answers) -> dict[str, dict[str, Any]]:
        """Answers to the caller's request, as answers to the masked one."""
        return _translate_answers(answers, self.original, self.request)

    def question_names(self) -> dict[str, str]:
        """Each question's masked name, by the caller's."""
        return dict(zip(self.original.questions, self.request.questions, strict=True))

    def option_names(self) -> dict[str, dict[str, str]]:
        """Each option's masked name, by the caller's names for the question and the option."""
        pairs = zip(self.original.questions.items(), self.request.questions.values(), strict=True)
        return {name: original.renamed_options(masked) for (name, original), masked in pairs}


def mask_request(request: Request) -> MaskedRequest:
    """Masks the state and the questions. The other fields of a subclass, such as a case's labels, stay as they are.

    So do images, and the references to them: without its reference, no model would see an image.
    """
    references = request.assets
    state = mask_value(request.state, references)
    # A question or an option may well be called `password`. That makes no secret of its wording.
    masked_questions = [_mask_question(question, references) for question in request.questions.values()]
    questions = dict(zip(mask_names(request.questions), masked_questions, strict=True))
    if state == request.state and questions == request.questions:
        return MaskedRequest(request, request)
    return MaskedRequest(request.model_copy(update={"state": state, "questions": questions}), request)


def mask_value(value: Any, references: Collection[str] = ()) -> Any:
    """Any JSON value. Whatever is under a secret's name becomes `[secret]`, unless it is empty, null or a boolean."""
    if isinstance(value, str):
        return _mask_around(value, references) if references else mask_text(value)
    if isinstance(value, dict):
        return _mask_object(value, references)
    if isinstance(value, list | tuple):
        return _mask_list(value, references)
    return value


def mask_names(names: Collection[str]) -> list[str]:
    """The names, masked, in their order and still distinct. What a name becomes does not depend on that order."""
    if not may_hold_secret("\n".join(names)):
        return list(names)
    masked = {name: mask_text(name) for name in names}
    alike: dict[str, list[str]] = defaultdict(list)
    for name, masked_name in masked.items():
        alike[masked_name].append(name)
    for masked_name, group in alike.items():
        if len(group) == 1:
            continue
        with_secrets = [name for name in group if name != masked_name]
        for length in DIGEST_LENGTHS:
            marked = {name: _with_digest(masked_name, name, length) for name in with_secrets}
            if len(set(marked.values())) == len(marked) and not any(name in alike for name in marked.values()):
                break
        masked |= marked
    return list(masked.values())


def find_masked_name(name: str, masked_names: Collection[str]) -> str | None:
    """Which of the results of `mask_names` came from this name, if one did."""
    if name in masked_names:
        return name
    masked = mask_text(name)
    candidates = [*(_with_digest(masked, name, length) for length in reversed(DIGEST_LENGTHS)), masked]
    return next((candidate for candidate in candidates if candidate in masked_names), None)


def _with_digest(masked_name: str, name: str, length: int) -> str:
    return f"{masked_name} #{sha256(name.encode(errors='replace')).hexdigest()[:length]}"


def _mask_around(text: str, references: Collection[str]) -> str:
    pieces = split_at_references(text, references)
    return "".join(mask_text(piece) if isinstance(piece, str) else piece.name for piece in pieces)


def _mask_object(fields: dict[Any, Any], references: Collection[str]) -> dict[Any, Any]:
    masked = {}
    names = [str(key) for key in fields]
    for (key, value), name, masked_name in zip(fields.items(), names, mask_names(names), strict=True):
        is_secret = is_secret_name(name) or _is_secret_beside(name, fields)
        masked_value = _hidden(value, references) if is_secret else mask_value(value, references)
        masked[key if masked_name == name else masked_name] = masked_value
    return masked


def _is_secret_beside(name: str, fields: dict[Any, Any]) -> bool:
    """As in {"name": "Authorization", "value": ...} and {"user": ..., "pass": ...}."""
    if name == "value":
        named = fields.get("name") or fields.get("key")
        return isinstance(named, str) and is_secret_name(named)
    return name == "pass" and not fields.keys().isdisjoint(("user", "username", "login", "email"))


def _mask_list(items: Sequence[Any], references: Collection[str]) -> list[Any]:
    masked = []
    for index, item in enumerate(items):
        if index and _is_secret_option(items[index - 1]):
            masked.append(_hidden(item, references))
        elif _is_secret_pair(item):
            masked.append([mask_value(item[0], references), _hidden(item[1], references)])
        else:
            masked.append(mask_value(item, references))
    return masked


def _is_secret_pair(item: Any) -> bool:
    """As in the headers [["Authorization", ...], ["Host", ...]]."""
    return isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[0], str) and is_secret_name(item[0])


def _hidden(value: Any, references: Collection[str]) -> Any:
    """That a password is missing or empty is no secret, and may be just what a question is about."""
    if kept := references_in(value, references):
        return value if kept == [value] else " ".join([MASK, *kept])
    return value if value is None or isinstance(value, bool) or value in ("", [], {}) else MASK


def _is_secret_option(argument: Any) -> bool:
    """As in the command ["mysql", "--password", ...]."""
    return isinstance(argument, str) and argument.startswith("--") and "=" not in argument and is_secret_name(argument)


def _mask_question(question: Question, references: Collection[str]) -> Question:
    criteria: Any = question.criteria
    if isinstance(criteria, dict):
        criteria = dict(zip(mask_names(criteria), _mask_each(criteria.values(), references), strict=True))
    elif criteria is not None:
        criteria = _mask_each(criteria, references)
    instructions = mask_value(question.instructions, references)
    changes = {
        name: value
        for name, value in (("instructions", instructions), ("criteria", criteria))
        if value != getattr(question, name)
    }
    return question.model_copy(update=changes) if changes else question


def _mask_each(descriptions: Collection[Any], references: Collection[str]) -> list[Any]:
    """A long list of options is tested all at once."""
    given = [description for description in descriptions if description is not None]
    if all(isinstance(description, str) for description in given) and not may_hold_secret("\n".join(given)):
        return list(descriptions)
    return [mask_value(description, references) for description in descriptions]


def _translate_answers(answers: Answers, source: Request, target: Request) -> dict[str, dict[str, Any]]:
    if source is target:
        return dict(answers)
    target_names = dict(zip(source.questions, target.questions, strict=True))
    return {
        target_names[name]: target.questions[target_names[name]].restated(answer, source.questions[name])
        for name, answer in answers.items()
    }
