"""Giving each call its own result, and counting those that are lost."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from turnout.training.episodes.episode import Episode, Message, ToolCall
from turnout.training.importing.summary import Skips

LOST_RESULT = "call_works labels, where the run goes on but the call's result is missing"
LOST_CALL = "tools' results that match no call"
ANSWERED_BY_A_TOOL = "steps that read as a reply to the user, but that a tool answers"
# How agents that write their calls as text are shown the result, in a message with the user's role.
OBSERVATION = re.compile(
    r"\s{0,9}(?:Observation:|OBSERVATION:|EXECUTION RESULT|FUNCTION RESPONSE|Tool (?:[Oo]utput|[Rr]esult)|Call id:"
    r"|<(?:tool_response|tool_result|function_results|observation|returncode)\b|exitcode: )"
)


def match_results(episode: Episode, skips: Skips) -> None:
    """Afterwards a step's calls have distinct ids, and a result has its call's id or none."""
    messages = episode.messages
    starts = [index for index, message in enumerate(messages) if message.role == "assistant"]
    matched = messages[: starts[0]] if starts else messages
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=False):
        step, after = messages[start], messages[start + 1 : end]
        if not step.calls:
            matched += [_checked_reply(step, after), *after]
        elif _is_matched_already(step, after):
            matched += [step, *after]
        else:
            matched += _matched(step, after, episode, skips, goes_on=end < len(messages))
    episode.messages = matched


def _checked_reply(step: Message, after: list[Message]) -> Message:
    if after and not step.skip_reason and (after[0].role == "tool" or OBSERVATION.match(after[0].text)):
        return replace(step, skip_reason=ANSWERED_BY_A_TOOL)
    return step


def _is_matched_already(step: Message, after: list[Message]) -> bool:
    """The usual step, which needs no work."""
    call, *others = step.calls
    is_plain = not others and call.id and not call.span_result and not call.namespace
    return bool(is_plain) and [message.call_id for message in after if message.role == "tool"] == [call.id]


def _matched(step: Message, after: list[Message], episode: Episode, skips: Skips, goes_on: bool) -> list[Message]:
    if after and after[0].role == "user" and OBSERVATION.match(after[0].text):
        after = [replace(after[0], role="tool", text=after[0].text.removeprefix("Observation:").strip()), *after[1:]]
    results = {index: message for index, message in enumerate(after) if message.role == "tool"}
    index_of_result = _pairs(step.calls, results)
    has_distinct_ids = len({call.id for call in step.calls if call.id}) == len(step.calls)
    after = [replace(message, call_id=None) if message.call_id else message for message in after]
    calls, only_in_spans = [], []
    for number, call in enumerate(step.calls):
        call = replace(call, id=call.id if has_distinct_ids else f"call {number}", name=_listed_name(call, episode))
        calls.append(call)
        ran = call.span_result
        if (index := index_of_result.get(number)) is not None:
            failed = True if ran and ran.failed else after[index].failed
            after[index] = replace(after[index], call_id=call.id, failed=failed)
        elif ran and (ran.text or ran.failed is not None):
            only_in_spans.append(replace(ran, call_id=call.id))
        elif goes_on and not step.skip_reason:
            skips.add(LOST_RESULT, episode.place)
    if (unmatched := len(results) - len(index_of_result)) and not step.skip_reason:
        skips.add(LOST_CALL, episode.place, unmatched)
    return [replace(step, calls=tuple(calls)), *only_in_spans, *after]


def _listed_name(call: ToolCall, episode: Episode) -> str:
    qualified = f"{call.namespace}.{call.name}"
    return qualified if call.namespace and qualified in episode.tools else call.name


def _pairs(calls: Sequence[ToolCall], results: dict[int, Message]) -> dict[int, int]:
    """The key of each call's result, by the call's number: by id, else by name and order, else by order alone."""
    pairs: dict[int, int] = {}
    left = dict(results)

    def pair_by(key_of_call: Callable[[ToolCall], Hashable], key_of_result: Callable[[Message], Hashable]) -> None:
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        for index, result in left.items():
            waiting[key_of_result(result)].append(index)
        for number, call in enumerate(calls):
            if number not in pairs and (key := key_of_call(call)) and waiting[key]:
                pairs[number] = waiting[key].popleft()
                del left[pairs[number]]

    pair_by(lambda call: call.id, lambda result: result.call_id)
    pair_by(lambda call: call.name, lambda result: result.name)
    if len(left) == len(calls) - len(pairs):  # With one missing, order would tell nothing.
        pair_by(lambda call: True, lambda result: True)
    return pairs
