"""A run's outcome and source, and the questions that `--ask` adds to its steps."""

import json

import pytest
from agent_runs import call, import_records, labels_of, reply, user, write_lines
from running import turnout

from turnout.heads.cases import CaseSource, RunOutcome
from turnout.heads.errors import TurnoutError
from turnout.training.cases.truth import read_labelled
from turnout.training.episodes.commands import kind_of_command
from turnout.training.importing.runs import OutcomesFile, run_outcome
from turnout.training.state import agent_state, run_succeeds_question, task_done_question
from turnout.training.user_code import load_callable

MESSAGES = [
    user("Refund order 7"),
    reply("Which card?"),
    user("The Visa"),
    *call("refund", "Error: no such order", order=77),
    *call("refund", "Refunded", order=7),
    reply("Done. Anything else?"),
    user("No"),
    reply("Goodbye."),
]
ASK_BOTH = ["task_done", "run_succeeds"]


@pytest.mark.parametrize(
    ("fields", "outcome"),
    [
        ({"success": True}, RunOutcome(succeeded=True)),
        ({"metadata": {"resolved": "false"}}, RunOutcome(succeeded=False)),
        ({"reward_info": {"reward": 1}}, RunOutcome(succeeded=True, reward=1)),
        ({"verifier_result": {"rewards": {"reward": 0}}}, RunOutcome(succeeded=False, reward=0)),
        ({"reward": 0.6}, RunOutcome(reward=0.6)),
        ({"reward": 0.6, "success": True}, RunOutcome(succeeded=True, reward=0.6)),
        ({"info": {"exit_status": "Submitted"}}, RunOutcome(exit_status="Submitted")),
        ({"scores": [{"name": "tone", "value": 0.5}, {"name": "x", "value": "a"}]}, RunOutcome(scores={"tone": 0.5})),
        ({"feedback_stats": {"success": {"avg": 0}}}, RunOutcome(succeeded=False, scores={"success": 0})),
        ({"reward": float("nan"), "success": "partly", "info": 3, "scores": ["an id"]}, None),
    ],
)
def test_outcomes_as_traces_spell_them(fields, outcome):
    assert run_outcome(fields) == outcome


def test_a_case_keeps_its_runs_outcome_and_source(tmp_path):
    runs = [{"messages": MESSAGES}, {"messages": MESSAGES, "reward": 0, "run_id": "r-2"}]
    cases, _ = import_records(tmp_path, runs)
    assert (cases[0].run_outcome, cases[-1].run_outcome) == (None, RunOutcome(succeeded=False, reward=0))
    assert cases[-1].imported_from == CaseSource(place=f"{tmp_path / 'runs.jsonl'}:2", run="r-2", step=9)


def test_task_done_and_run_succeeds(tmp_path):
    for reward, done in [(1, [False, False, False, True]), (0, [False] * 5)]:
        cases, _ = import_records(tmp_path, [{"messages": MESSAGES, "reward": reward}], ask=ASK_BOTH)
        assert labels_of(cases, "task_done") == done
        assert labels_of(cases, "run_succeeds") == [bool(reward)] * 5
        # A lower weight for runs that failed would raise every forecast of success.
        assert {case.weight for case in cases if "run_succeeds" in case.labels} == {1}
    asked = cases[-1].model_dump(exclude_unset=True)["questions"]
    assert asked == {"task_done": task_done_question(), "run_succeeds": run_succeeds_question()}


def test_nothing_is_guessed_of_a_run_with_no_outcome(tmp_path):
    cases, summary = import_records(tmp_path, [{"messages": MESSAGES, "exit_status": "Submitted"}], ask=ASK_BOTH)
    assert labels_of(cases, "task_done") == labels_of(cases, "run_succeeds") == []
    assert "run_succeeds labels, in runs that are not known to have succeeded or failed: 5" in summary


def test_no_state_or_question_depends_on_the_future(tmp_path):
    other_ending = [*MESSAGES[:5], reply("I give up.")]
    runs = [{"messages": MESSAGES, "reward": 1}, {"messages": other_ending, "reward": 0}]
    cases, _ = import_records(tmp_path, runs, ask=["run_succeeds"])
    asked = [case for case in cases if "run_succeeds" in case.labels]
    assert len(asked) == 8
    for case in asked:
        assert case.state == agent_state(MESSAGES[: case.imported_from.step], state_version=2)
        assert case.questions == asked[0].questions


@pytest.mark.parametrize(
    "listed",
    [{"a": True, "b": 0}, {"a": {"resolved": True}, "b": False}, {"resolved_ids": ["a"], "unresolved_ids": ["b"]}],
)
def test_outcomes_from_a_file_of_their_own(tmp_path, listed):
    outcomes = OutcomesFile(write_lines(tmp_path / "outcomes.json", [listed]))
    runs = [{"messages": MESSAGES[:2], "instance_id": name, "tools": [{"name": "refund"}]} for name in "abc"]
    cases, summary = import_records(tmp_path, runs, ask=["run_succeeds"], outcomes=outcomes)
    assert labels_of(cases, "run_succeeds") == [True, False]
    assert "that --outcomes does not list: 1" in summary


def test_a_users_own_question_on_the_command_line(tmp_path):
    (tmp_path / "wording.py").write_text('QUESTION = {"type": "noul", "instructions": "Is this the last call?"}')
    (tmp_path / "mine.py").write_text(
        "from wording import QUESTION\n"
        "def last_call(step):\n"
        "    step.state['leak'] = step.outcome.reward\n"
        "    if step.calls:\n"
        "        later = any(message.calls for message in step.messages[step.index + 1 :])\n"
        "        return {'questions': {'last': QUESTION}, 'labels': {'last': not later}}\n"
    )
    runs, output = write_lines(tmp_path / "runs.jsonl", [{"messages": MESSAGES, "reward": 1}]), tmp_path / "out.jsonl"
    done = turnout("import", runs, "-o", output, "--ask", f"{tmp_path / 'mine.py'}:last_call", "--ask", "task_done")
    assert "2 with an answer to the question 'last'" in done.stdout
    assert labels_of(read_labelled([output]), "last") == [False, True]
    assert "leak" not in output.read_text()


NOUL = {"q": {"type": "noul", "instructions": "So?"}}


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("1 / 0", r"(?s)at step 1 of .*runs.jsonl:1, raised.*mine.py\", line 2.*ZeroDivisionError"),
        ("True", "must return None, or a dict"),
        ({"questions": NOUL, "labels": {"q": True}, "state": "the future"}, "must return None, or a dict"),
        ({"questions": NOUL}, "gave no label for 'q'"),
        ({"questions": NOUL, "labels": {"q": "perhaps"}}, "'perhaps', which is not one of"),
        ({"questions": {"run_succeeds": NOUL["q"]}, "labels": {"run_succeeds": True}}, "two questions named"),
    ],
)
def test_a_faulty_function_is_named(tmp_path, returned, message):
    (tmp_path / "mine.py").write_text(f"def ask(step):\n    return {returned}\n")
    with pytest.raises(TurnoutError, match=message):
        import_records(tmp_path, [{"messages": MESSAGES, "reward": 1}], ask=["run_succeeds", f"{tmp_path}/mine.py:ask"])
    assert not (tmp_path / "cases.jsonl").exists()


def test_loading_a_users_code(tmp_path):
    (tmp_path / "json.py").write_text(
        "from __future__ import annotations\nfrom dataclasses import dataclass\n"
        "@dataclass\nclass Task:\n    seed: int = 3\ndef make():\n    return Task()\n"
    )
    (tmp_path / "broken.py").write_text("def f(:\n")
    task, make = (load_callable(f"{tmp_path}/json.py:{name}") for name in ("Task", "make"))
    assert isinstance(make(), task) and __import__("json") is json
    for reference, message in [
        ("json.py", "as in FILE.py:name"),
        ("absent.py:f", "there is no file"),
        ("json.py:Tsak", "It defines: Task, make"),
        ("broken.py:f", "SyntaxError"),
    ]:
        with pytest.raises(TurnoutError, match=message):
            load_callable(f"{tmp_path}/{reference}")


KINDS = {
    "cd /src && grep -rn 'a > b; rm' . | head -5": "search",
    "nl -ba a.py | sed -n '1,20p' 2>/dev/null": "read",
    "sed -i 's/a/b/' a.py && cat a.py": "edit",
    "cat <<'EOF' > a.py\nimport pytest\npytest.main()\nEOF": "edit",
    "cat > a.py <<EOF\nprint(1)\nEOF\npython a.py": "run",
    "# pytest\nPYTHONPATH=. timeout 60 ./build.sh > log": "run",
    "python -m pytest tests -x": "test",
    "./tests/runtests.py forms": "test",
    "npm run test": "test",
    "python3 -m pip install -e .": "install",
    "git diff | head": "git",
    "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT && git add -A": "submit",
    "cd src": None,
    "": None,
}


def test_kinds_of_command():
    assert {command: kind_of_command(command) for command in KINDS} == KINDS


def test_next_command_is_asked_only_of_calls_of_a_shell(tmp_path):
    messages = [user("Fix it"), *call("Bash", "a.py", command="ls"), *call("Read", "x = 1", path="a.py")]
    messages += [*call("shell", "", command=["bash", "-lc", "pytest -q"]), reply("Fixed.")]
    cases, _ = import_records(tmp_path, [{"messages": messages}], ask=["next_command"])
    assert labels_of(cases, "next_command") == ["read", "test"]
