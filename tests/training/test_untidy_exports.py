"""Exports as they reach a user: among other files, saved by a spreadsheet, out of order, or in an agent's own form."""

import copy
import csv
import json
import random

import pytest
from agent_runs import call, import_files, import_records, reply, user, write_lines
from trace_formats import FLAGGED

from turnout.heads.errors import TurnoutError
from turnout.training.importing.job import Import
from turnout.training.importing.readers import message_rows

RIGHT_LABELS = [{"call_works": False}, {"next_tool": "track", "call_works": True}, {"next_tool": "reply_to_user"}]
RUN = [user("Where is order 7?"), *call("find", "Error: no"), *call("track", "At the depot"), reply("At the depot.")]


def labels(cases):
    return [case.labels for case in cases]


def write_table(path, records, above=(), respell=str, separator=","):
    names = list(dict.fromkeys(name for record in records for name in record))
    rows = [
        [value if isinstance(value := record.get(name), str | None) else json.dumps(value) for name in names]
        for record in records
    ]
    with path.open("w", newline="") as stream:
        csv.writer(stream, delimiter=separator).writerows([*above, map(respell, names), *rows])
    return path


def test_other_files_in_a_folder_are_counted_and_named(tmp_path):
    logs = tmp_path / "logs"
    (logs / "folder.json").mkdir(parents=True)
    others = {
        "a.meta.json": '{"agentType": "x"}',
        "empty.jsonl": "",
        "half.traj": '{\n "a": [',
        "costs.csv": "a,b\n1,2",
    }
    for name, text in others.items():
        (logs / name).write_text(text)
    write_lines(logs / "run.jsonl", [RUN])

    cases, summary = import_files([logs], tmp_path / "cases.jsonl")
    assert labels(cases) == RIGHT_LABELS
    assert summary.startswith("Read 1 file (conversations or model calls)\n")
    assert "in no format that Turnout imports: 2" in summary and all(name in summary for name in others)
    with pytest.raises(TurnoutError, match="has the fields: agentType"):
        Import(paths=[logs, logs / "a.meta.json"])
    for name in ("run.jsonl", "costs.csv"):
        (logs / name).unlink()
    with pytest.raises(TurnoutError, match="has the fields: agentType"):
        Import(paths=[logs])


@pytest.mark.parametrize("respell", [str, str.upper, lambda name: name.replace("_", " ").title()])
@pytest.mark.parametrize("above", [[], [["Export of runs, June"], []], [["Run", "", "", "", "Content"]], [["sep=;"]]])
def test_a_table_of_traces_with_a_title_or_another_spelling(tmp_path, above, respell):
    path = write_table(tmp_path / "runs.csv", FLAGGED["langsmith"], above, respell, ";")
    cases, summary = import_files([path], tmp_path / "cases.jsonl")
    assert labels(cases) == RIGHT_LABELS
    assert ("rows above the header: 1" in summary) == bool(above)


def rows_of_sessions(count):
    """Interleaved, and with fields that could be a table's text and label."""
    return [
        message | {"session_id": session, "created_at": f"2026-06-01T10:00:0{second}", "category": "support"}
        for second, message in enumerate(RUN)
        for session in range(count)
    ]


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json", "rows.csv"])
@pytest.mark.parametrize("reorder", [list.reverse, random.Random(0).shuffle])
def test_messages_in_rows_are_put_in_order_by_session_and_time(tmp_path, name, reorder):
    rows, path = rows_of_sessions(3), tmp_path / name
    reorder(rows)
    if name.endswith("csv"):
        write_table(path, rows)
    else:
        write_lines(path, rows if name.endswith("jsonl") else [rows])
    assert labels(import_files([path], tmp_path / "cases.jsonl")[0]) == RIGHT_LABELS * 3


@pytest.mark.parametrize(("yes", "no", "null"), [("True", "False", ""), ("t", "f", "\\N"), ("1", "0", "NULL")])
def test_a_tables_flags_and_nulls_are_not_taken_for_text(tmp_path, yes, no, null):
    run = [user("Where is order 7?"), *call("find", "No order"), *call("track", "At the depot"), reply("At the depot.")]
    flags = [null, null, yes, null, no, null]
    rows = [
        {"session_id": 1, "tool_calls": null or "[]", "error": null, "is_error": flag} | message
        for message, flag in zip(run, flags, strict=True)
    ]
    cases, _ = import_files([write_table(tmp_path / "rows.csv", rows)], tmp_path / "cases.jsonl")
    assert labels(cases) == RIGHT_LABELS


@pytest.mark.parametrize(
    "outcome", [{"reward": 0.0}, {"reward": 1}, {"reward": 0.5}, {"success": 0}, {"success": True}]
)
def test_a_runs_outcome_is_the_same_in_a_table_as_in_json(tmp_path, outcome):
    records = [{"messages": RUN} | outcome]
    paths = write_lines(tmp_path / "runs.jsonl", records), write_table(tmp_path / "runs.csv", records)
    in_json, in_table = (import_files([path], tmp_path / f"{path.name}.cases")[0][0] for path in paths)
    assert in_json.run_outcome is not None
    assert (in_table.run_outcome, in_table.weight) == (in_json.run_outcome, in_json.weight)


def test_jupyters_old_copies_in_a_folder_are_left_out(tmp_path):
    (tmp_path / "logs/.ipynb_checkpoints").mkdir(parents=True)
    for name in ("run.jsonl", ".ipynb_checkpoints/run-checkpoint.jsonl"):
        write_lines(tmp_path / "logs" / name, [RUN])
    assert labels(import_files([tmp_path / "logs"], tmp_path / "cases.jsonl")[0]) == RIGHT_LABELS


def test_the_rest_of_a_session_that_was_taken_to_be_over_is_no_run_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(message_rows, "MAX_HELD_MESSAGES", 7)
    cases, summary = import_records(tmp_path, rows_of_sessions(2))
    assert {case.state["task"] for case in cases} == {"Where is order 7?"}
    assert "(sort the file by session, then by time): 2" in summary


def test_labelled_messages_that_call_no_tools_are_a_table(tmp_path):
    cases, _ = import_records(tmp_path, [user("Hello") | {"label": "a"}, reply("Hi") | {"label": "b"}])
    assert labels(cases) == [{"label": "a"}, {"label": "b"}]


def holding(name, output):
    return {"role": "assistant", "tool_calls": [{"id": "1", "tool": name, "input": {}, "output": output}]}


def event(kind, **data):
    return {"type": kind, "data": data}


def requesting(name):
    return event("assistant.message", content="", toolRequests=[{"toolCallId": name, "name": name, "arguments": {}}])


def gemini_step(name, status, **response):
    result = [{"functionResponse": {"id": name, "name": name, "response": response}}]
    made = {"id": name, "name": name, "args": {}, "result": result, "status": status}
    return {"id": name, "type": "gemini", "content": "Let me look.", "toolCalls": [made]}


def openhands(number, source="agent", **fields):
    return {"id": number, "timestamp": "2026-06-01T10:00:00", "source": source, **fields}


def openhands_action(number, name, reply_id):
    made = {"id": "1", "function": {"name": name, "arguments": "{}"}}
    response = {"id": reply_id, "choices": [{"message": {"role": "assistant", "tool_calls": [made]}}]}
    metadata = {"function_name": name, "tool_call_id": "1", "model_response": response}
    return openhands(number, action="run", args={}, tool_call_metadata=metadata)


def openhands_result(cause, exit_code):
    return openhands(
        cause + 1, observation="run", cause=cause, content="", extras={"metadata": {"exit_code": exit_code}}
    )


def traced_function(end):
    output = {"choices": [{"message": RUN[end]}], "usage": {}}
    inputs = {"model": "m", "messages": RUN[:end]}
    return {"id": end, "trace_id": "t", "op_name": "create", "started_at": end, "inputs": inputs, "output": output}


GEMINI_HEADER = {"sessionId": "s", "projectHash": "p"}
GEMINI = [
    {"id": "notice", "type": "info", "content": "An update is available."},
    {"id": "task", "type": "user", "content": [{"text": "Where is order 7?"}]},
    gemini_step("find", "error", error="Nothing there"),
    gemini_step("track", "success", output="At the depot"),
    {"id": "answer", "type": "gemini", "content": "At the depot."},
]
OPENHANDS = [
    openhands(0, action="system", args={"content": "You are an agent."}),
    openhands(1, "user", action="message", args={"content": "Where is order 7?"}),
    openhands(2, "environment", observation="recall", cause=1, content="Added context"),
    openhands_action(3, "find", "first"),
    openhands_result(3, 1),
    openhands_action(5, "track", "second"),
    openhands_result(5, 0),
    openhands(7, action="message", args={"content": "At the depot."}),
]
LOGS = {
    "results in their calls": [[RUN[0], holding("find", "Error: no"), holding("track", "At the depot"), RUN[-1]]],
    "results logged twice": [[RUN[0], holding("find", "..."), RUN[2], holding("track", "..."), *RUN[4:]]],
    "the role beside the message": [
        {"role": "user", "message": {"content": "Where is order 7?"}},
        *RUN[1:-1],
        {"role": "assistant", "message": {"content": [{"type": "text", "text": "At the depot."}]}},
    ],
    "typed events": [
        event("user.message", content="Where is order 7?"),
        requesting("find"),
        event("tool.execution_start", toolCallId="find", toolName="find", arguments={}),
        event("tool.execution_complete", toolCallId="find", error={"message": "Nothing there"}),
        requesting("track"),
        event("tool.execution_complete", toolCallId="track", result={"content": "At the depot"}),
        event("assistant.message", content="At the depot.", toolRequests=[]),
    ],
    "traced functions": [traced_function(end) for end in (1, 3, 5)],
    "a proxy's table": [
        {
            "messages": "{}",
            "proxy_server_request": {"messages": RUN[:end]},
            "response": {"choices": [{"message": RUN[end]}]},
        }
        for end in (1, 3, 5)
    ],
    "gemini cli document": [GEMINI_HEADER | {"messages": GEMINI}],
    "gemini cli lines": [
        GEMINI_HEADER,
        *GEMINI[:2],
        {"id": "find", "type": "gemini", "content": "Let me look."},
        {"$set": {"lastUpdated": "now"}},
        GEMINI[2],
        gemini_step("taken back", "success", output=""),
        {"$rewindTo": "taken back"},
        *GEMINI[3:],
    ],
    "openhands list": [OPENHANDS],
    "openhands evaluation": [{"instance_id": "a", "history": OPENHANDS}],
    "openhands sdk": [
        openhands("a", "user", kind="MessageEvent", llm_message=user("Where is order 7?")),
        openhands("b", kind="ActionEvent", tool_name="find", tool_call={"arguments": "{}"}),
        openhands("c", kind="AgentErrorEvent", tool_name="find", error="Nothing there"),
        openhands("d", kind="ActionEvent", tool_name="track", tool_call={"arguments": "{}"}),
        openhands("e", kind="ObservationEvent", action_id="d", observation={"content": "At the depot"}),
        openhands("f", kind="MessageEvent", llm_message=reply("At the depot.")),
    ],
}


@pytest.mark.parametrize("kind", LOGS)
def test_each_log_gives_the_same_steps(tmp_path, kind):
    cases, _ = import_records(tmp_path, LOGS[kind])
    assert labels(cases) == RIGHT_LABELS
    assert cases[-1].state["task"] == "Where is order 7?"
    assert [next(iter(step)) for step in cases[-1].state["steps"]] == ["call", "error", "call", "result"]


def test_openhands_calls_of_one_reply_share_a_state_and_one_still_running_has_no_verdict(tmp_path):
    events = [*OPENHANDS[:4], openhands_result(3, 0), openhands_action(5, "track", "first"), openhands_result(5, -1)]
    (case,), _ = import_records(tmp_path, [events])
    assert case.soft_labels == {"next_tool": {"find": 0.5, "track": 0.5}} and case.labels["call_works"] is True


def test_openhands_exit_codes_may_be_text_and_a_step_of_an_unknown_kind_is_counted(tmp_path):
    unknown = {"id": 9, "timestamp": "", "source": "agent", "kind": "ActoinEvent", "action": {}}
    cases, summary = import_records(tmp_path, [[*OPENHANDS[:4], openhands_result(3, "1"), unknown]])
    assert cases[0].labels["call_works"] is False and "records that cannot be read" in summary


def test_a_call_that_the_user_cancelled_in_gemini_cli_is_no_failure(tmp_path):
    cancelled = gemini_step("find", "cancelled", error="[Operation Cancelled] Reason: User did not allow tool call")
    cases, summary = import_records(tmp_path, [GEMINI_HEADER, GEMINI[1], cancelled, GEMINI[-1]])
    assert labels(cases) == [{"next_tool": "reply_to_user"}] and not cases[0].state["after_error"]
    assert "refused or cancelled: 1" in summary


def test_calls_whose_results_were_left_out_are_not_taken_for_one_step(tmp_path):
    cases, summary = import_records(tmp_path, [RUN, [message for message in RUN if message["role"] != "tool"]])
    assert labels(cases) == RIGHT_LABELS and "cannot be told apart: 1" in summary


def test_a_run_without_its_task_is_counted(tmp_path):
    cases, summary = import_records(tmp_path, [RUN[1:], RUN])
    assert labels(cases) == RIGHT_LABELS and "would lack the task: 1" in summary


def damage(value, rng):
    """Puts a value of another kind somewhere inside it."""
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if value[key] and isinstance(value[key], dict | list) and rng.random() < 0.75:
        damage(value[key], rng)
    else:
        value[key] = rng.choice([None, 7, "x", "", [], [7], {}, {"a": []}, True])


@pytest.mark.parametrize("kind", [*LOGS, "rows"])
def test_a_damaged_log_gives_cases_or_a_cause(tmp_path, kind, seeds=range(10)):
    for seed in seeds:
        records = copy.deepcopy(LOGS.get(kind) or rows_of_sessions(2))
        damage(records, random.Random(seed))
        try:
            cases, _ = import_records(tmp_path, records)
        except TurnoutError as error:
            assert "runs.jsonl" in str(error)
        else:
            assert all(case.labels for case in cases)
