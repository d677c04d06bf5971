"""What the readers of coding agents' own logs share."""

from dataclasses import replace

from turnout.training.episodes.episode import Message

# Why a step gets no label, in the words of an import's summary.
REWOUND = "steps that the user took back by going back to an earlier message"
CUT_SHORT = "steps that were cut short before the agent had called a tool or finished its reply"
REJECTED = "steps whose command the user rejected"


def as_cut_short(message: Message) -> Message:
    """For a message that did not end its turn. Its text is no label, unless a call follows in the same step."""
    return replace(message, skip_reason=CUT_SHORT) if message.role == "assistant" and not message.calls else message


def mark_last_step_rejected(messages: list[Message]) -> None:
    for index in reversed(range(len(messages))):
        if messages[index].role == "assistant":
            messages[index] = replace(messages[index], skip_reason=REJECTED)
            return
