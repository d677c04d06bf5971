"""Masking the secrets in a case that an import has made."""

from collections.abc import Iterable, Iterator
from functools import lru_cache

from turnout.heads.cases import Case
from turnout.heads.masking.text import mask_text
from turnout.training.cases.masking import masked
from turnout.training.episodes.episode import Episode
from turnout.training.episodes.values import Json
from turnout.training.state import CALL_WORKS, NEXT_TOOL


def masked_case(fields: Json) -> Json:
    case = Case.model_validate(fields)
    without_secrets = masked(case)
    return fields if without_secrets is case else without_secrets.model_dump(include=set(fields), exclude_unset=True)


def masked_steps(cases: Iterable[Json], episode: Episode) -> Iterator[Json]:
    """The same as `masked_case` of each, in far less time.

    A state's texts and the tools' descriptions were masked as they were built. That leaves the tools' names, a name
    joined to its arguments, and any other question.
    """
    names = {*episode.tools, *(call.name for message in episode.messages for call in message.calls)}
    names_are_safe = all(map(_is_safe_name, names))
    for case in cases:
        questions = case["questions"]
        proposed_call = questions[CALL_WORKS]["criteria"]["true"] if _is_built_in(case, CALL_WORKS) else ""
        is_safe = names_are_safe and all(_is_built_in(case, name) for name in questions)
        yield case if is_safe and not _has_secret(proposed_call) else masked_case(case)


def _is_built_in(case: Json, name: str) -> bool:
    """A user's function may give its question any name, but it gets a case of its own."""
    return name in (NEXT_TOOL, CALL_WORKS) and name in case["questions"] and not case["id"].endswith(".asked")


@lru_cache(4096)
def _is_safe_name(name: str) -> bool:
    return not name.startswith("--") and not _has_secret(name)


def _has_secret(text: str) -> bool:
    return mask_text(text) != text
