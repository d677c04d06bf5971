"""One run of an agent, written in every format, must give the same cases."""

import gzip
import json
import random
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from running import turnout
from trace_formats import ANTHROPIC, FLAGGED, OPENAI, TASK, TOOLS, UNFLAGGED, USER, WRAPPED

from turnout.heads.errors import TurnoutError
from turnout.heads.masking.requests import mask_request, mask_value
from turnout.training import state
from turnout.training.cases.truth import read_labelled
from turnout.training.fitting.made_errors import made_errors
from turnout.training.importing.job import Import
from turnout.training.state import StateOptions, agent_state, call_works_question, next_tool_question

EXAMPLES = Path(__file__).parents[2] / "examples"


def imported(tmp_path, content, name="in.jsonl", **options):
    text = content if isinstance(content, str) else "".join(json.dumps(record) + "\n" for record in content)
    (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    summary = Import(paths=[tmp_path / name], **options).write(tmp_path / "out.jsonl", overwrite=True)
    return read_labelled([tmp_path / "out.jsonl"]), "\n".join(summary)


@pytest.mark.parametrize("name", ["in.jsonl", "in.json.gz"])
@pytest.mark.parametrize("kind", FLAGGED | UNFLAGGED)
def test_every_format_gives_the_cases_that_a_live_agent_would_ask(tmp_path, kind, name):
    (tmp_path / "tools.json").write_text(json.dumps(WRAPPED))
    records = (FLAGGED | UNFLAGGED)[kind]
    state = StateOptions(error_pattern="^Nothing") if kind in UNFLAGGED else StateOptions()
    content = records if name.endswith("l") else "\ufeff" + json.dumps(records, indent=2).replace("\n", "\r\n")
    cases, _ = imported(tmp_path, content, name, tools=tmp_path / "tools.json", state=state)

    assert [case.labels for case in cases] == [
        {"call_works": False},
        {"next_tool": "track", "call_works": True},
        {"next_tool": "reply_to_user"},
    ]
    assert [case.tags for case in cases] == [[], ["post_error"], []]
    assert cases[1].state == {
        "task": TASK,
        "steps": [{"call": "find", "arguments": '{"order": 7}'}, {"error": "Nothing there"}],
        "last_call": "find",
        "after_error": True,
    }
    assert [case.state for case in cases] == [agent_state(ANTHROPIC[:n]) for n in (1, 3, 5)]
    assert cases[1].model_dump()["questions"] == {
        "next_tool": next_tool_question(TOOLS),
        "call_works": call_works_question("track", {"order": 77}),
    }
    assert len({case.group for case in cases}) == 1


@pytest.mark.parametrize(
    ("text", "failed"),
    [
        *(
            (text, True)
            for text in ["Error: no user", '{"error": "gone"}', "KeyError: 'a'", "sh: x: command not found"]
        ),
        *((text, False) for text in ['{"error": null}', "No errors found", "Error rate is 2%", "exit code 0", ""]),
    ],
)
def test_the_default_text_rule(text, failed):
    assert agent_state([*OPENAI[:2], OPENAI[2] | {"content": text}])["after_error"] is failed


def test_groups_weights_and_missing_tools(tmp_path):
    runs = [{"messages": OPENAI, "reward": n % 2, "metadata": {"task_id": n // 2, "team": "a"}} for n in range(4)]
    cases, summary = imported(tmp_path, runs)
    assert [(case.group, case.weight) for case in cases[::3]] == [("0", 0.5), ("0", 1), ("1", 0.5), ("1", 1)]
    assert list(cases[0].questions["next_tool"].criteria) == ["find", "track", "reply_to_user"]
    assert "their options are the 2 tools that those runs called" in summary
    assert imported(tmp_path, runs, group_by="team,task_id")[0][-1].group == "a/1"
    with pytest.raises(TurnoutError, match=r"in\.jsonl:1 has no field 'ticket'"):
        imported(tmp_path, runs, group_by="ticket")


def test_calls_made_together_are_matched_to_their_own_results(tmp_path):
    together = {"role": "assistant", "tool_calls": OPENAI[1]["tool_calls"] + OPENAI[3]["tool_calls"]}
    cases, _ = imported(tmp_path, [[USER, together, OPENAI[4], OPENAI[2] | {"content": "Error: no"}]])
    assert [case.labels for case in cases] == [{"next_tool": "track", "call_works": False}, {"call_works": True}]
    cases, _ = imported(tmp_path, [[USER, together]])
    assert cases[0].soft_labels == {"next_tool": {"find": 0.5, "track": 0.5}} and "call_works" not in cases[0].questions


def test_a_reply_logged_in_pieces_is_one_step(tmp_path):
    pieces = [USER, ANTHROPIC[1] | {"id": "m"}, ANTHROPIC[2], ANTHROPIC[3] | {"id": "m"}, ANTHROPIC[4]]
    cases, _ = imported(tmp_path, [{"type": message["role"], "message": message} for message in pieces])
    assert [case.state["steps"] for case in cases] == [[], []]


def test_bad_lines_are_named_and_the_rest_is_kept(tmp_path):
    good = json.dumps(UNFLAGGED["openai"][0])
    cases, summary = imported(tmp_path, "\n".join([good[:-9], good, "", "42", '{"messages": [{"role": "x"}]}', good]))
    assert len(cases) == 6
    assert all(f"in.jsonl:{number}" in summary for number in (1, 4, 5))
    with pytest.raises(TurnoutError, match="has the fields: foo"):
        imported(tmp_path, [{"foo": 1}])
    with pytest.raises(TurnoutError, match="--overwrite"):
        Import(paths=[EXAMPLES / "traces.jsonl"]).write(tmp_path / "out.jsonl")


def test_a_second_import_to_one_output_is_refused_and_harms_nothing(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text(f"text,label\n{name},x\n{name},y\n")
    output = tmp_path / "out.jsonl"

    class Interrupted(Import):
        def cases(self):
            for case in super().cases():
                second = turnout("import", tmp_path / "b.csv", "-o", output, "--overwrite")
                assert second.returncode and "Another import is writing" in second.stderr
                yield case

    Interrupted(paths=[tmp_path / "a.csv"]).write(output)
    assert [case.state for case in read_labelled([output])] == ["a", "a"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.csv", "b.csv", "out.jsonl", "out.questions.json"]


@pytest.mark.parametrize("seed", range(5))
def test_a_state_keeps_the_task_and_the_newest_step_within_its_budget(seed):
    rng, tokens = random.Random(seed), [128, 200, 768, 768, 3000][seed]
    messages = [{"role": "user", "content": "TASK " + 'é"' * rng.randrange(5000)}]
    for n in range(40):
        call = {"id": str(n), "function": {"name": f"tool_{rng.randrange(30)}", "arguments": "包" * rng.randrange(300)}}
        result = {"role": "tool", "content": "\n" * rng.choice([1, 50, 9000]) + f"END{n}"}
        messages += [{"role": "assistant", "tool_calls": [call]}, result]
        state = agent_state(messages, state_tokens=tokens)
        assert len(json.dumps(state, ensure_ascii=False).encode()) <= 3 * tokens
        assert state["task"].startswith("TASK") and state["steps"][-1]["result"].endswith(f"END{n}")


SECRET = "Zq8xT3vLw9Rk2mPd7HcY5nB4"


@pytest.mark.parametrize(
    "template",
    [
        *(
            f"use {prefix}@ now"
            for prefix in ["sk-", "sk-ant-api03-", "ghp_", "hf_", "xoxb-", "eyJhbGciOiJI.eyJzdWIiOiIx."]
        ),
        *(
            '{"password": "two @ words"}',
            '{\\"api_key\\": \\"@\\"}',
            "DB_PASSWORD=@",
            "client_secret: @",
            "?token=@&a=1",
        ),
        *("Authorization: Bearer @", "postgres://me:@\x40host/db", "curl -u me:@ x", "mysql -u me -p@", "--password @"),
        *(
            "my password is @",
            "AWS_SECRET_ACCESS_KEY = '@'",
            "-----BEGIN RSA PRIVATE KEY-----\n@\n-----END RSA PRIVATE KEY-----",
        ),
    ],
)
def test_secrets_are_masked_everywhere(tmp_path, template):
    text = template.replace("@", SECRET, 1)
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "find", "arguments": {"command": text}}}]}
    messages = [{"role": "user", "content": text}, call, {"role": "tool", "content": text}, OPENAI[-1]]
    log = {"messages": messages, "task": text, "tools": [{"name": "find", "description": text}]}
    for records in ([log], [{"text": text, "label": "a"}], [{"text": {"password": SECRET}, "label": "a"}]):
        imported(tmp_path, records)
        assert SECRET[:8] not in (tmp_path / "out.jsonl").read_text()
    assert SECRET in str(imported(tmp_path, [log], state=StateOptions(mask_secrets=False))[0][0].state)


def test_labels_follow_options_whose_names_hold_secrets(tmp_path):
    labels = [f"use sk-{SECRET}", f"use sk-{SECRET[::-1]}", "other"]
    rows = [{"text": {"n": n, "token": 12345678}, "label": label, "group": label} for n, label in enumerate(labels)]
    cases, _ = imported(tmp_path, rows)
    assert not re.search(f"{SECRET}|{SECRET[::-1]}|12345678", (tmp_path / "out.jsonl").read_text())
    assert sorted(case.labels["label"] for case in cases) == cases[0].questions["label"].outcomes
    assert len({case.group for case in cases}) == 3
    unmasked, _ = imported(tmp_path, rows, state=StateOptions(mask_secrets=False))
    assert [case.imported_with.mask_secrets for case in (cases[0], unmasked[0])] == [True, False]
    live = mask_request(unmasked[0]).request
    assert (live.state, live.questions) == (cases[0].state, cases[0].questions)


@pytest.mark.parametrize("padding", range(60, 260, 7))
def test_a_cut_state_is_not_changed_by_masking_it_again(padding):
    text = "x" * padding + f' {{"password": "{SECRET}", "note": "Invalid token: expired"}} ' * 20
    built = agent_state([USER, OPENAI[1], OPENAI[2] | {"content": text}])
    assert "[...]" in built["steps"][-1]["result"] and mask_value(built) == built


def test_the_sample_imports_and_errors_can_be_made_from_it(tmp_path):
    run = turnout(
        "import", EXAMPLES / "traces.jsonl", "--tools", EXAMPLES / "tools.json", "-o", tmp_path / "cases.jsonl.gz"
    )
    assert "from 700 runs of an agent" in run.stdout, run.stderr
    cases = read_labelled([tmp_path / "cases.jsonl.gz"])
    assert not made_errors(cases, 0)  # It has enough real ones.
    calm = {case.id: case for case in cases if not case.tags}
    made = made_errors(list(calm.values()), 0)
    assert len(made) > 100
    for case in made:
        source = calm[case.id.removesuffix("-made")]
        assert case.tags == ["post_error", "made"] and case.group == source.group and case.state["after_error"]
        assert case.labels == {"next_tool": source.labels["next_tool"]} and list(case.questions) == ["next_tool"]
        *before, wrong, error = case.state["steps"]
        assert before == source.state["steps"] and wrong["call"] != case.labels["next_tool"] and "error" in error


@given(st.dictionaries(st.text(), st.text() | st.booleans() | st.lists(st.text()) | st.just([])))
@settings(derandomize=True, max_examples=100)
def test_a_states_size_is_that_of_its_json(value):
    assert state._size(value) == len(json.dumps(value, ensure_ascii=False).encode())
