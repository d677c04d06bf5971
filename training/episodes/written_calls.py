"""Calls that a model wrote out in its text, as open models' chat templates and ReAct prompts have it do."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from turnout.training.episodes.definitions import Tools, is_definition, tools
from turnout.training.episodes.episode import Message, ToolCall
from turnout.training.episodes.values import arguments_text, decoded, first, printed_value

UNREAD_CALL = "steps whose text seems to hold a tool call that cannot be read"

SIGN_OF_A_CALL = re.compile(
    r"<\|?(?:tool_?calls?|tool_use|function_?calls?|function=|invoke |python_tag|execute_)|\[TOOL_CALLS\]"
    r"|^(?:Action(?: \d+)?|Calling tools):|tool_calls['\"]?[=:] ?\[\s{0,20}[{A-Z]"
    r"|^\w{0,40}(?:ToolCall|ToolUseBlock|FunctionCall)\(",
    re.MULTILINE,
)
JSON_CALL_TAG = re.compile(r"<tool_call>|<functioncall>|\[TOOL_CALLS\]|<\|python_tag\|>")
END_TAG = re.compile(r"</tool_call>|</functioncall>|<\|\w+\|>")
FUNCTION_TAG = re.compile(r"<function=([\w.-]{1,100})>")
PARAMETER_TAG = re.compile(r"<parameter=([\w.-]{1,100})>")
REACT_CALL = re.compile(r"^Action: {0,5}([^\n]{1,100})\n\s{0,20}Action Input:", re.MULTILINE)


def with_written_calls(messages: list[Message]) -> list[Message]:
    """For a conversation with no proper calls. Whatever answers a written call is its result, whoever's role it has."""
    read: list[Message] = []
    for message in messages:
        if message.role == "assistant":
            read += _steps_in(message)
        elif message.role != "system" and read and read[-1].calls:
            read += _results_in(message)
        else:
            read.append(message)
    return read


def tools_in_prompt(system_prompt: str) -> Tools:
    """Chat templates list them between `<tools>` tags, as a JSON list or one a line."""
    for block in system_prompt.split("<tools>")[1:]:
        listed = block.partition("</tools>")[0].strip()
        found = (
            printed_value(listed) if listed.startswith("[") else [printed_value(line) for line in listed.splitlines()]
        )
        if isinstance(found, list) and found and all(map(is_definition, found)):
            return tools(found)
    return {}


def _steps_in(step: Message) -> list[Message]:
    text = step.text
    if not SIGN_OF_A_CALL.search(text):
        calls = _json_calls(decoded(text.strip().removeprefix("```json").removesuffix("```")))
        return [replace(step, text="", calls=calls) if calls else step]
    if REACT_CALL.search(text):
        return list(_react_steps(text))
    calls = _tagged_calls(text)
    return [replace(step, calls=calls) if calls else replace(step, skip_reason=UNREAD_CALL)]


def _tagged_calls(text: str) -> tuple[ToolCall, ...]:
    """Empty unless every one can be read."""
    if functions := _sections(FUNCTION_TAG, text):
        return tuple(ToolCall(None, name, _tagged_arguments(body)) for name, body in functions)
    # With no tags, the text may be an SDK's objects as Python prints them, one a line.
    bodies = [END_TAG.split(body)[0] for body in JSON_CALL_TAG.split(text)[1:]] or text.strip().split("\n")
    written = [_json_calls(printed_value(body.strip())) for body in bodies]
    return tuple(call for calls in written for call in calls) if all(written) else ()


def _tagged_arguments(body: str) -> str:
    body = body.partition("</function>")[0]
    parameters = {name: value.partition("</parameter>")[0].strip() for name, value in _sections(PARAMETER_TAG, body)}
    return arguments_text(parameters or body.strip())


def _json_calls(value: Any) -> tuple[ToolCall, ...]:
    """Empty unless `value` is a call, or a list of nothing else."""
    calls = []
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, dict):
            return ()
        item = item["function"] if isinstance(item.get("function"), dict) else item
        name = first(item, ("name", "action", "tool", "tool_name"))
        arguments = first(item, ("arguments", "parameters", "args", "input", "action_input", "tool_input"))
        if not isinstance(name, str) or name in ("", "Final Answer") or arguments is None:
            return ()
        calls.append(ToolCall(None, name, arguments_text(arguments)))
    return tuple(calls)


def _react_steps(text: str) -> Iterator[Message]:
    """Some frameworks append each observation, and the steps after it, to the same message."""
    for name, rest in _sections(REACT_CALL, text):
        arguments, observed, after = rest.partition("\nObservation:")
        yield Message("assistant", calls=(ToolCall(None, name.strip(), arguments_text(arguments.strip())),))
        after, answered, answer = after.partition("\nFinal Answer:")
        if observed and after.strip():
            yield Message("tool", after.partition("\nThought:")[0].strip())
        if answered:
            yield Message("assistant", answer.strip())


def _results_in(message: Message) -> list[Message]:
    blocks = [block.partition("</tool_response>")[0] for block in message.text.split("<tool_response>")[1:]]
    texts = blocks or [message.text.removeprefix("Observation:")]
    return [replace(message, role="tool", text=text.strip()) for text in texts]


def _sections(heading: re.Pattern[str], text: str) -> list[tuple[str, str]]:
    """What each heading's one group captured, with the text up to the next heading."""
    _, *pieces = heading.split(text)
    return list(zip(pieces[::2], pieces[1::2], strict=True))
