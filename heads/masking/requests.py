"""Masking keys, tokens and passwords in requests, by the name of their field and by their shape.

The recorder, the importer and a decider that was trained on masked cases all mask here, so a decider sees live requests
as it saw its cases. Masking what is already masked changes nothing.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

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
    """Masks the state and the questions. The other fields of a subclass, such as a case's labels, stay as they are."""
    state = mask_value(request.state)
    # A question or an option may well be called `password`. That makes no secret of its wording.
    questions = dict(zip(mask_names(request.questions), map(_mask_question, request.questions.values()), strict=True))
    if state == request.state and questions == request.questions:
        return MaskedRequest(request, request)
    return MaskedRequest(request.model_copy(update={"state": state, "questions": questions}), request)


def mask_value(value: Any) -> Any:
    """Any JSON value. Whatever is under a secret's name becomes `[secret]`, unless it is empty, null or a boolean."""
    if isinstance(value, str):
        return mask_text(value)
    if isinstance(value, dict):
        return _mask_object(value)
    if isinstance(value, list | tuple):
        return _mask_list(value)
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


def _mask_object(fields: dict[Any, Any]) -> dict[Any, Any]:
    masked = {}
    names = [str(key) for key in fields]
    for (key, value), name, masked_name in zip(fields.items(), names, mask_names(names), strict=True):
        is_secret = is_secret_name(name) or _is_secret_beside(name, fields)
        masked[key if masked_name == name else masked_name] = _hidden(value) if is_secret else mask_value(value)
    return masked


def _is_secret_beside(name: str, fields: dict[Any, Any]) -> bool:
    """As in {"name": "Authorization", "value": ...} and {"user": ..., "pass": ...}."""
    if name == "value":
        named = fields.get("name") or fields.get("key")
        return isinstance(named, str) and is_secret_name(named)
    return name == "pass" and not fields.keys().isdisjoint(("user", "username", "login", "email"))


def _mask_list(items: Sequence[Any]) -> list[Any]:
    masked = []
    for index, item in enumerate(items):
        if index and _is_secret_option(items[index - 1]):
            masked.append(_hidden(item))
        elif _is_secret_pair(item):
            masked.append([mask_text(item[0]), _hidden(item[1])])
        else:
            masked.append(mask_value(item))
    return masked


def _is_secret_pair(item: Any) -> bool:
    """As in the headers [["Authorization", ...], ["Host", ...]]."""
    return isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[0], str) and is_secret_name(item[0])


def _hidden(value: Any) -> Any:
    """That a password is missing or empty is no secret, and may be just what a question is about."""
    return value if value is None or isinstance(value, bool) or value in ("", [], {}) else MASK


def _is_secret_option(argument: Any) -> bool:
    """As in the command ["mysql", "--password", ...]."""
    return isinstance(argument, str) and argument.startswith("--") and "=" not in argument and is_secret_name(argument)


def _mask_question(question: Question) -> Question:
    criteria: Any = question.criteria
    if isinstance(criteria, dict):
        criteria = dict(zip(mask_names(criteria), _mask_each(criteria.values()), strict=True))
    elif criteria is not None:
        criteria = _mask_each(criteria)
    instructions = mask_value(question.instructions)
    changes = {
        name: value
        for name, value in (("instructions", instructions), ("criteria", criteria))
        if value != getattr(question, name)
    }
    return question.model_copy(update=changes) if changes else question


def _mask_each(descriptions: Collection[Any]) -> list[Any]:
    """A long list of options is tested all at once."""
    given = [description for description in descriptions if description is not None]
    if all(isinstance(description, str) for description in given) and not may_hold_secret("\n".join(given)):
        return list(descriptions)
    return [mask_value(description) for description in descriptions]


def _translate_answers(answers: Answers, source: Request, target: Request) -> dict[str, dict[str, Any]]:
    if source is target:
        return dict(answers)
    target_names = dict(zip(source.questions, target.questions, strict=True))
    return {
        target_names[name]: target.questions[target_names[name]].restated(answer, source.questions[name])
        for name, answer in answers.items()
    }
