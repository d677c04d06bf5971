"""The logs of Codex CLI, SWE-agent, mini-swe-agent and JevAgentHarness."""

import copy
import json
import random
from itertools import chain

import pytest
from agent_runs import import_files, import_records, labels_of, reply, user, write_lines

from turnout.heads.errors import TurnoutError

ISSUE = "The parser drops the last line."


def item(kind, **fields):
    return {"timestamp": "t", "type": "response_item", "payload": {"type": kind} | fields}


def event(kind, **fields):
    return {"timestamp": "t", "type": "event_msg", "payload": {"type": kind} | fields}


def typed(*texts):
    return item("message", role="user", content=[{"type": "input_text", "text": text} for text in texts])


def said(text, **fields):
    return item("message", role="assistant", content=[{"type": "output_text", "text": text}], **fields)


def ran(name, output):
    call = item("function_call", name=name, arguments='{"cmd": "ls"}', call_id=name)
    return [call, item("function_call_output", call_id=name, output=output)]


CODEX = [
    {"timestamp": "t", "type": "session_meta", "payload": {"id": "s-1", "cwd": "/repo"}},
    item("message", role="developer", content=[{"type": "input_text", "text": "Rules"}]),
    typed("# AGENTS.md instructions for /repo\n\nBe brief", "<environment_context>\n/repo\n</environment_context>"),
    typed(f"# Context from my IDE setup:\n\n## My request for Codex:\n{ISSUE}"),
    event("user_message", message=ISSUE),
    item("reasoning", summary=[]),
    said("I will look.", phase="commentary"),
    *ran("exec_command", "Chunk ID: a1\nWall time: 0.1 seconds\nProcess exited with code 2\nOutput:\n"),
    item("web_search_call", status="completed", action={"type": "search", "query": "parser"}),
    item("custom_tool_call", name="apply_patch", input="*** Begin Patch", call_id="p"),
    item("custom_tool_call_output", call_id="p", output='{"output": "Done", "metadata": {"exit_code": 0}}'),
    *ran("lookup", "The server is away"),
    event("mcp_tool_call_end", call_id="lookup", result={"Err": "away"}),
    said("Almost.", phase="commentary"),
    said("Fixed.", phase="final_answer"),
    typed("Now delete it"),
    *ran("remove", "gone"),
    event("thread_rolled_back", num_turns=1),
    {"timestamp": "t", "type": "compacted", "payload": {"message": "A summary"}},
    typed("<error_log>a</error_log> Explain this"),
    said("First I will"),
    event("turn_aborted", reason="interrupted"),
]


def test_codex(tmp_path):
    cases, summary = import_records(tmp_path, CODEX)
    assert [case.labels for case in cases] == [
        {"call_works": False},
        {"next_tool": "web_search", "call_works": True},
        {"next_tool": "apply_patch", "call_works": True},
        {"call_works": False},
        {"next_tool": "reply_to_user"},
    ]
    assert cases[0].state == {"task": ISSUE, "steps": [], "after_error": False}
    assert cases[0].imported_from.run == "s-1"
    assert "earlier message: 1" in summary and "finished its reply: 1" in summary


def test_codex_in_its_early_layout_and_with_sessions_joined(tmp_path):
    items = [line["payload"] for line in CODEX[2:12] if line["type"] == "response_item"]
    early = [{"id": "s-0", "timestamp": "t", "instructions": None}, {"record_type": "state"}, *items]
    cases, _ = import_records(tmp_path, [*early, CODEX[0], *CODEX[:12]])
    assert [case.imported_from.run for case in cases] == ["s-0"] * 3 + ["s-1"] * 3
    assert [case.state for case in cases[:3]] == [case.state for case in cases[3:]]


def test_what_codex_prints_is_refused_with_the_cause(tmp_path):
    printed = [{"type": "thread.started"}, {"type": "item.completed", "item": {"type": "agent_message", "text": "Hi"}}]
    with pytest.raises(TurnoutError, match="which lack the task"):
        import_records(tmp_path, printed)


def swe_agent_run():
    steps = [
        ("open parser.py 40\n", "[File: parser.py]"),
        ("edit 41:41\nx =\nend_of_edit\n", "Your proposed edit has introduced new syntax error(s)."),
        ("vim parser.py", ""),
        ("lint parser.py", "Clean"),
        ("python check.py", "1 line"),
        ("", "Exited (autosubmitted)"),
    ]
    history = [
        {"role": "system", "content": "COMMANDS:\nlint:\n  docstring: checks a file", "agent": "main"},
        {"role": "user", "content": "ISSUE:\nAnother\nINSTRUCTIONS:", "is_demo": True, "agent": "main"},
        user(f"We are solving this.\nISSUE:\n{ISSUE}\n\nINSTRUCTIONS:\nUse the editor."),
    ]
    for action, observation in steps:
        if "vim" not in action:  # The harness refused it, and asked again.
            history += [reply("Thinking") | {"action": action}, user(f"OBSERVATION:\n{observation}")]
    return {
        "history": history,
        "trajectory": [{"action": action, "observation": shown, "response": "Thinking"} for action, shown in steps],
        "info": {"exit_status": "submitted (exit_cost)"},
        "replay_config": json.dumps({"problem_statement": {"id": "parser-7"}}),
    }


def test_swe_agent(tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/parser-7.traj").write_text(json.dumps(swe_agent_run(), indent=2))
    cases, summary = import_files([tmp_path / "runs"], tmp_path / "cases.jsonl")
    assert labels_of(cases, "next_tool") == ["open", "lint", "bash"]
    assert labels_of(cases, "call_works") == [True, False, True, True]
    assert cases[1].state["task"] == ISSUE
    assert cases[1].state["steps"] == [{"call": "open", "arguments": "parser.py 40"}, {"result": "[File: parser.py]"}]
    assert (cases[0].group, cases[0].run_outcome.exit_status) == ("parser-7", "submitted (exit_cost)")
    assert "harness could not run: 1" in summary


def test_swe_agent_with_function_calls_and_several_attempts(tmp_path):
    run = swe_agent_run()
    run["history"][3]["tool_calls"] = [{"id": "c", "function": {"name": "open", "arguments": '{"path": "parser.py"}'}}]
    cases, _ = import_records(tmp_path, [run | {"attempts": [run, run]}])
    assert labels_of(cases, "next_tool") == ["open", "lint", "bash"] * 2
    assert cases[1].state["steps"][0] == {"call": "open", "arguments": '{"path": "parser.py"}'}


COMMANDS = {"grep -rn parse .": 0, "pytest": 1, "sed -i 's/a/b/' parser.py": 0}
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


def mini_run(style):
    messages = [
        {"role": "system", "content": "You have a shell."},
        user(f"Please solve this issue: {ISSUE}\n\nYou can execute bash commands. Finish with `{SUBMIT}`."),
    ]
    for command, code in [*COMMANDS.items(), (SUBMIT, None)]:
        shown, noted = f"<returncode>{code}</returncode>\n<output>\n</output>", {"extra": {"returncode": code}}
        actions = {"extra": {"actions": [{"command": command, "tool_call_id": "c"}]}}
        step, result = {
            "version 1": (reply(f"THOUGHT: so\n\n```bash\n{command}\n```"), user(shown)),
            "functions": (reply(None) | actions, {"role": "tool", "tool_call_id": "c", "content": shown} | noted),
            "responses": ({"object": "response"} | actions, {"type": "function_call_output", "output": shown} | noted),
        }[style]
        messages += [step] if code is None else [step, result]
    info = {"exit_status": "Submitted", "resolved": True}
    return {"trajectory_format": "mini-swe-agent-1.1", "instance_id": "parser-7", "info": info, "messages": messages}


@pytest.mark.parametrize("style", ["version 1", "functions", "responses"])
def test_mini_swe_agent_is_asked_for_its_next_command(tmp_path, style):
    cases, _ = import_records(tmp_path, [mini_run(style)], ask=["task_done", "next_command"])
    assert labels_of(cases, "next_command") == ["search", "edit", "submit"] and labels_of(cases, "next_tool") == []
    assert labels_of(cases, "call_works") == [True, False, True]
    assert labels_of(cases, "task_done") == [False, False, False, True]
    assert cases[-1].state["task"] == ISSUE and cases[-1].group == "parser-7"
    assert cases[-1].state["steps"][0] == {"call": "bash", "arguments": '{"command": "grep -rn parse ."}'}


def test_mini_swe_agents_replies_without_one_command_are_counted(tmp_path):
    messages = mini_run("version 1")["messages"]
    messages[2:2] = [reply("I am done."), user("Please always provide EXACTLY ONE action"), reply("RUN ls"), user("a")]
    cases, summary = import_records(tmp_path, [messages], name="run.traj.json")
    assert labels_of(cases, "next_command") == ["search", "edit", "submit"]
    assert "could not run: 1" in summary and "was not understood: 1" in summary


def test_steps_that_atif_copied_as_context_are_only_in_the_state(tmp_path):
    step = {"source": "agent", "message": "", "tool_calls": [{"function_name": "search", "arguments": {}}]}
    steps = [{"source": "user", "message": ISSUE}, step | {"is_copied_context": True}]
    steps += [{"source": "user", "message": "Go on"}, {"source": "agent", "message": "Done."}]
    (case,), summary = import_records(tmp_path, [{"schema_version": "ATIF-v1.6", "steps": steps}])
    assert case.state["last_call"] == "search" and "as context: 1" in summary


def harness_logs():
    decisions, states = [], []
    tools = ["search", "refund", "reply_without_tool"]
    for time, step, question, options, label, fit_ok in [
        (1, 0, "next_tool", tools, "search", True),
        (1, 0, "next_step", ["routine", "hard"], None, False),
        (2, 1, "next_tool", tools, "refund", False),
        (3, 2, "task_done", ["done", "not_done"], "not_done", True),
        (4, 0, "next_tool", tools, "refund", True),  # The task is run again, under the same session.
    ]:
        head = {"ts": time, "session": "jah/a1", "model_name": "jah", "step": step, "question": question}
        decisions.append(head | {"options": options, "label": label, "fit_ok": fit_ok, "choice": options[-1]})
        states.append(head | {"state": f"TASK: Refund it\n\nSTEPS SO FAR: {step} at {time} password=hunter22"})
    return decisions, states


def test_jev_agent_harness(tmp_path):
    decisions, states = harness_logs()
    (logs := tmp_path / "logs").mkdir()
    write_lines(logs / "decisions.jsonl", decisions)
    with pytest.raises(TurnoutError, match="log_states: true"):
        import_files([logs], tmp_path / "cases.jsonl")
    write_lines(logs / "states.jsonl", states)
    write_lines(logs / "steps.jsonl", [{"ts": 1, "session": "jah/a1", "model_name": "jah", "step": 0, "tier": "fast"}])
    tools = write_lines(tmp_path / "tools.json", [[{"name": "search", "description": "\nFind an order.\nMore"}]])
    for given in (logs, logs / "decisions.jsonl"):
        cases, summary = import_files([given], tmp_path / "cases.jsonl", tools=tools)
        assert [(case.labels, case.state[-22:]) for case in cases] == [
            ({"next_tool": "search"}, "at 1 password=[secret]"),
            ({"task_done": "not_done"}, "at 3 password=[secret]"),
            ({"next_tool": "refund"}, "at 4 password=[secret]"),
        ]
    assert cases[0].questions["next_tool"].criteria["search"] == "Find an order."
    assert {(case.group, *case.tags) for case in cases} == {(cases[0].group, "opinion")}
    assert cases[0].imported_with.agent_state is None
    assert "swayed the agent's own model: 1" in summary and "--preset shadow" in summary


def damaged(value, rng):
    """A copy with one field or item taken out, or replaced by a value of another kind."""
    root = parent = copy.deepcopy(value)
    while True:
        key = rng.choice(list(parent)) if isinstance(parent, dict) else rng.randrange(len(parent))
        if not parent[key] or not isinstance(parent[key], dict | list) or rng.random() < 0.15:
            break
        parent = parent[key]
    if rng.random() < 0.2:
        del parent[key]
    else:
        parent[key] = rng.choice([None, True, -1, 1.5, "", "x", [], [None], [[]], {}, {"a": 1}, [{}]])
    return root


SAMPLES = [CODEX, [swe_agent_run()], [mini_run("version 1")], [mini_run("functions")], [*chain(*harness_logs())]]


@pytest.mark.parametrize("records", SAMPLES)
def test_a_damaged_log_gives_cases_or_a_message(tmp_path, records):
    rng, imported = random.Random(0), 0
    for _ in range(30):
        try:
            imported += bool(import_records(tmp_path, damaged(records, rng))[0])
        except TurnoutError:
            continue
    assert imported >= 15
