"""Cases record the settings that built an agent's states, and a decider keeps them."""

import json
import warnings

import pytest
from releases import STORED
from tickets import make_cases, recipe

from turnout.heads.cases import AgentStateSettings, Case
from turnout.heads.checkpoint.recognise import recognise
from turnout.heads.errors import TurnoutError
from turnout.training.calibrate import calibrate
from turnout.training.importing.job import Import
from turnout.training.state import NEWEST_STATE_VERSION, StateOptions, agent_state, options_of
from turnout.training.train import train

RUN = {
    "messages": [
        {"role": "user", "content": "Where is order 7?"},
        {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "find", "arguments": "{}"}}]},
        {"role": "tool", "tool_call_id": "1", "content": "Nothing there"},
        {"role": "assistant", "content": "I cannot find it."},
    ]
}


def imported_with(cases, **options):
    settings = StateOptions(mask_secrets=False, **options).as_stored()
    return [case.model_copy(update={"imported_with": settings}) for case in cases]


def test_only_an_agents_cases_record_the_settings_of_a_state(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps(RUN))
    (tmp_path / "table.csv").write_text("text,label\nhello,a\nbye,b\n")
    options = StateOptions(state_tokens=200, error_pattern="^Nothing")
    cases = [Case.model_validate(case) for case in Import(paths=[tmp_path], state=options).cases()]
    used = AgentStateSettings(state_version=NEWEST_STATE_VERSION, state_tokens=200, error_pattern="^Nothing")
    assert [case.imported_with.agent_state for case in cases] == [None, None, used, used]


def test_a_version_that_does_not_exist_is_refused():
    with pytest.raises(TurnoutError, match="upgrade"):
        StateOptions(state_version=NEWEST_STATE_VERSION + 1)


def test_a_decider_keeps_the_settings_of_most_cases_and_says_so(dense, tmp_path):
    cases = make_cases(60)
    mixed = imported_with(cases[:15], state_tokens=300) + imported_with(cases[15:50], state_tokens=200) + cases[50:]
    train(mixed, tmp_path / "trained", recipe(dense, head="labels", epochs=0.1))
    assert recognise(tmp_path / "trained").manifest.agent_state.state_tokens == 200
    assert StateOptions(**options_of(tmp_path / "trained")) == StateOptions(state_tokens=200, mask_secrets=False)
    assert "imported with different settings" in (tmp_path / "trained/README.md").read_text()

    fresh = make_cases(8, seed=3)
    for name, cases, tokens in [("same", fresh, 200), ("other", imported_with(fresh, state_tokens=400), 400)]:
        lines = calibrate(str(tmp_path / "trained"), cases, tmp_path / name, 0.05, False, dtype="float32")
        assert recognise(tmp_path / name).manifest.agent_state.state_tokens == tokens
        assert any("now keeps the latter" in line for line in lines) == (name == "other")


def test_a_program_that_names_no_version_gets_the_state_that_it_always_got():
    messages = [*RUN["messages"][:2], RUN["messages"][2] | {"content": '{"status": "error"}'}]
    steps = [{"call": "find", "arguments": "{}"}, {"result": '{"status": "error"}'}]
    as_released = {"task": "Where is order 7?", "steps": steps, "last_call": "find", "after_error": False}
    with pytest.warns(UserWarning, match="options_of"):
        assert agent_state(messages) == as_released
    with warnings.catch_warnings(action="error"):
        assert agent_state(messages, **options_of(STORED / "v2/trained")) == as_released
        assert agent_state(messages, state_version=2)["after_error"]
        assert agent_state(RUN["messages"]) == agent_state(RUN["messages"], state_version=2)


def test_a_folder_without_a_decider_is_named(tmp_path):
    with pytest.raises(TurnoutError, match=r"turnout\.json"):
        options_of(tmp_path)
