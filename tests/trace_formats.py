"""One run of an agent, written in every format of traces."""

import json

TASK, REPLY = "Where is order 7?", "It is at the depot."
# The failure does not look like one, so only a flag can find it.
CALLS = [("c1", "find", {"order": 7}, "Nothing there", True), ("c2", "track", {"order": 77}, "At the depot", False)]
TOOLS = [{"name": "find", "description": "Find an order"}, {"name": "track", "description": "Track a parcel"}]
WRAPPED = [{"type": "function", "function": tool} for tool in TOOLS]


def history(user, call, result, reply):
    return [user, *(item for step in CALLS for item in (call(*step[:3]), result(step[0], *step[3:]))), reply]


USER = {"role": "user", "content": TASK}
OPENAI = history(
    USER,
    lambda id_, name, args: {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {"id": id_, "type": "function", "function": {"name": name, "arguments": json.dumps(args, indent=1)}}
        ],
    },
    lambda id_, text, failed: {"role": "tool", "tool_call_id": id_, "content": text},
    {"role": "assistant", "content": REPLY},
)
ANTHROPIC = history(
    USER,
    lambda id_, name, args: {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "Hm"},
            {"type": "tool_use", "id": id_, "name": name, "input": args},
        ],
    },
    lambda id_, text, failed: {
        "role": "user",
        "content": [
            {"type": "tool_result", "tool_use_id": id_, "content": text} | ({"is_error": True} if failed else {})
        ],
    },
    {"role": "assistant", "content": [{"type": "text", "text": REPLY}]},
)
RESPONSES = history(
    USER,
    lambda id_, name, args: {"type": "function_call", "call_id": id_, "name": name, "arguments": json.dumps(args)},
    lambda id_, text, failed: {"type": "function_call_output", "call_id": id_, "output": text},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": REPLY}]},
)
GENAI = history(
    {"role": "user", "parts": [{"type": "text", "content": TASK}]},
    lambda id_, name, args: {
        "role": "assistant",
        "parts": [{"type": "tool_call", "id": id_, "name": name, "arguments": args}],
    },
    lambda id_, text, failed: {"role": "tool", "parts": [{"type": "tool_call_response", "id": id_, "response": text}]},
    {"role": "assistant", "parts": [{"type": "text", "content": REPLY}]},
)


def views(messages):
    return [(messages[:n], messages[n]) for n in (1, 3, 5)]


def flat(prefix, value):
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: leaf for name, inner in items for key, leaf in flat(f"{prefix}.{name}", inner).items()}
    return {} if value is None else {prefix: value}


def otlp(model_calls, tool_attributes):
    def span(n, attributes, status=0):
        pairs = [{"key": key, "value": {"stringValue": value}} for key, value in attributes.items()]
        return {
            "traceId": "t",
            "spanId": str(n),
            "startTimeUnixNano": str(n),
            "attributes": pairs,
            "status": {"code": status},
        }

    spans = [span(n, attributes) for n, attributes in enumerate(model_calls)]
    spans += [span(10 + n, tool_attributes(*call[:2]), 2 * call[4]) for n, call in enumerate(CALLS)]
    return [{"resourceSpans": [{"scopeSpans": [{"spans": spans[::-1]}]}]}]


def indexed(message):
    return message | {"tool_calls": [{"id": call["id"], **call["function"]} for call in message.get("tool_calls", [])]}


def openinference(message):
    return {"message": message | {"tool_calls": [{"tool_call": call} for call in message.get("tool_calls", [])]}}


def genai_tool(id_, name):
    return {"gen_ai.tool.name": name, "gen_ai.tool.call.id": id_}


def observation(n, **fields):
    return {"traceId": "t", "startTime": f"2026-01-01T00:00:0{n}Z", **fields}


FLAGGED = {
    "anthropic": [{"system": "Be brief.", "messages": ANTHROPIC, "tools": TOOLS}],
    "anthropic pairs": [{"request": {"messages": a, "tools": TOOLS}, "response": r} for a, r in views(ANTHROPIC)],
    "claude code": [
        {"type": "summary"},
        *({"type": m["role"], "sessionId": "s", "message": m} for m in ANTHROPIC[:2]),
        {
            "type": "user",
            "sessionId": "s",
            "isSidechain": True,
            "uuid": "u",
            "message": {"role": "user", "content": "aside"},
        },
        *({"type": m["role"], "sessionId": "s", "message": m} for m in ANTHROPIC[2:]),
    ],
    "genai": otlp(
        [{"gen_ai.input.messages": json.dumps(a), "gen_ai.output.messages": json.dumps([r])} for a, r in views(GENAI)],
        genai_tool,
    ),
    "genai indexed": otlp(
        [flat("gen_ai.prompt", [*map(indexed, a)]) | flat("gen_ai.completion", [indexed(r)]) for a, r in views(OPENAI)],
        genai_tool,
    ),
    "openinference": otlp(
        [
            flat("llm.input_messages", [*map(openinference, a)]) | flat("llm.output_messages", [openinference(r)])
            for a, r in views(OPENAI)
        ],
        lambda id_, name: {"tool.name": name},
    ),
    "langfuse": [
        {
            "trace": {"id": "t"},
            "observations": [
                *(observation(0, type="GENERATION", input=json.dumps(a), output=r) for a, r in views(OPENAI)),
                *(observation(1, type="TOOL", name=c[1], level="ERROR" if c[4] else "DEFAULT") for c in CALLS),
            ],
        }
    ],
}
UNFLAGGED = {
    "openai": [{"messages": OPENAI, "tools": WRAPPED}],
    "bare messages": [OPENAI],
    "openai pairs": [{"request": {"messages": a}, "response": {"choices": [{"message": r}]}} for a, r in views(OPENAI)],
    "responses": [{"request": {"input": a, "tools": TOOLS}, "response": {"output": [r]}} for a, r in views(RESPONSES)],
    "atif": [
        {
            "schema_version": "ATIF-v1.6",
            "agent": {"tool_definitions": WRAPPED},
            "steps": [
                {"source": "user", "message": TASK},
                *(
                    {
                        "source": "agent",
                        "tool_calls": [{"tool_call_id": id_, "function_name": name, "arguments": args}],
                        "observation": {"results": [{"content": text}]},
                    }
                    for id_, name, args, text, _ in CALLS
                ),
                {"source": "agent", "message": REPLY},
            ],
        }
    ],
}

# Shapes of messages.

GEMINI = history(
    {"parts": [{"text": TASK}]},
    lambda id_, name, args: {
        "role": "model",
        "parts": [{"text": "Hm", "thought": True}, {"functionCall": {"name": name, "args": args}}],
    },
    lambda id_, text, failed: {"role": "user", "parts": [{"function_response": {"response": text}, "text": None}]},
    {"role": "model", "parts": [{"text": REPLY}]},
)
BEDROCK = history(
    {"role": "user", "content": [{"text": TASK}]},
    lambda id_, name, args: {
        "role": "assistant",
        "content": [{"toolUse": {"toolUseId": id_, "name": name, "input": args}}],
    },
    lambda id_, text, failed: {
        "role": "user",
        "content": [
            {"toolResult": {"toolUseId": id_, "content": [{"text": text}], "status": "error" if failed else "success"}}
        ],
    },
    {"role": "assistant", "content": [{"text": REPLY}]},
)
LANGCHAIN = history(
    {"type": "human", "content": TASK},
    lambda id_, name, args: {"type": "ai", "content": "", "tool_calls": [{"id": id_, "name": name, "args": args}]},
    lambda id_, text, failed: {
        "type": "tool",
        "content": text,
        "tool_call_id": id_,
        "status": "error" if failed else "success",
    },
    {"type": "ai", "content": REPLY, "tool_calls": []},
)
SERIALISED = [
    {
        "lc": 1,
        "type": "constructor",
        "id": ["langchain", "messages", f"{message['type'].title()}Message"],
        "kwargs": {key: value for key, value in message.items() if key != "type"},
    }
    for message in LANGCHAIN
]
VERCEL = history(
    USER,
    lambda id_, name, args: {
        "role": "assistant",
        "content": [{"type": "tool-call", "toolCallId": id_, "toolName": name, "input": args}],
    },
    lambda id_, text, failed: {
        "role": "tool",
        "content": [
            {
                "type": "tool-result",
                "toolCallId": id_,
                "output": {"type": "error-text" if failed else "text", "value": text},
            }
        ],
    },
    {"role": "assistant", "content": REPLY},
)
VERCEL_INTERFACE = [
    {"id": "1", "role": "user", "parts": [{"type": "text", "text": TASK}]},
    {
        "id": "2",
        "role": "assistant",
        "parts": [
            {"type": "tool-find", "toolCallId": "c1", "input": CALLS[0][2], "errorText": CALLS[0][3]},
            {"type": "step-start"},
            {"type": "tool-track", "toolCallId": "c2", "input": CALLS[1][2], "output": CALLS[1][3]},
            {"type": "step-start"},
            {"type": "text", "text": REPLY},
        ],
    },
]
PYDANTIC_AI = history(
    {"kind": "request", "parts": [{"part_kind": "user-prompt", "content": TASK}]},
    lambda id_, name, args: {
        "kind": "response",
        "parts": [{"part_kind": "tool-call", "tool_name": name, "args": args, "tool_call_id": id_}],
    },
    lambda id_, text, failed: {
        "kind": "request",
        "parts": [{"part_kind": "retry-prompt" if failed else "tool-return", "tool_name": "t", "content": text}],
    },
    {"kind": "response", "parts": [{"part_kind": "text", "content": REPLY}]},
)


def sharegpt(call, result):
    return history({"from": "human", "value": TASK}, call, result, {"from": "gpt", "value": REPLY})


def written(call, result):
    """A run whose calls and results are only text."""
    return sharegpt(
        lambda id_, name, args: {"from": "gpt", "value": call(name, args)},
        lambda id_, text, failed: {"from": "human", "value": result % text},
    )


SHAREGPT = sharegpt(
    lambda id_, name, args: {"from": "function_call", "value": json.dumps({"name": name, "arguments": args})},
    lambda id_, text, failed: {"from": "observation", "value": text},
)
HERMES = written(
    lambda name, args: f"Let me look.\n<tool_call>\n{ {'name': name, 'arguments': args} }\n</tool_call>",
    "<tool_response>\n%s\n</tool_response>",
)
REACT = written(lambda name, args: f"Thought: hm\nAction: {name}\nAction Input: {json.dumps(args)}", "Observation: %s")
PRINTED = written(lambda name, args: f"FunctionToolCall(arguments={json.dumps(args)!r}, name={name!r})", "%s")
FUNCTION_TAGS = written(lambda name, args: f"<function={name}>{json.dumps(args)}</function>", "%s")
LANGGRAPH_JS = history(
    USER,
    lambda id_, name, args: {
        "role": "assistant",
        "content": "",
        "additional_kwargs": {"tool_calls": [{"id": id_, "function": {"name": name, "arguments": json.dumps(args)}}]},
    },
    lambda id_, text, failed: {"role": "find" if failed else "track", "content": text},
    OPENAI[-1],
)

# Streams.


def halves(text):
    return [text[:4], text[4:]]


def events(chunks):
    return "".join(f"event: message\r\ndata: {json.dumps(chunk)}\r\n\r\n" for chunk in chunks) + "data: [DONE]\n\n"


def chat_stream(message):
    deltas = [{"content": piece} for piece in halves(message["content"] or "")]
    for made in message.get("tool_calls", []):
        deltas.append({"tool_calls": [made | {"index": 0, "function": {"name": made["function"]["name"]}}]})
        deltas += [
            {"tool_calls": [{"index": 0, "function": {"arguments": piece}}]}
            for piece in halves(made["function"]["arguments"])
        ]
    return [*({"choices": [{"delta": d}]} for d in deltas), {"choices": [{"delta": {}, "finish_reason": "stop"}]}]


def anthropic_stream(message):
    block = message["content"][-1]
    field, text = ("text", block["text"]) if "text" in block else ("partial_json", json.dumps(block["input"]))
    return [
        {"type": "message_start", "message": {"role": "assistant", "content": []}},
        {"type": "content_block_start", "index": 0, "content_block": block | {"input": {}, "text": ""}},
        *({"type": "content_block_delta", "index": 0, "delta": {field: piece}} for piece in halves(text)),
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}},
    ]


def bedrock_stream(message):
    made = message["content"][0].get("toolUse")
    start = [{"contentBlockStart": {"start": {"toolUse": made | {"input": None}}}}] if made else []
    pieces = halves(json.dumps(made["input"]) if made else REPLY)
    deltas = [{"toolUse": {"input": piece}} if made else {"text": piece} for piece in pieces]
    return [
        {"messageStart": {"role": "assistant"}},
        *start,
        *({"contentBlockDelta": {"delta": delta}} for delta in deltas),
        {"messageStop": {"stopReason": "end_turn"}},
    ]


def gemini_stream(message):
    parts = message["parts"] if len(message["parts"]) > 1 else [{"text": piece} for piece in halves(REPLY)]
    chunks = [{"candidates": [{"content": {"role": "model", "parts": [part]}}]} for part in parts]
    return [*chunks, {"candidates": [{"finishReason": "STOP"}]}]


def ollama_stream(message):
    pieces = [{"content": piece} for piece in halves(message["content"] or "")]
    pieces.append({"tool_calls": message.get("tool_calls")})
    return "\n".join(json.dumps({"message": piece, "done": "tool_calls" in piece}) for piece in pieces)


def responses_stream(item):
    return [
        {"type": "response.created", "response": {"output": []}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"output": []}},
    ]


def pairs(messages, response, field="messages"):
    return [{"request": {field: asked}, "response": response(replied)} for asked, replied in views(messages)]


CHAINED = [
    {
        "request": {"input": [asked[-1]], "previous_response_id": f"r{n - 1}" if n else None},
        "response": {"id": f"r{n}", "output": [{"type": "reasoning", "summary": []}, replied]},
    }
    for n, (asked, replied) in enumerate(views(RESPONSES))
]

# Containers of spans.

GENAI_CALLS = [
    {"gen_ai.input.messages": json.dumps(asked), "gen_ai.output.messages": json.dumps([replied])}
    for asked, replied in views(GENAI)
]


def plain_spans(span, model_calls=GENAI_CALLS, tool=genai_tool):
    """`span` takes a time, which is also its id, its attributes, and whether it failed."""
    calls = [span(2 * n + 1, attributes, False) for n, attributes in enumerate(model_calls)]
    return calls + [span(2 * n + 2, tool(*call[:2]), call[4]) for n, call in enumerate(CALLS)]


def console_span(n, attributes, failed):
    return {
        "name": "work",
        "context": {"trace_id": "0x1", "span_id": hex(n)},
        "start_time": f"2026-01-01T00:00:0{n}.5Z",
        "status": {"status_code": "ERROR" if failed else "UNSET"},
        "attributes": attributes,
    }


def jaeger_span(n, attributes, failed):
    tags = [{"key": key, "value": value} for key, value in (attributes | {"error": failed}).items()]
    return {"traceID": "t", "spanID": str(n), "operationName": "work", "startTime": n, "tags": tags}


def table_span(n, attributes, failed):
    cells = {"context.trace_id": "t", "context.span_id": str(n), "name": "work", "start_time": n}
    columns = {f"attributes.{key}": value for key, value in attributes.items()}
    return cells | columns | {"status_code": "ERROR" if failed else "OK"}


def span_with_events(n, attributes, failed):
    if "asked" not in attributes:
        return console_span(n, attributes, failed)
    logged = [(f"gen_ai.{message['role']}.message", message) for message in attributes["asked"]]
    logged.append(("gen_ai.choice", {"message": attributes["replied"]}))
    listed = [{"name": name, "attributes": {"gen_ai.event.content": json.dumps(body)}} for name, body in logged]
    return console_span(n, {}, failed) | {"events": listed}


def zipkin_span(n, attributes, failed):
    tags = attributes | ({"otel.status_code": "ERROR"} if failed else {})
    return {"traceId": "t", "id": str(n), "timestamp": n, "tags": tags}


def spans_and_log_records():
    """The messages are in log records, which name their spans."""
    spans = plain_spans(zipkin_span, [{"gen_ai.operation.name": "chat"}] * 3)
    records = []
    for span, (asked, replied) in zip(spans, views(OPENAI), strict=False):
        logged = [(f"gen_ai.{message['role']}.message", message) for message in asked]
        for name, body in [*logged, ("gen_ai.choice", {"message": replied})]:
            value = {"stringValue": json.dumps(body)}
            records.append({"traceId": "t", "spanId": span["id"], "eventName": name, "body": value})
    return [{"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}, *spans]


def vercel_attributes(asked, replied):
    made = replied["content"] != REPLY
    reply = {"ai.response.toolCalls": json.dumps(replied["content"])} if made else {"ai.response.text": REPLY}
    return {"ai.prompt.messages": json.dumps(asked), "ai.prompt.tools": [json.dumps(tool) for tool in TOOLS]} | reply


def run(n, **fields):
    return {"id": str(n), "trace_id": "t", "start_time": f"2026-01-01T00:00:0{n}", **fields}


LANGSMITH = [
    *(
        run(2 * n + 1, run_type="llm", inputs={"messages": [asked]}, outputs={"generations": [[{"message": replied}]]})
        for n, (asked, replied) in enumerate(views(SERIALISED))
    ),
    *(run(2 * n + 2, run_type="tool", name=call[1], inputs=call[2]) for n, call in enumerate(CALLS)),
]
OBSERVATIONS = FLAGGED["langfuse"][0]["observations"]

FLAGGED |= {
    "bedrock": pairs(BEDROCK, lambda replied: {"output": {"message": replied}}),
    "bedrock streamed": pairs(BEDROCK, bedrock_stream),
    "anthropic streamed": pairs(ANTHROPIC, lambda replied: events(anthropic_stream(replied))),
    "langchain": [{"messages": LANGCHAIN}],
    "langchain as stored": [[{"type": message["type"], "data": message} for message in LANGCHAIN]],
    "vercel": [{"messages": VERCEL}],
    "vercel interface": [VERCEL_INTERFACE],
    "pydantic ai": [PYDANTIC_AI],
    "one message a record": [message | {"session_id": "s"} for message in ANTHROPIC],
    "console exporter": plain_spans(console_span),
    "spans under a key": [{"spans": plain_spans(console_span)}],
    "jaeger": [{"data": [{"traceID": "t", "spans": plain_spans(jaeger_span)}], "total": 0}],
    "zipkin": plain_spans(zipkin_span),
    "log records": spans_and_log_records(),
    "table of spans": plain_spans(table_span),
    "span events": plain_spans(span_with_events, [{"asked": a, "replied": r} for a, r in views(OPENAI)]),
    "vercel spans": plain_spans(console_span, [vercel_attributes(*view) for view in views(VERCEL)]),
    "langsmith": LANGSMITH,
    "langsmith tree": [run(0, run_type="chain", inputs={"input": TASK}, child_runs=LANGSMITH)],
    "langsmith batch": [
        {
            "post": [entry | {"outputs": {}} for entry in LANGSMITH],
            "patch": [{"id": entry["id"], "trace_id": "t", "outputs": entry.get("outputs")} for entry in LANGSMITH],
        }
    ],
    "langfuse page": [{"data": OBSERVATIONS[:2], "meta": {"page": 1}}, {"data": OBSERVATIONS[2:], "meta": {"page": 2}}],
    "agent's span alone": [run(0, run_type="chain", inputs={"input": TASK}, outputs={"messages": LANGCHAIN})],
    "tool spans alone": [
        run(0, type="AGENT", input=TASK, output=REPLY),
        *(
            run(n + 1, type="TOOL", name=name, input=args, output=text, level="ERROR" if failed else "DEFAULT")
            for n, (_, name, args, text, failed) in enumerate(CALLS)
        ),
    ],
}
UNFLAGGED |= {
    "gemini": pairs(GEMINI, lambda replied: {"candidates": [{"content": replied}]}, "contents"),
    "gemini streamed": pairs(GEMINI, gemini_stream, "contents"),
    "chat streamed": pairs(OPENAI, lambda replied: events(chat_stream(replied))),
    "ollama streamed": pairs(OPENAI, ollama_stream),
    "function tags": [{"conversations": FUNCTION_TAGS}],
    "chat chunks": pairs(OPENAI, chat_stream),
    "responses streamed": pairs(RESPONSES, lambda replied: events(responses_stream(replied)), "input"),
    "responses chained": CHAINED,
    "responses chained, newest first": CHAINED[::-1],
    "responses items": [[USER, {"type": "reasoning", "summary": []}, *RESPONSES[1:]]],
    "ids that differ": [[item | {"call_id": "other"} if "output" in item else item for item in RESPONSES]],
    "sharegpt": [{"conversations": SHAREGPT, "tools": json.dumps(TOOLS)}],
    "hermes": [{"conversations": HERMES}],
    "react": [{"conversations": REACT}],
    "printed objects": [{"conversations": PRINTED}],
    "langgraph.js": pairs(LANGGRAPH_JS, lambda replied: replied),
    "another key": [{"results": {"runs": [{"task_id": 1, "traj": OPENAI}]}}],
    "snapshots": [{"snapshots": [OPENAI[:2], OPENAI[:4], OPENAI]}],
    "prompt and completion": [{"prompt": OPENAI[:1], "completion": OPENAI[1:]}],
    "har": [
        {
            "log": {
                "entries": [
                    {
                        "request": {"postData": {"text": json.dumps({"messages": asked})}},
                        "response": {"status": 200, "content": {"mimeType": "", "text": events(chat_stream(replied))}},
                    }
                    for asked, replied in views(OPENAI)
                ]
            }
        }
    ],
}
