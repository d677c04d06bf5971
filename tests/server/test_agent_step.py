"""`POST /v1/agent/step` and `decide_step`: the requests that they build, and all that other routes have."""

import gzip
import json
import random
import shutil

import httpx
import pytest
from agent_runs import call, import_files, import_records, reply, user
from openai.types.chat import ChatCompletionMessage
from running import serving
from tickets import make_cases, recipe
from upstreams import scripted

from turnout.engine import Decider
from turnout.heads.checkpoint.recognise import recognise
from turnout.heads.errors import BadRequest
from turnout.training.agent import decide_step, step_request
from turnout.training.state import StateOptions, options_of
from turnout.training.train import train

ON_CPU = {"dtype": "float32", "device": "cpu"}
OPTIONS = StateOptions(state_tokens=160, error_pattern="^Nothing")
DESCRIPTIONS = {"find": "Find an order", "track": "Track a parcel " + "far " * 40, "refund": None}
TOOLS = [{"name": name, "description": text} for name, text in DESCRIPTIONS.items()]
SECRET = "sk-" + "Zq8xT3vLw9Rk2mPd7HcY5nB4" * 2
ASK = """
def is_first(step):
    question = {"type": "noul", "instructions": "Is this the first step?"}
    return {"questions": {"first": question}, "labels": {"first": not step.state["steps"]}}
"""


def post(url, headers=None, **body):
    return httpx.post(f"{url}/v1/agent/step", json=body, headers=headers, trust_env=False, timeout=60)


def shop_run(number):
    messages = [user(f"where is order {number}"), *call("find", "Nothing there" if number % 3 else "the order")]
    messages += call("refund" if number % 3 else "track", "sent", order=number)
    return {"messages": [*messages, reply("done")], "success": True}


@pytest.fixture(scope="module")
def folder(encoder, tmp_path_factory):
    """Its traces define no tools, so its options have no descriptions."""
    root = tmp_path_factory.mktemp("agent")
    (root / "ask.py").write_text(ASK)
    asked = ["task_done", f"{root}/ask.py:is_first"]
    cases, _ = import_records(root, map(shop_run, range(90)), state=OPTIONS, ask=asked)
    train(cases, root / "mine", recipe(encoder, max_error=0.1))
    return root / "mine"


@pytest.fixture(scope="module")
def mine(folder):
    with Decider(folder, **ON_CPU) as loaded:
        yield loaded


def random_run(rng, shape):
    """The body of a trace, and for each of the agent's steps the messages before it and the calls that it makes."""

    def text():
        words = rng.choices(["order", "é", "日本", '"', "\n", "Error:", SECRET, '{"a": 1}'], k=rng.choice([1, 5, 90]))
        return rng.choice(["", "", "Nothing ", "Error: "]) + " ".join(words)

    messages, steps = [user(text())], []
    for number in range(rng.randrange(1, 12)):
        names = rng.choices(list(DESCRIPTIONS), k=rng.choice([0, 1, 1, 1, 3]))
        made = [(f"c{number}-{place}", name, {"z": text(), "a": number}) for place, name in enumerate(names)]
        results = [(id_, text(), rng.random() < 0.2) for id_, _, _ in rng.sample(made, len(made))]
        calls, step = shape(text(), made, results)
        steps.append((list(messages), calls))
        messages += step if made else [reply(text()), user(text())]
    return messages, steps


def openai_chat(thought, made, results):
    calls = [{"id": i, "type": "function", "function": {"name": n, "arguments": json.dumps(a)}} for i, n, a in made]
    answers = [{"role": "tool", "tool_call_id": id_, "content": text} for id_, text, _ in results]
    return calls, [{"role": "assistant", "content": thought, "tool_calls": calls}, *answers]


def observations(thought, made, results):
    """Some frameworks show a result in a message with the user's role."""
    calls, (step, *answers) = openai_chat(thought, made[:1], results) if made else ([], [None])
    return calls, [step, *(user(f"Observation: {answer['content']}") for answer in answers[:1])]


def openai_responses(thought, made, results):
    calls = [{"type": "function_call", "call_id": i, "name": n, "arguments": json.dumps(a)} for i, n, a in made]
    answers = [{"type": "function_call_output", "call_id": id_, "output": text} for id_, text, _ in results]
    return calls, [{"type": "reasoning", "summary": [{"type": "summary_text", "text": thought}]}, *calls, *answers]


def anthropic(thought, made, results):
    calls = [{"type": "tool_use", "id": id_, "name": name, "input": arguments} for id_, name, arguments in made]
    answers = [{"type": "tool_result", "tool_use_id": i, "content": t, "is_error": failed} for i, t, failed in results]
    said = {"role": "assistant", "content": [{"type": "text", "text": thought}, *calls]}
    return calls, [said, {"role": "user", "content": answers}]


TOOLS_IN_SHAPE = {
    openai_chat: [{"type": "function", "function": tool | {"parameters": {}}} for tool in TOOLS],
    observations: TOOLS,
    openai_responses: [{"type": "function", "parameters": {}} | tool for tool in TOOLS],
    anthropic: [tool | {"input_schema": {"type": "object"}} for tool in TOOLS],
}


@pytest.mark.parametrize("shape", TOOLS_IN_SHAPE, ids=lambda shape: shape.__name__)
def test_a_live_step_has_the_very_bytes_that_the_import_gave_it(shape, mine, tmp_path):
    rng, tools, compared = random.Random(shape.__name__), [*TOOLS_IN_SHAPE[shape], {"name": "new"}], 0
    for _ in range(12):
        messages, steps = random_run(rng, shape)
        trace = {"system": "Be brief.", "messages": messages, "tools": tools}
        cases, _ = import_records(tmp_path, [trace], state=OPTIONS)
        by_step = {}
        for case in cases:
            by_step.setdefault(case.imported_from.step, []).append(case)
        for (before, calls), imported in zip(steps, by_step.values(), strict=True):
            for proposed, case in zip(calls or [None], imported, strict=True):
                live = step_request(mine, before, tools, call=proposed, system="Be brief.")
                assert json.dumps(live["state"]) == json.dumps(case.state)
                for name, question in case.questions.items():
                    assert json.dumps(live["questions"][name]) == json.dumps(question.model_dump(exclude_unset=True))
                compared += 1
    assert compared > 50


def test_it_answers_the_deciders_own_questions_as_systemone_and_python_do(mine):
    messages = shop_run(1000)["messages"][:3]
    proposed = {"name": "refund", "arguments": {"order": 1000}}
    with serving(mine, "key") as url:
        headers = {"authorization": "Bearer key"}
        assert post(url, messages=messages, tools=TOOLS).status_code == 401
        plain = post(url, headers, messages=messages, tools=TOOLS).json()
        with_call = post(url, headers, messages=messages, tools=TOOLS, call=proposed).json()
        request = {"model": "jev-latest"} | step_request(mine, messages, TOOLS, call=proposed)
        direct = httpx.post(f"{url}/v1/systemone", json=request, headers=headers, trust_env=False).json()
        metrics = httpx.get(f"{url}/metrics", headers=headers, trust_env=False).text
        paths = httpx.get(f"{url}/openapi.json", trust_env=False).json()["paths"]
    assert list(plain["answers"]) == ["next_tool", "task_done", "first"]
    assert with_call == direct == decide_step(mine, messages, TOOLS, call=proposed)
    assert list(with_call["answers"]) == ["next_tool", "call_works", "task_done", "first"]
    assert request["state"]["after_error"]  # Only by the decider's own pattern.
    # The traces had no descriptions. Sending these would have made every option unknown.
    assert (plain["answers"]["next_tool"]["choice"], plain["answers"]["next_tool"]["x_accept"]) == ("refund", True)
    assert 'turnout_requests_total{dialect="agent_step",source="local",status="200"} 2' in metrics
    schema = paths["/v1/agent/step"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert schema["required"] == ["messages"]


def test_an_sdks_objects_and_a_proposal_that_was_already_appended_change_nothing(mine):
    task, proposal, result = shop_run(7)["messages"][:3]
    typed = ChatCompletionMessage.model_validate(proposal)
    assert step_request(mine, [task, typed, result], TOOLS) == step_request(mine, [task, proposal, result], TOOLS)
    appended = step_request(mine, [task, typed], TOOLS, call=typed.tool_calls[0])
    assert appended == step_request(mine, [task], TOOLS, call=proposal["tool_calls"][0])


def test_a_folder_of_the_last_release_still_gives_its_own_questions(folder, tmp_path):
    old = shutil.copytree(folder, tmp_path / "old")
    manifest = json.loads((old / "turnout.json").read_text()) | {"format_version": 4}
    del manifest["step_questions"]
    (old / "turnout.json").write_text(json.dumps(manifest))
    with Decider(old, **ON_CPU) as decider:
        assert list(step_request(decider, [user("hi")], TOOLS)["questions"]) == ["next_tool", "task_done", "first"]

    (old / "turnout.json").write_text(json.dumps(manifest | {"agent_state": None}))
    with Decider(old, **ON_CPU) as decider, serving(decider) as url:
        assert "kept no settings" in post(url, messages=[user("hi")], tools=TOOLS).json()["x_warnings"][0]


REFUSED = [
    ({"messages": []}, ["messages"], "at least 1"),
    ({"messages": "hello"}, ["messages"], "an array"),
    ({"messages": [user("hi"), 5]}, ["messages", 1], "wrong type"),
    ({"messages": [user("hi"), {"role": "robot", "content": "x"}]}, ["messages", 1], "role 'robot'"),
    ({"messages": [user("hi"), call("find", "")[0]]}, ["messages"], "agent's own"),
    ({"messages": call("find", "x")}, ["messages"], "whole conversation"),
    ({"tools": None}, ["tools"], "no tool"),
    ({"tools": [{"name": 5}]}, ["tools"], "tool definitions"),
    ({"tools": [{"name": "reply_to_user"}]}, ["tools"], "Rename"),
    ({"call": {"arguments": {}}}, ["call"], "a name"),
]


def test_a_body_that_cannot_be_read_is_refused_at_its_place_and_never_goes_upstream(decider):
    with scripted(200, {}) as (hosted, seen), serving(decider, upstream=hosted) as url:
        for changed, place, words in REFUSED:
            refused = post(url, **{"messages": [user("hi")], "tools": TOOLS} | changed)
            [problem] = refused.json()["detail"]
            assert (refused.status_code, problem["loc"]) == (422, ["body", *place]) and words in problem["msg"]
    assert not seen


def test_a_stock_model_answers_without_a_promise_and_a_ticket_router_refuses(decider, encoder, tmp_path):
    with serving(decider) as url:
        answer = post(url, messages=[user("hi")], tools=TOOLS).json()["answers"]["next_tool"]
        unknown = post(url, messages=[user("hi")], tools=TOOLS, model="other")
        too_many = post(url, messages=[user("hi")], tools=[f"tool{number}" for number in range(300)])
    assert list(answer["probabilities"]) == [*DESCRIPTIONS, "reply_to_user"] and "x_accept" not in answer
    assert unknown.status_code == 400 and "is not served" in unknown.text
    assert too_many.json()["detail"][0]["loc"] == ["body", "tools"]

    train(make_cases(30), tmp_path / "router", recipe(encoder))
    with Decider(tmp_path / "router", **ON_CPU) as router, pytest.raises(BadRequest, match="not trained on an agent"):
        decide_step(router, [user("hi")], TOOLS)


def test_a_long_or_compressed_conversation_gets_the_same_answer(mine):
    messages = [user("where is order 1"), *(each for _ in range(400) for each in call("find", "the order " * 150))]
    with serving(mine) as url:
        for some in (messages[:41], messages):  # One for each of the threads that read bodies.
            body = json.dumps({"messages": some, "tools": TOOLS}).encode()
            for content, headers in [(body, {}), (gzip.compress(body), {"content-encoding": "gzip"})]:
                answered = httpx.post(f"{url}/v1/agent/step", content=content, headers=headers, trust_env=False)
                assert answered.json() == decide_step(mine, some, TOOLS)


@pytest.mark.parametrize("mode", ["shadow", "fallback"])
def test_recorded_steps_import_and_train_with_the_same_settings(mode, mine, decider, encoder, tmp_path):
    """The upstream is sent the built state, at its own route."""
    recording, steps = tmp_path / "steps.db", [shop_run(number)["messages"][:3] for number in range(200, 212)]
    with serving(decider) as hosted, serving(mine, upstream=hosted, upstream_mode=mode, record=recording) as url:
        for messages in steps:
            answered = post(url, messages=messages, tools=[*TOOLS, {"name": "new"}]).raise_for_status()
            assert answered.headers["x-turnout-source"] in ("upstream", "mixed")
            feedback = {"request_id": answered.headers["x-request-id"], "labels": {"next_tool": "track"}}
            httpx.post(f"{url}/v1/feedback", json=feedback, trust_env=False).raise_for_status()
    cases, _ = import_files([recording], tmp_path / "cases.jsonl")
    outcomes = [case for case in cases if case.labels]
    assert [case.state for case in outcomes] == [step_request(mine, each, TOOLS)["state"] for each in steps]
    assert all(case.imported_with == OPTIONS.as_stored() for case in cases)
    if mode == "shadow":
        train(cases, tmp_path / "again", recipe(encoder))
        assert StateOptions(**options_of(tmp_path / "again")) == OPTIONS
        assert "first" in recognise(tmp_path / "again").manifest.step_questions


@pytest.mark.parametrize("kind, most_computed", [("dense", 0.35), ("hybrid", 0.45)])
def test_an_agents_next_step_is_mostly_read_from_the_prefix_cache(kind, most_computed, folder_of):
    messages, tokens = [user("where is my order")], 0
    with Decider(folder_of(kind), **ON_CPU) as decider:
        before = decider.statistics()
        for number in range(30):  # Long enough for the oldest steps to be dropped twice.
            messages += call("find", "the order was sent " * 4, order=number)
            tokens += decide_step(decider, messages, ["find"])["usage"]["input_tokens"]
        computed = decider.statistics().tokens - before.tokens
    assert "earlier_calls" in step_request(decider, messages, ["find"])["state"]
    assert computed < most_computed * tokens
