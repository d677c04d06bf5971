"""From the spans of one trace to its model calls, each logged once and checked against the tools that ran."""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, fields, replace

from turnout.training.episodes.chat import MALFORMED
from turnout.training.episodes.episode import Message, ModelCall, ToolCall
from turnout.training.episodes.values import Json
from turnout.training.importing.assembling.chains import NO_TOOLS, is_unique_id, step_signature
from turnout.training.importing.assembling.conventions import SpanContent, ToolRun, Work
from turnout.training.importing.readers.json_records import skip_if_malformed
from turnout.training.importing.readers.spans import Span
from turnout.training.importing.summary import Skips

NO_MODEL_CALL = (
    "traces in which no span is marked as a call to a model (by its type, or by GenAI or OpenInference attributes)"
)
NO_CONTENT = (
    "model calls whose spans hold no messages (most tracers record them only on request, "
    "as with OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=true)"
)
UNMATCHED_RUN = "tool spans that match no call in a model's reply"
CONTRADICTED = "steps that read as a reply to the user, where the spans show that a tool ran next"
MAX_SIDE_CALLS = 16
MAX_ANCESTORS = 200  # Also ends a walk through spans that are each other's parents.

Spans = dict[str | None, Span]  # By id.


@dataclass
class _Logged:
    span: Span
    call: ModelCall


@dataclass(frozen=True)
class _MadeCall:
    """A tool call, and where it is among a model call's messages."""

    logged: _Logged
    message_index: int
    call_index: int

    @property
    def call(self) -> ToolCall:
        return self.logged.call.messages[self.message_index].calls[self.call_index]

    def attach(self, run: ToolRun) -> None:
        messages = self.logged.call.messages
        calls = list(messages[self.message_index].calls)
        calls[self.call_index] = replace(self.call, span_result=run.result)
        messages[self.message_index] = replace(messages[self.message_index], calls=tuple(calls))


def model_calls(pieces: Iterable[Span], skips: Skips) -> list[ModelCall]:
    """In the order in which they were made."""
    spans = _whole_spans(pieces)
    contents: list[SpanContent] = []
    for span in spans.values():
        with skip_if_malformed(span.place, skips):
            contents.append(SpanContent(span))
    runs = _tool_runs(contents, spans, skips)
    logged = _logged_once(_model_calls_in(contents, runs, spans, skips), spans)
    unmatched_runs = _attach_runs(logged, runs)
    if logged and unmatched_runs:
        skips.add(UNMATCHED_RUN, logged[0].span.place, len(unmatched_runs))
        _doubt_replies_before(unmatched_runs, logged)
    calls = [entry.call for entry in logged]
    _doubt_borrowed_replies(calls)
    uses_tools = any(call.tools or any(message.calls for message in call.messages) for call in calls)
    root = next((span for span in spans.values() if span.parent not in spans), None)
    trace_fields = {**root.attributes, **root.fields} if root else {}
    for call in calls:
        call.trace_uses_tools = uses_tools
        call.fields = _merged_fields(trace_fields, call.fields) | {"trace_id": call.trace}
    return calls


def _merged_fields(of_trace: Json, of_call: Json) -> Json:
    """A task's id or a run's outcome is usually on the trace's first span alone."""
    short = {name: value for name, value in of_trace.items() if not isinstance(value, str | list) or len(value) <= 200}
    merged = short | of_call
    if isinstance(of_trace.get("metadata"), dict) and isinstance(of_call.get("metadata"), dict):
        merged["metadata"] = of_trace["metadata"] | of_call["metadata"]
    return merged


def _whole_spans(pieces: Iterable[Span]) -> Spans:
    """By id. One span may be logged twice, as when it starts and when it ends."""
    spans: Spans = {}
    for number, piece in enumerate(pieces):
        piece.id = piece.id or f"unnamed {number}"
        span = spans.setdefault(piece.id, piece)
        if span is piece:
            continue
        if piece.events != span.events:
            span.events += piece.events
        span.attributes |= piece.attributes
        span.fields = _merged_fields(span.fields, piece.fields)
        for field in fields(Span):
            if not getattr(span, field.name) and getattr(piece, field.name) is not None:
                setattr(span, field.name, getattr(piece, field.name))
    return spans


def _nearest_ancestor(span: Span, spans: Spans, is_wanted: Callable[[Span], bool]) -> Span | None:
    for _ in range(MAX_ANCESTORS):
        if span.parent not in spans or span.parent == span.id:
            break
        span = spans[span.parent]
        if is_wanted(span):
            return span
    return None


def _model_calls_in(contents: list[SpanContent], runs: list[ToolRun], spans: Spans, skips: Skips) -> list[_Logged]:
    of_models = [content for content in contents if content.work == Work.MODEL]
    logged, empty = [], []
    for content in of_models:
        with skip_if_malformed(content.span.place, skips):
            call = content.model_call()
            if call.messages:
                logged.append(_Logged(content.span, call))
            else:
                empty.append(content.span)
    if not any(entry.call.asked for entry in logged) and (whole_run := _whole_run_in(contents, runs, spans)):
        return [whole_run]
    if not logged:
        for span in empty:
            skips.add(NO_CONTENT, span.place)
    if contents and not of_models:
        skips.add(NO_MODEL_CALL, contents[0].span.place)
    return logged


def _whole_run_in(contents: list[SpanContent], runs: list[ToolRun], spans: Spans) -> _Logged | None:
    """For a trace whose model calls show nothing. An agent's own span may hold its conversation, or only its task."""
    with_calls, with_a_task = [], []
    for content in contents:
        if content.work in (Work.AGENT, Work.OTHER):
            with suppress(*MALFORMED):  # Such a span may hold anything.
                call = content.model_call()
                if any(message.calls for message in call.messages):
                    with_calls.append(_Logged(content.span, call))
                elif content.work == Work.AGENT and call.asked:
                    with_a_task.append(_Logged(content.span, call))
    if with_calls:
        return max(with_calls, key=lambda entry: len(entry.call.messages))
    if not runs or len(with_a_task) != 1:  # Of several agents, nothing says which ran each tool.
        return None
    (agent,) = with_a_task
    ids_of_runs = {run.span.id for run in runs}
    # A tool under another tool was called by a subagent.
    steps = _steps_of(run for run in runs if not _nearest_ancestor(run.span, spans, lambda s: s.id in ids_of_runs))
    agent.call.messages = agent.call.asked + steps + agent.call.replied
    return agent


def _steps_of(runs: Iterable[ToolRun]) -> list[Message]:
    """Runs that overlap in time were asked for together."""
    steps: list[list[ToolCall]] = []
    busy_until = 0.0
    for run in runs:
        if not steps or run.span.started >= busy_until:
            steps.append([])
        steps[-1].append(ToolCall(run.result.call_id, run.result.name or "", run.arguments))
        busy_until = max(busy_until, run.span.ended)
    return [Message("assistant", calls=tuple(calls)) for calls in steps]


def _logged_once(logged: list[_Logged], spans: Spans) -> list[_Logged]:
    """A framework and the client under it may each log a call. A span around several calls is not itself one."""
    by_id = {entry.span.id: entry for entry in logged}
    inner_calls: dict[str | None, list[_Logged]] = defaultdict(list)
    for entry in logged:
        outer = _nearest_ancestor(entry.span, spans, lambda span: span.id in by_id)
        if outer and not _ran_in_a_tool(entry, by_id[outer.id]):
            inner_calls[outer.id].append(entry)
    for outer_id, inner in inner_calls.items():
        outer_entry = by_id[outer_id]
        for entry in inner:
            entry.call.tools = entry.call.tools or outer_entry.call.tools
        if len(inner) == 1 and _completeness(outer_entry.call) > _completeness(inner[0].call):
            inner[0].call = replace(outer_entry.call, tools=outer_entry.call.tools or inner[0].call.tools)
    innermost = [entry for entry in logged if entry.span.id not in inner_calls]
    innermost.sort(key=lambda entry: (entry.span.started, entry.call.reply_start))
    distinct: dict[Hashable, _Logged] = {}
    for entry in innermost:
        kept = distinct.setdefault(_identity(entry.call), entry)
        kept.call.tools = kept.call.tools or entry.call.tools
    return list(distinct.values())


def _ran_in_a_tool(inner: _Logged, outer: _Logged) -> bool:
    """Some frameworks put a tool's span, and so a subagent's calls, under the model call that asked for it."""
    if inner.span.parent == outer.span.id or not any(message.calls for message in outer.call.replied):
        return False
    return _last_request(inner.call) != _last_request(outer.call)


def _last_request(call: ModelCall) -> str | None:
    return next((message.text for message in reversed(call.asked) if message.role == "user"), None)


def _completeness(call: ModelCall) -> tuple[bool, int]:
    return any(not message.skip_reason for message in call.replied), len(call.asked)


def _identity(call: ModelCall) -> Hashable:
    heard = sum(message.role in ("user", "tool") for message in call.asked)
    steps = [message for message in call.replied if message.role == "assistant"]
    ids = tuple(made.id for step in steps for made in step.calls if is_unique_id(made))
    return heard, _last_request(call), call.previous_response_id, ids, tuple(map(step_signature, steps))


def _tool_runs(contents: list[SpanContent], spans: Spans, skips: Skips) -> list[ToolRun]:
    """In order. Of two spans for one run, one inside the other, the outer is kept."""
    runs: dict[str | None, ToolRun] = {}
    for content in contents:
        if content.work == Work.TOOL:
            with skip_if_malformed(content.span.place, skips):
                runs[content.span.id] = content.tool_run()
    outermost = []
    for span_id, run in runs.items():
        parent = runs.get(spans[span_id].parent)
        if not parent or parent.result.name != run.result.name:
            outermost.append(run)
    return sorted(outermost, key=lambda run: run.span.started)


def _made_calls(logged: list[_Logged]) -> list[_MadeCall]:
    """Those of the replies, after any that only the first request shows."""
    made = []
    for number, entry in enumerate(logged):
        for index in range(entry.call.reply_start if number else 0, len(entry.call.messages)):
            made += [_MadeCall(entry, index, place) for place in range(len(entry.call.messages[index].calls))]
    return made


def _attach_runs(logged: list[_Logged], runs: list[ToolRun]) -> list[ToolRun]:
    """By id, else by name and arguments, else by name and order. Returns the runs that match no call."""
    made = _made_calls(logged)
    replied = [entry for entry in made if entry.message_index >= entry.logged.call.reply_start]
    runs = _attach_by_key(replied, runs, lambda call: call.id, lambda run: run.result.call_id)
    runs = _attach_by_key(made, runs, lambda call: call.id, lambda run: run.result.call_id)
    runs = _attach_by_key(
        replied, runs, lambda call: (call.name, call.arguments), lambda run: (run.result.name, run.arguments)
    )
    return _attach_by_key(replied, runs, lambda call: call.name, lambda run: run.result.name)


def _attach_by_key(
    made: list[_MadeCall],
    runs: list[ToolRun],
    key_of_call: Callable[[ToolCall], Hashable],
    key_of_run: Callable[[ToolRun], Hashable],
) -> list[ToolRun]:
    waiting: dict[Hashable, deque[_MadeCall]] = defaultdict(deque)
    for entry in made:
        if entry.call.span_result is None and (key := key_of_call(entry.call)):
            waiting[key].append(entry)
    runs_to_come: dict[Hashable, int] = defaultdict(int)
    for run in runs:
        runs_to_come[key_of_run(run)] += 1
    unmatched = []
    for run in runs:
        key = key_of_run(run)
        queue = waiting[key]
        # With more calls than runs, some never ran: those that the model had moved on from before this run began.
        while len(queue) > runs_to_come[key] and queue[0].logged.span.started < queue[1].logged.span.started:
            if queue[1].logged.span.started > run.span.started:
                break
            queue.popleft()
        runs_to_come[key] -= 1
        if queue:
            queue.popleft().attach(run)
        else:
            unmatched.append(run)
    return unmatched


def _doubt_replies_before(runs: list[ToolRun], logged: list[_Logged]) -> None:
    """The model asked for such a tool in a way that we did not understand, or else the application ran it."""
    starts = [entry.span.started for entry in logged]
    for run in runs:
        if earlier := bisect_right(starts, run.span.started):
            call = logged[earlier - 1].call
            if call.replied and not any(message.calls for message in call.replied):
                call.messages[-1] = replace(call.messages[-1], skip_reason=CONTRADICTED)


def _doubt_borrowed_replies(calls: list[ModelCall]) -> None:
    """A plan that a call with no tools wrote may be put into the agent's history, as if the agent had said it."""
    side_calls = [call for call in calls if not call.tools and call.replied and not call.replied[-1].calls]
    borrowed = [call.replied[-1].text for call in side_calls[:MAX_SIDE_CALLS] if call.replied[-1].text]
    for call in calls if borrowed else ():
        for index, message in enumerate(call.asked if call.tools else ()):
            if message.role == "assistant" and not message.calls and any(text in message.text for text in borrowed):
                call.messages[index] = replace(message, skip_reason=NO_TOOLS)
