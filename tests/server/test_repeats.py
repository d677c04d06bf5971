"""A request that came before is answered from memory, and exactly as the decider would answer it."""

import json
import random
import shutil

import dialects
import httpx
import pytest
from dialects import PATHS, QUESTIONS, answers, post
from faults import paused
from running import serving

from turnout.engine import Decider
from turnout.heads.errors import BadRequest, Overloaded
from turnout.heads.questions import Request, parse
from turnout.server.answering import recent
from turnout.server.answering.recent import RecentDecisions

# Python holds several of these equal, and so would a key made of its own values.
LOOKALIKES = [1, 1.0, True, "1", 0, -0.0, False, None, [1], {"a": 1, "b": 2}, {"b": 2, "a": 1}, 10**30, 1e30]


def request_for(state, questions=QUESTIONS):
    return parse(Request, {"state": state, "questions": questions})


def lookalike_request(rng):
    state, level = rng.choice(LOOKALIKES), rng.choice(LOOKALIKES[:4])
    options = dict.fromkeys(rng.sample(["billing", "shipping"], 2))
    team = {"type": "choice", "instructions": "which team", "criteria": options}
    return request_for([state], {"team": team, "rush": {"type": "score", "criteria": ["no", [level]]}})


def test_remembered_decisions_are_the_deciders_own_to_the_letter(local):
    rng, repeats = random.Random(0), []
    memory = RecentDecisions(local, repeats.append)
    requests = [lookalike_request(rng) for _ in range(80)]
    for request in requests * 2:
        given = memory.submit(request, None).result()
        assert json.dumps(given.reply()) == json.dumps(local.submit(request).result().reply())
        given.answers["team"].clear()  # What one reader does to its answers must not reach the next.
    assert len(repeats) == 2 * len(requests) - len({request.model_dump_json() for request in requests})


def test_a_repeat_gets_the_same_reply_in_every_dialect_with_no_engine_and_is_counted(local):
    with serving(local) as url:
        first = [answers(post(url, path)) for path in PATHS]
        with paused(local.engine):
            assert [answers(post(url, path)) for path in PATHS] == first
        stats = httpx.get(f"{url}/v1/stats", trust_env=False).json()
    assert stats["by_status"] == {"200": 2 * len(PATHS)}
    assert [question["answered"] for question in stats["questions"]] == [2 * len(PATHS)] * len(QUESTIONS)


def test_a_repeat_is_refused_as_a_new_request_is_and_a_reload_forgets_it(dense, tmp_path):
    live, request = tmp_path / "live", request_for("the order")
    live.symlink_to(dialects.with_threshold(dense, tmp_path / "local"))
    with Decider(live, max_queue=1) as decider:
        memory = RecentDecisions(decider, lambda _: None)
        before = memory.submit(request, None).result()
        with pytest.raises(BadRequest, match="not served"):
            memory.submit(request, "another")
        with pytest.raises(BadRequest, match="surrogate"):
            memory.submit(request_for(["\ud800"]), None)
        with paused(decider.engine) as holding, pytest.raises(Overloaded):
            memory.submit(request, None)
        holding.result()
        live.unlink()
        live.symlink_to(dialects.with_threshold(dense, tmp_path / "warmer", temperature=3.0))
        decider.reload()
        after = memory.submit(request, None).result()
        assert after == decider.submit(request).result()
    assert after.answers["sure"] != before.answers["sure"]


def test_a_request_that_meets_a_reload_is_answered_by_the_new_engine(dense, tmp_path, monkeypatch):
    live, request = tmp_path / "live", request_for("the order")
    live.symlink_to(dense)
    with Decider(live) as decider:
        memory, old = RecentDecisions(decider, lambda _: None), decider.default

        def find_just_before_a_reload(_):
            monkeypatch.undo()
            live.unlink()
            live.symlink_to(shutil.copytree(dense, tmp_path / "copy"))
            decider.reload()
            return old

        monkeypatch.setattr(decider, "find", find_just_before_a_reload)
        assert memory.submit(request, None).result() == decider.submit(request).result()
        assert not old.engine.health().ok


def test_the_oldest_decisions_make_room_and_one_that_is_too_large_is_not_kept(decider, monkeypatch):
    monkeypatch.setattr(recent, "DEFAULT_BYTES", 3400)  # Room for three.
    repeats = []
    memory = RecentDecisions(decider, repeats.append)

    def was_remembered(request):
        repeats.clear()
        memory.submit(request, None).result()
        decider.submit(request).result()  # After this turn of the engine's thread, the first decision is stored.
        return bool(repeats)

    large = request_for("a", {f"question {number}": QUESTIONS["team"] for number in range(40)})
    assert not any(map(was_remembered, [*map(request_for, "abcd"), large, large]))
    assert [was_remembered(request_for(state)) for state in "dcba"] == [True, True, True, False]
