"""OpenAI and Anthropic logs: whole conversations, or request and response pairs."""

from collections.abc import Iterable, Iterator
from typing import Any

from turnout.training.episodes import chat
from turnout.training.episodes.episode import Episode
from turnout.training.importing.readers.json_records import Record, skip_if_malformed
from turnout.training.importing.summary import Skips

NAME = "OpenAI or Anthropic messages"


def recognises(record: dict[str, Any]) -> bool:
    return "messages" in record or {"request", "response"} <= record.keys()


def read(records: Iterable[Record], skips: Skips) -> Iterator[Episode]:
    for place, record in records:
        with skip_if_malformed(place, skips):
            if "request" in record:
                request = chat.decoded(record["request"])
                yield exchange(place, request, chat.decoded(record["response"]), record | request, partial=True)
            else:
                yield exchange(place, record, record.get("response"), record, partial="response" in record)


def exchange(place: str, request: Any, response: Any, fields: dict[str, Any], partial: bool) -> Episode:
    """One model call. Either side may be a whole body or just its messages."""
    request = request if isinstance(request, dict) else {"messages": request}
    asked = request["messages"] if "messages" in request else request["input"]
    asked = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked
    system = request.get("system") or request.get("instructions")
    items = [*([{"role": "system", "content": system}] if system else []), *asked, *_reply(response)]
    offered = request.get("tools") or request.get("functions") or (isinstance(response, dict) and response.get("tools"))
    return Episode(place, chat.messages(items), chat.tools(offered), fields, partial)


def _reply(response: Any) -> list[Any]:
    if not isinstance(response, dict):
        return [{"role": "assistant", "content": response}] if isinstance(response, str) else response or []
    if "choices" in response:
        return [choice["message"] for choice in response["choices"][:1]]
    if "output" in response or response.get("error"):
        return response.get("output") or []
    return [{"role": "assistant"} | response]
