"""What is settled before training starts: the splits, the head, the room and the steps."""

import pytest
import tiny
from tickets import make_cases, recipe

from turnout.heads.errors import LoadError, TurnoutError
from turnout.training.fitting.recipe import Recipe, choose_head
from turnout.training.fitting.splits import split
from turnout.training.train import train


def test_splits_keep_episodes_whole_and_count_copies():
    steps = [case.model_copy(update={"group": n // 20}) for n, case in enumerate(make_cases(1000))]
    copies = [
        case.model_copy(update={"group": f"copy {n}", "labels": {"team": "sales"}})
        for n, case in enumerate(steps[::25])
    ]
    made = [case.model_copy(update={"tags": ["made"]}) for case in steps[::20]]
    splits = split(steps + copies + made, 0)
    parts = [splits.training, splits.validation, splits.calibration, splits.test]
    assert sum(len({case.group for case in part}) for part in parts) == 90
    assert sum(map(len, parts)) + splits.made_left_out == 1090
    assert not any("made" in case.tags for part in parts[1:] for case in part)
    trained = {case.state for case in splits.training}
    copied = sum(case.state in trained for case in splits.test)
    assert f"{copied} test cases have a state that is also in the training split" in splits.describe()
    with pytest.raises(TurnoutError, match="in both"):
        split(steps, 0, test=steps[:1])


def test_the_default_head_suits_the_questions():
    changing = [
        case.model_copy(
            update={
                "questions": make_cases(1, questions={"billing": {"type": "noul", "instructions": str(case.id)}})[
                    0
                ].questions
            }
        )
        for case in make_cases(50)
    ]
    assert [choose_head(Recipe(), make_cases(50), device) for device in ("cpu", "cuda")] == ["match", "labels"]
    assert choose_head(Recipe(), changing, "cpu") == "labels"


def test_the_room_for_training_is_checked_in_the_type_that_is_loaded(dense, tmp_path, monkeypatch):
    weights = sum(weight.numel() for weight in tiny.stock(dense).parameters())
    monkeypatch.setattr("turnout.engine.models.room.free_bytes", lambda _: 3 * weights)
    with pytest.raises(LoadError):
        train(make_cases(20), tmp_path / "out", recipe(dense, dtype="float16"))
