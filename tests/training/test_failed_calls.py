"""What became of a call, judged by its result."""

import random
import re

import pytest
from agent_runs import call, import_records, labels_of, reply, user

from turnout.training.episodes.episode import Message
from turnout.training.episodes.failures import PATTERN_OF_VERSION_1, Verdict
from turnout.training.state import StateOptions, agent_state

REJECTION = "The user doesn't want to proceed with this tool use. The tool use was rejected."
TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 1\nValueError'

FAILED = [
    '{"status": "error"}',
    '{"success": false, "order": 7}',
    '{"response_status": "Error"}',
    '{"content": [{"type": "text", "text": "No such city"}], "isError": true}',
    '{"stdout": "", "exit_code": 1}',
    '{"output": "", "metadata": {"exit_code": 127}}',
    '{\n  "returncode": -1,\n  "output": ""\n}',
    '{"ok": false}',
    '{"status": "failed", "message": "The card was declined"}',
    '{"id": 4, "error": {"code": -32602}}',
    '{"errors": [{"message": "Unknown field"}], "data": null}',
    '{"statusCode": 404, "body": "Gone"}',
    '{"result": {"status": "error", "error_message": "No weather for Atlantis"}}',
    '{"result": "Error: no user"}',
    "{'status': 'error', 'retry': True}",
    '{"error": "cut off befo',
    "Process exited with code 1",
    "Chunk ID: 9f2\nWall time: 0.1 seconds\nProcess exited with code 2\nOutput:\n",
    "Exit code 1\nFAIL",
    "<returncode>1</returncode>\n<output>\n</output>",
    "no match\n[Command finished with exit code 1]",
    "Error: no user",
    "SQL Error: no such table: genres",
    "HTTP Error 404: Not Found",
    "KeyError: 'a'",
    "sh: x: command not found",
    "cat: a.txt: No such file or directory\n",
    f"Starting\n{TRACEBACK}",
    "tool call error: tool call failed for `notes/read`",
    "apply_patch verification failed: the lines were not found",
    "Your proposed edit has introduced new syntax error(s).",
    "No replacement was performed, old_str `a` did not appear verbatim in b.py.",
]
WORKED = [
    "",
    "No errors found",
    "Error rate is 2%",
    "Standard error: 0.02",
    "exit code 0",
    "Speed test failed: No Connection.",
    "  console.error(`No tag`);",
    "error.log\nmain.py",
    '{"error": null}',
    '{"error": [], "rows": 3}',
    '{"estimate": 4.1, "error": 0.2}',
    '{"status": "failed", "payment_id": 7, "amount": 20}',
    '{"jobs": [{"status": "error"}, {"success": false}]}',
    '{"build": {"status": "error"}, "branch": "main"}',
    '{"errors": [{"message": "Partly"}], "data": {"user": 7}}',
    '{"success": true, "status": 200}',
    '{"exit_code": 0, "stdout": "grep: x: No such file or directory"}',
    f"Exit code: 0\nOutput:\n{TRACEBACK}",
    "<returncode>0</returncode>\n<output>\nProcess exited with code 1\n</output>",
    "12: assert result.returncode == 1\n13: sys.exit(code=1)",
    '40: print("Traceback (most recent call last):")',
    "{'a': __import__('os'), 'error': ",
]


def verdict(text, failed=None, **options):
    return StateOptions(**options).verdict(Message("tool", text, failed=failed))


def test_results_that_report_a_failure():
    assert [text for text in FAILED if verdict(text) is not Verdict.FAILED] == []


def test_results_that_only_mention_one():
    assert [text for text in WORKED if verdict(text) is not Verdict.WORKED] == []


def test_a_flag_of_success_gives_way_only_to_the_tools_own_report():
    assert verdict("fine", failed=True) is Verdict.FAILED
    assert verdict("Error: 404 is a page about errors", failed=False) is Verdict.WORKED
    assert verdict('{"status": "error"}', failed=False) is Verdict.FAILED
    assert verdict('{"status": "error"}', failed=False, state_version=1) is Verdict.WORKED


def test_a_pattern_replaces_the_whole_rule_for_results_with_no_flag():
    texts = ["Nothing there", '{"status": "error"}', "Error: no user"]
    assert [verdict(text, error_pattern="^Nothing") for text in texts] == [Verdict.FAILED, *[Verdict.WORKED] * 2]
    assert verdict("Nothing there", failed=False, error_pattern="^Nothing") is Verdict.WORKED


@pytest.mark.parametrize(
    ("result", "shown", "next_tools"),
    [
        (REJECTION, {"rejected": ""}, []),
        (f"{REJECTION} To tell you how to proceed, the user said:\nkeep it", {"rejected": "keep it"}, []),
        ("exec command rejected by user", {"rejected": ""}, []),
        ("<tool_use_error>Sibling tool call errored</tool_use_error>", None, ["remove"]),
        ("<tool_use_error>Cancelled: parallel tool call Bash(ls) errored</tool_use_error>", None, ["remove"]),
        ("Wall time: 10 seconds\nProcess running with session ID 3", None, ["remove"]),
        ("aborted by user after 2.0s", None, ["remove"]),
    ],
)
def test_a_call_that_never_ran_to_its_end_neither_worked_nor_failed(tmp_path, result, shown, next_tools):
    messages = [user("Tidy up"), *call("remove", result), reply("I stopped.")]
    messages[2]["is_error"] = True
    cases, _ = import_records(tmp_path, [{"messages": messages}])
    assert labels_of(cases, "call_works") == []
    assert labels_of(cases, "next_tool") == [*next_tools, "reply_to_user"]
    assert cases[-1].state["steps"][-1] == (shown or {"unfinished": result})
    assert not cases[-1].state["after_error"] and not cases[-1].tags
    assert cases[-1].state == agent_state(messages[:-1], state_version=2)


def test_the_quick_test_of_version_1_never_hides_an_error():
    pieces = (
        ". : = \" ' \\ é Error Exception: fatal failed to Traceback (most recent exit code 1 returncode permission "
        "denied no such file or directory"
    ).split()
    rng, failed = random.Random(0), 0
    for _ in range(10_000):
        text = "".join(piece + rng.choice(["", "", " "]) for piece in rng.choices(pieces, k=rng.randint(2, 7)))
        matches = bool(re.search(PATTERN_OF_VERSION_1, text))
        assert (verdict(text, state_version=1) is Verdict.FAILED) == matches
        failed += matches
    assert failed > 500
