"""Rollouts, with real worker processes."""

import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import toy_tasks
from running import until

from turnout.cli.live import parse_seeds
from turnout.heads.errors import TurnoutError
from turnout.training.cases.truth import read_labelled
from turnout.training.live.episodes import first_choices
from turnout.training.live.options import PlayOptions
from turnout.training.live.playing import Playground
from turnout.training.live.rollout import rollout
from turnout.training.live.stores import code_digest


@pytest.fixture(autouse=True)
def tasks(tmp_path, monkeypatch):
    """A copy of the tasks, in the current folder."""
    monkeypatch.setenv("TOY_NOTES", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copy(toy_tasks.__file__, "tasks.py"))


def play(name, seeds, slips=0.0, output="cases.jsonl", **options):
    options = PlayOptions(**{"workers": 1} | options)
    summary = rollout(f"tasks.py:{name}", seeds, output, slips=slips, overwrite=True, options=options)
    return summary, read_labelled([Path(output)])


def notes(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []


def have_ended(lines):
    def has_ended(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(has_ended(int(pid)) for line in lines for pid in line.split())


def test_cases_have_the_teachers_labels_their_episode_and_its_outcome(capfd):
    summary, cases = play("Walk", range(3))
    assert [case.id for case in cases] == [f"Walk/teacher/{seed}/{step}" for seed in range(3) for step in range(4)]
    assert [case.group for case in cases] == [f"seed {seed}" for seed in range(3) for _ in range(4)]
    assert [case.id for case in cases if "post_error" in case.tags] == ["Walk/teacher/0/2"]
    for case in cases:
        assert list(case.labels) == ["move"] and case.labels["move"] == next(iter(case.soft_labels["move"]))
        assert list(case.soft_labels["move"].values()) == [0.5, 0.5] and "teacher_in_control" in case.tags
        assert (case.run_outcome.succeeded, case.run_outcome.reward) == (True, 2.0)
    # All the requests are equal, and each was still put to the teacher.
    assert summary.teacher_calls == len(notes("teacher")) == 12
    assert "chatter" not in capfd.readouterr().out


def test_the_teacher_is_never_asked_twice_and_the_file_is_the_same_with_any_number_of_workers():
    play("Walk", range(12), slips=0.4, output="one.jsonl")
    summary, cases = play("Walk", range(12), slips=0.4, output="three.jsonl", workers=3)
    assert summary.teacher_calls == 0 and Path("one.jsonl").read_bytes() == Path("three.jsonl").read_bytes()
    # Without slips, only the steps before an episode's first slip are the same steps.
    assert 0 < play("Walk", range(12))[0].teacher_calls == sum("after_slip" in case.tags for case in cases)


def test_the_step_after_each_slip_is_tagged():
    _, cases = play("Walk", [1, 2], slips=1)
    after = ["teacher_in_control", "with_slips", "after_slip", "post_error"]
    assert [case.tags for case in cases] == [after[:2], after, after, after] * 2


def test_stored_answers_outlive_a_new_comment_and_with_a_version_any_edit(tasks):
    def calls_after_adding(text):
        tasks.write_text(f"{tasks.read_text()}\n{text}\n")
        return play("Walk", [0])[0].teacher_calls

    edits = ["", "# a comment", "MORE = 1", "Walk.teacher_version = 1", "MORE = 2", "Walk.teacher_version = 2"]
    assert [calls_after_adding(text) for text in edits] == [4, 0, 4, 4, 0, 4]


def test_the_code_of_a_task_includes_the_neighbours_that_it_imports():
    Path("rules").mkdir()
    Path("task.py").write_text("def teacher():\n    from rules import expert")
    digests = []
    for file, text in [("rules/expert.py", "from .deep import A"), ("rules/deep.py", "A = 1"), ("other.py", "B = 1")]:
        Path(file).write_text(text)
        digests.append(code_digest(Path("task.py")))
    assert digests[0] != digests[1] == digests[2]


def test_a_teacher_that_changes_its_task_is_reported_and_if_it_says_so_is_always_asked():
    assert "teacher() changed self.plan" in play("Scripted", [0])[0].lines[-1]
    for slips in (0, 1):
        summary, cases = play("DeclaredScripted", [0], slips)
        assert [case.labels["move"] for case in cases] == list("abcd") and "Warning" not in str(summary.lines)


def test_each_way_of_going_wrong_costs_one_episode_and_is_named():
    summary, cases = play("Troubled", range(10), timeout_s=2, max_steps=6, workers=2)
    expected = {
        1: "reset() must return (request, info), where info is a dict. It returned {'questions'",
        2: "step() raised KeyError: 'no such door'",
        3: "step() did not return in 2 s",
        4: "exited with status 7",
        6: "Its info was {'won': True}",
        7: "step() returned an invalid request (questions",
        8: "teacher() returned 'z' for 'move'",
    }
    assert summary.broken.keys() == expected.keys() and all(expected[seed] in summary.broken[seed] for seed in expected)
    assert "tasks.py" in summary.broken[2] and "worker.py" not in summary.broken[2]
    endings = {case.group: case.run_outcome.exit_status for case in cases}
    assert endings == {"seed 0": "terminated", "seed 5": "max_steps", "seed 9": "terminated"}
    until(lambda: have_ended(notes("processes")))


def test_a_killed_run_takes_its_workers_with_it_and_resumes():
    Path("stick").touch()
    script = (
        "from turnout.training.live.rollout import PlayOptions, rollout\n"
        "rollout('tasks.py:Stuck', range(6), 'cases.jsonl', options=PlayOptions(workers=1))"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as run:
        try:
            until(lambda: notes("stuck"))
        finally:
            run.kill()
    until(lambda: have_ended(notes("stuck")))
    assert not Path("cases.jsonl").exists()
    Path("stick").unlink()
    summary, _ = play("Stuck", range(6))
    assert summary.resumed_episodes >= 2 and len(notes("teacher")) == len(set(notes("teacher"))) == 24
    play("Stuck", range(6), output="unbroken.jsonl")
    assert Path("cases.jsonl").read_bytes() == Path("unbroken.jsonl").read_bytes()
    assert not list(Path().glob("*.partial*"))


def test_an_interrupted_run_lets_its_tasks_tidy_up_and_loses_no_answer():
    def labels(turn):
        return first_choices(turn.ask_teacher()), None

    with pytest.raises(KeyboardInterrupt), Playground("tasks.py:Tidy", PlayOptions(workers=2)) as playground:
        for _ in playground.play(range(20), lambda _: labels, "Playing"):
            raise KeyboardInterrupt
    assert len(notes("closed")) == 2 and have_ended(notes("closed"))
    asked = notes("teacher")
    play("Tidy", range(4), workers=2)
    assert len(asked) < 40 and len(notes("teacher")) == len(set(notes("teacher")))


def test_an_image_goes_into_the_case():
    _, cases = play("Pictured", [0])
    assert cases[0].assets["<view>"].decode().pixels.getpixel((0, 0)) == (255, 0, 0)


def test_what_cannot_work_is_refused_and_leaves_nothing(tasks):
    tasks.write_text(f"{tasks.read_text()}\nclass Idle:\n    pass\n")
    for name, seeds, message in [("Idle", [0], "has no reset"), ("Troubled", [2], "Every episode broke")]:
        with pytest.raises(TurnoutError, match=message):
            play(name, seeds)
    assert not list(Path().glob("cases*"))
    assert parse_seeds("0:3, 7") == [0, 1, 2, 7]
    with pytest.raises(Exception, match="at most 1,000,000 seeds"):
        parse_seeds("0:30000000000")
