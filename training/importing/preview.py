"""`turnout import --show`: an episode as it was understood, with the labels that each step got."""

import re
from collections import defaultdict
from collections.abc import Sequence

from turnout.heads.masking.text import mask_text
from turnout.training.episodes.episode import Episode, Message
from turnout.training.episodes.values import Json
from turnout.training.state import StateOptions

MAX_TEXT_CHARS = 100
MAX_TOOLS_CHARS = 300
CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def episode_lines(episode: Episode, cases: Sequence[Json], options: StateOptions) -> list[str]:
    def shown(text: str, max_chars: int = MAX_TEXT_CHARS) -> str:
        """On one line, and with nothing that a terminal would act on."""
        text = mask_text(text) if options.mask_secrets else text
        text = " ".join(CONTROL_CHARACTERS.sub(" ", text).split())
        return text if len(text) <= max_chars else f"{text[:max_chars]}..."

    labels_by_step: dict[int, list[str]] = defaultdict(list)
    for case in cases:
        labels_by_step[case["imported_from"]["step"]] += _labels(case)
    lines = [f"Run at {episode.place}", f"  {'tools':<9} {shown(', '.join(episode.tools), MAX_TOOLS_CHARS)}"]
    for index, message in enumerate(episode.messages):
        lines += [f"  {who:<9} {shown(text)}".rstrip() for who, text in _entries(message, options)]
        if labels := labels_by_step[index]:
            lines.append(f"  {'':<9} => {', '.join(map(shown, labels))}")
        elif message.role == "assistant":
            lines.append(f"  {'':<9} => no label" + (f" ({message.skip_reason})" if message.skip_reason else ""))
    return [*lines, ""]


def _entries(message: Message, options: StateOptions) -> list[tuple[str, str]]:
    if message.calls:
        return [("call", f"{call.name} {call.arguments}") for call in message.calls]
    if message.role == "tool":
        return [(options.verdict(message).value, message.text)]
    return [(message.role, message.text)]


def _labels(case: Json) -> list[str]:
    shared = {question: " and ".join(shares) for question, shares in case.get("soft_labels", {}).items()}
    return [f"{question}: {label}" for question, label in (case.get("labels", {}) | shared).items()]
