"""What is labelled, and what is skipped and counted, when traces are less tidy than one whole conversation."""

import copy
import csv
import json
import random
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import trace_formats as formats
from agent_runs import call, import_files, import_records, labels_of, reply, user, write_lines
from openai.types.chat import ChatCompletionMessage
from openai.types.responses import ResponseFunctionToolCall
from running import turnout
from trace_formats import FLAGGED, OPENAI, TOOLS, UNFLAGGED, USER, console_span, run

from turnout.heads.errors import TurnoutError
from turnout.training.episodes import chat, shapes
from turnout.training.episodes.values import decoded
from turnout.training.importing.job import Import
from turnout.training.importing.masking import masked_case
from turnout.training.importing.readers.containers import find
from turnout.training.state import agent_state

RIGHT_LABELS = [{"call_works": False}, {"next_tool": "track", "call_works": True}, {"next_tool": "reply_to_user"}]
ANSWER = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Sunny."}]}


def exchange(asked, replied, tools=TOOLS):
    return {"request": {"messages": asked, "tools": tools}, "response": replied}


def generation(n, asked, replied, tools=TOOLS, **fields):
    return run(n, type="GENERATION", input={"messages": asked, "tools": tools}, output=replied, **fields)


def step(n, name="find"):
    """A call and its result, with an id as long as a provider's."""
    made, result = call(name, f"result {n}", page=n)
    made["tool_calls"][0]["id"] = result["tool_call_id"] = f"call_{n:024}"
    return [made, result]


@pytest.mark.parametrize(
    ("tool", "output", "name", "works"),
    [
        (
            {"type": "web_search_preview"},
            [{"type": "web_search_call", "id": "w", "status": "completed", "action": {"query": "weather"}}, ANSWER],
            "web_search",
            True,
        ),
        (
            {"type": "mcp", "server_label": "wiki"},
            [{"type": "mcp_call", "id": "m", "name": "ask", "arguments": "{}", "error": "Timed out"}, ANSWER],
            "ask",
            False,
        ),
        (
            {"type": "web_search_20250305", "name": "web_search"},
            [
                {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "weather"}},
                {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
                {"type": "text", "text": "Sunny."},
            ],
            "web_search",
            True,
        ),
        (
            {"type": "mcp_toolset", "mcp_server_name": "wiki"},
            [
                {"type": "mcp_tool_use", "id": "m", "name": "ask", "input": {}},
                {"type": "mcp_tool_result", "tool_use_id": "m", "is_error": True, "content": "No"},
                {"type": "text", "text": "Sunny."},
            ],
            "ask",
            False,
        ),
    ],
)
def test_a_hosted_tool_is_a_step_of_its_own(tmp_path, tool, output, name, works):
    response = {"output": output} if ANSWER in output else {"role": "assistant", "content": output}
    cases, _ = import_records(tmp_path, [exchange([USER], response, [tool, *TOOLS])])
    assert [case.labels for case in cases] == [
        {"next_tool": name, "call_works": True} if works else {"call_works": False},
        {"next_tool": "reply_to_user"},
    ]
    assert set(cases[1].questions["next_tool"].criteria) == {name, "find", "track", "reply_to_user"}
    assert cases[0].state["steps"] == [] and cases[1].state["last_call"] == name


def test_tools_may_be_defined_among_the_messages_or_under_any_name(tmp_path):
    as_messages = [{"role": "tool", "content": tool} for tool in formats.WRAPPED]
    for record in (exchange([USER, *as_messages], OPENAI[1], None), {"log": OPENAI[:2], "specs": formats.WRAPPED}):
        (case,), _ = import_records(tmp_path, [record])
        assert case.state["steps"] == [] and case.questions["next_tool"].criteria["track"] == "Track a parcel"


def test_a_namespace_offers_its_tools(tmp_path):
    tools = [
        {"type": "namespace", "name": "orders", "tools": TOOLS},
        {"type": "namespace", "name": "people", "tools": TOOLS[:1]},
    ]
    made = {"type": "function_call", "call_id": "1", "name": "find", "namespace": "people", "arguments": "{}"}
    (case,), _ = import_records(tmp_path, [exchange([USER], {"output": [made]}, tools)])
    assert list(case.questions["next_tool"].criteria) == ["orders.find", "track", "people.find", "reply_to_user"]
    assert case.labels == {"next_tool": "people.find"}


@pytest.mark.parametrize(
    "replied",
    [
        {"role": "assistant", "content": [{"type": "text", "text": "One moment."}, {"type": "invoke", "what": "find"}]},
        {"role": "assistant", "content": "One moment.", "toolUses": [{"what": "find"}]},
        {"role": "assistant", "content": "One moment.", "stopReason": "aborted"},
        {"role": "assistant", "content": '<tool_call>{"name": "find", "argu'},
        {"choices": [{"message": reply("One moment."), "finish_reason": "tool_calls"}]},
        {"choices": [{"message": reply("I will now"), "finish_reason": "length"}]},
        {"decision": {"use": "find"}},
        '{"choices": [{"message": {"tool_ca',
        "Completion(id='1', choices=[<Choice>])",
        "<html>Bad gateway</html>",
        formats.events(formats.chat_stream(reply("One moment."))[:-1]),
        {"error": {"message": "Overloaded"}},
        {"status": 503, "body": "Try again later"},
        None,
    ],
)
def test_a_reply_that_is_not_understood_is_counted_and_never_labelled(tmp_path, replied):
    first = step(1)
    cases, summary = import_records(tmp_path, [exchange([USER], first[0]), exchange([USER, *first], replied)])
    assert [case.labels for case in cases] == [{"next_tool": "find", "call_works": True}]
    (skipped,) = (line for line in summary.splitlines() if line.startswith("Skipped"))
    assert ": 1, in" in skipped


def test_text_that_a_tool_answers_is_no_reply(tmp_path):
    messages = [USER, reply("```py\nfind(7)\n```"), user("Observation: gone"), reply("It is gone.")]
    cases, summary = import_records(tmp_path, [{"messages": messages, "tools": TOOLS}])
    assert len(cases) == 1 and len(cases[0].state["steps"]) == 2
    assert "but that a tool answers: 1" in summary


def test_tool_spans_overrule_a_reply_that_hid_its_call(tmp_path):
    spans = [
        generation(1, [USER], reply("I will FIND(7).")),
        run(2, type="TOOL", name="find", output="Gone"),
        generation(3, [USER, reply("I will FIND(7)."), user("It says: gone")], reply("It is gone.")),
    ]
    cases, summary = import_records(tmp_path, spans)
    assert [len(case.state["steps"]) for case in cases] == [2]
    assert "tool spans that match no call in a model's reply: 1" in summary
    assert "the spans show that a tool ran next: 1" in summary


def test_a_status_of_ok_leaves_the_result_to_be_judged(tmp_path):
    made, result = call("find", "Error: no such order")
    spans = [generation(1, [USER], made), run(2, type="TOOL", name="find", output=result["content"], status="OK")]
    assert labels_of(import_records(tmp_path, spans)[0], "call_works") == [False]


def test_a_call_that_never_ran_does_not_take_the_next_ones_span(tmp_path):
    first, second = call("find", "Bad arguments", page=1), call("find", "Nothing", page=2)
    spans = [
        generation(1, [USER], first[0]),
        generation(2, [USER, *first], second[0]),
        run(3, type="TOOL", name="find", level="ERROR"),
    ]
    assert labels_of(import_records(tmp_path, spans)[0], "call_works") == [True, False]


def test_tool_spans_alone_give_the_agents_own_steps(tmp_path):
    spans = [
        run(0, type="AGENT", input=formats.TASK, output="Done."),
        run(1, type="TOOL", name="delegate", output="Asked", parent_id="0", end_time="2026-01-01T00:00:05"),
        run(2, type="TOOL", name="find", output="Found", parent_id="0", end_time="2026-01-01T00:00:03"),
        run(3, type="SPAN", name="subagent", parent_id="1"),
        run(4, type="TOOL", name="shell", output="ok", parent_id="3"),
        run(6, type="TOOL", name="track", output="Depot", parent_id="0"),
    ]
    cases, summary = import_records(tmp_path, spans)
    assert cases[0].soft_labels == {"next_tool": {"delegate": 0.5, "find": 0.5}}
    assert labels_of(cases, "next_tool") == ["delegate", "track", "reply_to_user"]
    assert "match no call in a model's reply: 1" in summary


def test_a_call_is_labelled_once_however_many_spans_log_it(tmp_path):
    first = step(1)
    spans = [
        run(0, type="GENERATION", input={"prompt": formats.TASK}, output="Done."),  # Around the whole loop.
        generation(1, [USER], first[0], parent_id="0"),
        generation(2, [USER], first[0], tools=[], parent_id="1"),  # The client, under the framework.
        generation(3, [USER], first[0], parent_id="0"),  # A second tracer.
        generation(4, [USER, *first], reply("Done."), parent_id="0"),
        generation(5, [user("Write a title for this.")], reply("Order 7"), tools=[]),
    ]
    cases, summary = import_records(tmp_path, spans)
    assert labels_of(cases, "next_tool") == ["find", "reply_to_user"]
    assert "offered no tools, among others that were: 1" in summary


def test_a_conversation_over_several_traces_and_files_keeps_each_traces_flags(tmp_path):
    history = [USER, *step(1), reply("Not found."), user("Track it, then.")]
    earlier = [
        generation(1, history[:1], history[1]),
        run(2, type="TOOL", name="find", level="ERROR"),
        generation(3, history[:3], history[3]),
    ]
    later = [generation(4, history, step(2, "track")[0], metadata={"task_id": "seven"}) | {"trace_id": "u"}]
    files = [write_lines(tmp_path / "later.jsonl", later), write_lines(tmp_path / "earlier.jsonl", earlier)]
    cases, summary = import_files(files, tmp_path / "cases.jsonl")
    assert [case.labels for case in cases] == [
        {"call_works": False},
        {"next_tool": "reply_to_user"},
        {"next_tool": "track"},
    ]
    assert "from 1 run" in summary and {case.group for case in cases} == {"seven"}


@pytest.mark.parametrize("seed", range(8))
def test_shuffled_calls_with_trimmed_histories_give_the_cases_of_whole_runs(tmp_path, seed):
    rng = random.Random(seed)
    runs, logged = [], []
    for number in range(5):
        steps = [step(100 * number + n, rng.choice(["find", "track"])) for n in range(rng.randint(1, 9))]
        messages = [user(f"Task {number % 2}"), *(message for pair in steps for message in pair), reply(f"No {number}")]
        runs.append({"messages": messages, "tools": TOOLS})
        kept = rng.choice([2, 4, 100])
        logged += [
            exchange([messages[0], *messages[max(1, end - kept) : end]], messages[end])
            for end in range(1, len(messages), 2)
        ]
    logged += rng.sample(logged, 3)
    rng.shuffle(logged)

    def seen(records):
        return sorted(json.dumps([case.state, case.labels]) for case in import_records(tmp_path, records)[0])

    assert seen(logged) == seen(runs)


def test_branches_share_their_earlier_steps_and_a_failed_try_is_no_branch(tmp_path):
    asked = [USER, *step(1)]
    logged = [
        exchange([USER], asked[1]),
        exchange(asked, {"error": "Overloaded"}),
        exchange(asked, reply("Gone.")),
        exchange(asked, step(2, "track")[0]),
    ]
    cases, summary = import_records(tmp_path, logged)
    assert labels_of(cases, "next_tool") == ["find", "reply_to_user", "track"]
    assert "from 2 runs" in summary and cases[1].state == cases[2].state


def test_requests_alone_count_each_step_once(tmp_path):
    messages = [USER, *step(1), *step(2, "track"), *step(3)]
    other = {"messages": [user("Hi"), reply("Hello.")], "tools": TOOLS}
    requests = [{"model": "m", "messages": messages[:end], "tools": TOOLS} for end in (1, 3, 5, 7)]
    cases, _ = import_records(tmp_path, [*requests[:2], other, *requests[2:]])
    assert labels_of(cases, "next_tool") == ["reply_to_user", "find", "track", "find"]
    assert labels_of(cases, "call_works") == [True] * 3


def test_results_are_matched_by_name_and_lost_ones_are_counted(tmp_path):
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("find", "track", "find")]
    results = [{"role": "tool", "name": "track", "content": "Error: no"}, {"role": "tool", "content": "Whose?"}]
    messages = [USER, {"role": "assistant", "tool_calls": calls}, *results, reply("Sorry.")]
    cases, summary = import_records(tmp_path, [messages])
    assert cases[0].labels == {"next_tool": "find", "call_works": False} and len(cases) == 2
    assert "the call's result is missing: 2" in summary and "results that match no call: 1" in summary


def test_a_simulated_users_own_tools_are_not_the_agents(tmp_path):
    made, result = call("restart_phone", "Error: no battery")
    messages = [USER, reply("Restart it."), made | {"role": "user"}, result, user("It is dead."), reply("Charge it.")]
    cases, _ = import_records(tmp_path, [{"messages": messages, "tools": TOOLS}])
    assert cases[1].state["steps"] == [{"assistant": "Restart it."}, {"user": "It is dead."}]


@pytest.mark.parametrize(
    ("records", "cause"),
    [
        (formats.CHAINED[1:], "first model call is not in these files"),
        ([formats.CHAINED[1] | {"response": formats.CHAINED[0]["response"]}], "first model call is not in these"),
        ([console_span(1, {"gen_ai.operation.name": "chat"}, False)], "hold no messages.*CAPTURE_MESSAGE_CONTENT"),
        ([console_span(1, {"http.method": "GET"}, False)], "no span is marked as a call to a model"),
        ([run(1, type="GENERATION", input={"args": [1]}, output="Hi")], "request was not logged"),
        ([[USER, reply("Hello.")]], "no tool is listed or called"),
        ([{"messages": [USER], "tools": TOOLS}], "the agent never acts"),
        ([{"request": {"messages": [USER]}, "response": None}], "failed, or whose reply was not logged"),
        ([{"spans": []}], "no list of messages, no request to a model and no span"),
    ],
)
def test_a_file_with_no_case_names_the_cause(tmp_path, records, cause):
    with pytest.raises(TurnoutError, match=cause):
        import_records(tmp_path, records)


def test_a_reason_for_every_line_does_not_flood_the_summary(tmp_path):
    odd = [[USER, {"role": f"guest {n}", "content": "Hi"}] for n in range(200)]
    _, summary = import_records(tmp_path, [OPENAI, *odd])
    assert "others, for further reasons: 150," in summary


def test_documents_printed_among_other_output(tmp_path):
    documents = [json.dumps(span, indent=4) for span in FLAGGED["console exporter"]]
    (tmp_path / "out.log").write_text("Starting\n" + "\n".join(documents) + '\n{\n    "name": "cut')
    cases, summary = import_files([tmp_path / "out.log"], tmp_path / "cases.jsonl")
    assert [case.labels for case in cases] == RIGHT_LABELS
    assert "text between JSON documents: 1" in summary and "documents that are not JSON: 1" in summary


@pytest.mark.parametrize("kind", ["table of spans", "langsmith", "anthropic pairs", "vercel"])
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_traces_in_rows(tmp_path, kind, suffix):
    records, path = FLAGGED[kind], tmp_path / f"traces.{suffix}"
    names = list(dict.fromkeys(name for record in records for name in record))
    rows = [
        {name: value if isinstance(value := record.get(name), str | None) else json.dumps(value) for name in names}
        for record in records
    ]
    if suffix == "csv":
        with path.open("w", newline="") as stream:
            csv.writer(stream).writerows([names, *(row.values() for row in rows)])
    else:
        pq.write_table(pa.Table.from_pylist(rows), path)
    assert [case.labels for case in import_files([path], tmp_path / "cases.jsonl")[0]] == RIGHT_LABELS


def test_parquet_fills_the_gaps_in_nested_messages_with_nulls(tmp_path):
    pq.write_table(pa.Table.from_pylist([{"messages": OPENAI, "tools": formats.WRAPPED}]), tmp_path / "runs.parquet")
    cases, _ = import_files([tmp_path / "runs.parquet"], tmp_path / "cases.jsonl")
    assert [case.state for case in cases] == [agent_state(OPENAI[:end]) for end in (1, 3, 5)]


def test_a_table_of_chat_messages_stays_a_table(tmp_path):
    rows = [{"role": "user", "content": text, "label": label} for text, label in [("Hi", "greet"), ("Pay", "bill")]]
    assert labels_of(import_records(tmp_path, rows)[0], "label") == ["greet", "bill"]


def test_a_live_agent_may_pass_an_sdks_objects():
    @dataclass
    class Block:
        type: str
        id: str
        name: str
        input: dict

    expected = agent_state(OPENAI[:3])
    for made in (
        ChatCompletionMessage(**OPENAI[1]),
        OPENAI[1] | {"tool_calls": ChatCompletionMessage(**OPENAI[1]).tool_calls},
        ResponseFunctionToolCall(**formats.RESPONSES[1]),
        {"role": "assistant", "content": [Block("tool_use", "c1", "find", {"order": 7})]},
    ):
        assert agent_state([("user", formats.TASK), made, OPENAI[2]]) == expected


def test_plain_messages_are_read_as_any_shape_would_be():
    samples = list(find("", FLAGGED | UNFLAGGED, shapes.is_message, {}))
    assert len(samples) > 200
    for found in samples:
        quick, plain = chat._Reader(), chat._Reader()
        quick.add(found.record)
        plain.add_any_shape(found.record)
        assert quick.messages == plain.messages


@pytest.mark.parametrize("name", ["find", "password", "token:", "Bearer", "sk-Zq8xT3vLw9Rk2mPd7HcY5nB4", "--password"])
def test_steps_are_masked_as_whole_cases_would_be(tmp_path, name):
    secret = "Zq8xT3vLw9Rk2mPd7HcY5nB4"
    messages = [user(f"My password is {secret}")]
    for tool in [name, "track"] * 8:
        made, result = call(tool, json.dumps({"api_key": secret, "pad": "x " * 300}))
        made["tool_calls"][0]["function"]["arguments"] = secret
        messages += [made, result]
    record = {"messages": messages, "tools": {name: f"Needs token={secret}", "track": None}}
    cases = list(Import(paths=[write_lines(tmp_path / "runs.jsonl", [record])]).cases())
    assert len(cases) == 16 and all(masked_case(case) is case for case in cases)


def test_show_prints_runs_with_their_labels_and_writes_nothing(tmp_path):
    messages = [user("Use \x1b[2J\nsk-Zq8xT3vLw9Rk2mPd7HcY5nB4"), *call("find", "Error: no", order=7), reply("Sorry.")]
    path = write_lines(tmp_path / "runs.jsonl", [{"messages": messages, "tools": TOOLS}] * 2)
    assert turnout("import", path, "--show", "1").stdout.splitlines()[:11] == [
        f"Run at {path}:1",
        "  tools     find, track",
        "  user      Use [2J [secret]",
        '  call      find {"order": 7}',
        "            => call_works: False",
        "  error     Error: no",
        "  assistant Sorry.",
        "            => next_tool: reply_to_user",
        "",
        "Read 1 file (conversations or model calls)",
        "Made 4 cases from 2 runs of an agent",
    ]
    assert list(tmp_path.iterdir()) == [path]


ODD_VALUES = [None, True, 0, -1, 1e308, "", "x", "{", "null", "[1]", '{"a": 1}', [], [[]], [None], ["x"], {}, {"a": {}}]


def damaged(value, rng, donors):
    """With one value somewhere in it replaced or removed, looking inside JSON in strings too."""
    if decoded(value) is not value and rng.random() < 0.9:
        return json.dumps(damaged(decoded(value), rng, donors))
    if not value or not isinstance(value, dict | list) or rng.random() < 0.08:
        return copy.deepcopy(rng.choice(ODD_VALUES if rng.random() < 0.8 else donors))
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = damaged(value[key], rng, donors)
    return value


@pytest.mark.parametrize("kind", FLAGGED | UNFLAGGED)
def test_a_damaged_trace_gives_cases_or_a_cause(tmp_path, kind, rounds=6, seed=0):
    rng, records = random.Random(f"{kind}{seed}"), (FLAGGED | UNFLAGGED)[kind]
    donors = [*OPENAI, *formats.ANTHROPIC, *formats.RESPONSES, *formats.GEMINI, TOOLS]
    for _ in range(rounds):
        changed = list(records)
        index = rng.randrange(len(changed))
        changed[index] = damaged(changed[index], rng, donors)
        try:
            summary = "\n".join(Import(paths=[write_lines(tmp_path / "in.jsonl", changed)], show=1).describe())
        except TurnoutError as error:
            assert "in.jsonl" in str(error)
        else:
            assert "with an answer to" in summary or "Skipped" in summary
