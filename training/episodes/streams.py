"""Putting a streamed reply back together, from server-sent events or from a list of chunks."""

from collections import defaultdict
from typing import Any

from turnout.training.episodes.values import Json, decoded, first

ANTHROPIC_EVENTS = ("message_start", "content_block_start", "content_block_delta")
BEDROCK_EVENTS = {"messageStart", "contentBlockStart", "contentBlockDelta"}


def chunks_in(body: Any) -> list[Json] | None:
    """None if `body` is not a stream."""
    if isinstance(body, str):
        if body.lstrip().startswith(("data:", "event:", ": ")):
            lines = [line.removeprefix("data:") for line in body.split("\n") if line.startswith("data:")]
        elif body.startswith("{"):  # One chunk a line.
            lines = body.split("\n")
        else:
            return None
        body = [chunk for chunk in map(decoded, lines) if isinstance(chunk, dict)]
    if isinstance(body, list) and all(isinstance(chunk, dict) for chunk in body) and any(map(_is_chunk, body[:3])):
        return body
    return None


def whole_body(chunks: list[Json]) -> Json:
    """The body of the same reply, unstreamed. It has an `error` if the stream broke off."""
    opening = next(filter(_is_chunk, chunks))
    if "choices" in opening:
        return _chat_completion(chunks)
    if "candidates" in opening:
        return _gemini_response(chunks)
    if "done" in opening:
        return _ollama_response(chunks)
    if BEDROCK_EVENTS & opening.keys():
        return _bedrock_response(chunks)
    return _anthropic_message(chunks) if opening["type"] in ANTHROPIC_EVENTS else _openai_response(chunks)


def _is_chunk(chunk: Json) -> bool:
    if isinstance(chunk.get("choices"), list):
        return any(isinstance(choice, dict) and "delta" in choice for choice in chunk["choices"])
    event = str(chunk.get("type"))
    if event in ANTHROPIC_EVENTS or event.startswith("response."):
        return True
    return "candidates" in chunk or {"done", "message"} <= chunk.keys() or bool(BEDROCK_EVENTS & chunk.keys())


def _finished(body: Json, finish_reason: Any) -> Json:
    return body | {"finish_reason": finish_reason} if finish_reason else {"error": "The stream broke off."}


def _chat_completion(chunks: list[Json]) -> Json:
    texts: list[str] = []
    calls: dict[Any, Json] = {}
    place_of_call: dict[Any, Any] = {}  # By index. Some servers give every call the same index, but its own id.
    finish_reason = None
    for choice in (choice for chunk in chunks for choice in chunk.get("choices") or () if not choice.get("index")):
        finish_reason = choice.get("finish_reason") or finish_reason
        delta = choice.get("delta") or {}
        texts.append(delta.get("content") or delta.get("refusal") or "")
        legacy_call = [{"function": delta["function_call"]}] if delta.get("function_call") else []
        for piece in delta.get("tool_calls") or legacy_call:
            index, function = piece.get("index"), piece.get("function") or {}
            if piece.get("id") and function.get("name"):
                place_of_call[index] = (index, piece["id"])
            call = calls.setdefault(place_of_call.get(index, index), {"id": piece.get("id"), "pieces": []})
            call["name"] = call.get("name") or function.get("name")
            call["pieces"].append(function.get("arguments") or "")
    whole_calls = [call | {"arguments": "".join(call["pieces"])} for call in calls.values()]
    return _finished({"role": "assistant", "content": "".join(texts), "tool_calls": whole_calls}, finish_reason)


def _openai_response(events: list[Json]) -> Json:
    items = [event["item"] for event in events if event.get("type") == "response.output_item.done"]
    for event in events:
        if event.get("type") in ("response.completed", "response.incomplete", "response.failed"):
            return event["response"] | {"output": event["response"].get("output") or items}
    return _finished({}, None)


def _anthropic_message(events: list[Json]) -> Json:
    blocks: dict[int, Json] = {}
    pieces: dict[int, list[str]] = defaultdict(list)
    stop_reason = None
    for event in events:
        if event.get("type") == "content_block_start":
            blocks[event["index"]] = event["content_block"]
        elif event.get("type") == "content_block_delta":
            pieces[event["index"]].append(first(event["delta"], ("text", "partial_json")) or "")
        elif event.get("type") == "message_delta":
            stop_reason = event["delta"].get("stop_reason")
    for index, block in blocks.items():
        if text := "".join(pieces[index]):
            blocks[index] = block | {"text" if block["type"] == "text" else "input": text}
    return _finished({"role": "assistant", "content": list(blocks.values())}, stop_reason)


def _bedrock_response(events: list[Json]) -> Json:
    """Its events are Anthropic's under other names."""
    renamed: list[Json] = []
    started: set[int] = set()
    for event in events:
        if stop := event.get("messageStop"):
            renamed.append({"type": "message_delta", "delta": {"stop_reason": stop["stopReason"]}})
        elif block := event.get("contentBlockStart") or event.get("contentBlockDelta"):
            continues_last_block = bool(started) and "delta" in block  # For a log that leaves the indices out.
            index = block.get("contentBlockIndex", len(started) - 1 if continues_last_block else len(started))
            if index not in started:
                started.add(index)
                call = (block.get("start") or {}).get("toolUse")
                opened = call | {"type": "tool_use"} if call else {"type": "text"}
                renamed.append({"type": "content_block_start", "index": index, "content_block": opened})
            delta = block.get("delta") or {}
            piece = {"text": delta.get("text") or (delta.get("toolUse") or {}).get("input")}
            renamed.append({"type": "content_block_delta", "index": index, "delta": piece})
    return _anthropic_message(renamed)


def _gemini_response(chunks: list[Json]) -> Json:
    candidates = [candidate for chunk in chunks for candidate in (chunk.get("candidates") or [])[:1]]
    parts: list[Json] = []
    texts: list[str] = []
    for part in (part for candidate in candidates for part in (candidate.get("content") or {}).get("parts") or ()):
        if part.get("text") is not None and not part.get("thought"):
            texts.append(part["text"])
        else:
            parts += [{"text": "".join(texts)}, part]
            texts = []
    finish_reasons = [first(candidate, ("finishReason", "finish_reason")) for candidate in candidates]
    body = {"role": "model", "parts": [*parts, {"text": "".join(texts)}]}
    return _finished(body, next(filter(None, finish_reasons), None))


def _ollama_response(chunks: list[Json]) -> Json:
    pieces = [chunk.get("message") or {} for chunk in chunks]
    text = "".join(piece.get("content") or "" for piece in pieces)
    calls = [call for piece in pieces for call in piece.get("tool_calls") or ()]
    return _finished({"role": "assistant", "content": text, "tool_calls": calls}, chunks[-1].get("done"))
