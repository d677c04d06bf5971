"""Small tasks for the tests of rollouts and trials. They run in worker processes, so they import nothing heavy."""

import ctypes
import os
import random
import subprocess
import sys
import time
from pathlib import Path

SIGNS = {"north": "cold ice snow", "south": "warm sand sun", "east": "dawn tea silk", "west": "dusk gold hills"}
STEPS = 4


def note(name, text):
    """A line in a file that the test reads."""
    with (Path(os.environ["TOY_NOTES"]) / name).open("a") as stream:
        stream.write(f"{text}\n")


class Maze:
    """Each sign tells the way, and a wrong turn loses. In fog it tells nothing, and only the teacher knows the way.

    One option is new at every step. `mood` is noise, which no decider can learn and which changes nothing.
    """

    fog = 0.1

    def reset(self, seed):
        self.seed, self.number, self.random = seed, 0, random.Random(seed)
        return self.request(), {}

    def request(self):
        self.way, self.mood = self.random.choice(list(SIGNS)), self.random.randrange(3)
        sign = "thick fog all round" if self.random.random() < self.fog else SIGNS[self.way]
        options = [*SIGNS, f"dig {self.random.randrange(10**6)}"]
        return {
            "state": {"sign": sign, "place": "the last gate" if self.number == STEPS - 1 else "a long road"},
            "questions": {
                "way": {"type": "choice", "instructions": "Which way?", "criteria": dict.fromkeys(options)},
                "last": {"type": "noul", "instructions": "Is this the last step?"},
                "mood": {"type": "score", "instructions": "Mood?", "criteria": ["low", "fair", "high"]},
            },
        }

    def step(self, answers):
        self.number += 1
        is_right = answers["way"] == self.way
        if not is_right or self.number == STEPS:
            return None, float(is_right), True, False, {"is_success": is_right}
        return self.request(), 0, False, False, {}

    def teacher(self):
        note("teacher", f"{self.seed} {self.number}")
        return {"way": self.way, "last": self.number == STEPS - 1, "mood": self.mood}


class FragileMaze(Maze):
    """It raises where `Maze` would be lost, and on one seed whatever is played."""

    fog = 0.4

    def step(self, answers):
        if answers["way"] != self.way or self.seed == 1003:
            raise RuntimeError("fell off")
        return super().step(answers)


class Walk:
    """Every state looks the same, a wrong answer only wastes a step, and the teacher never repeats itself."""

    def reset(self, seed):
        self.seed, self.number = seed, 0
        print("chatter")
        return self.request(), {}

    def request(self):
        questions = {
            "move": {"type": "choice", "criteria": dict.fromkeys("abcd")},
            "rest": {"type": "noul", "instructions": "Rest?"},
        }
        return {"state": "a road", "questions": questions}

    def step(self, answers):
        self.number += 1
        info = {"is_success": True, "is_error": self.number == 2 and self.seed == 0}
        return self.request(), 0.5, self.number == STEPS, False, info

    def teacher(self):
        note("teacher", f"{self.seed} {self.number}")
        return {"move": random.SystemRandom().sample("abc", 2), "rest": None}


class Troubled(Walk):
    """Each of the seeds from 1 goes wrong in its own way. It holds a subprocess, as a simulator might."""

    def __init__(self):
        self.child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        note("processes", f"{os.getpid()} {self.child.pid}")

    def reset(self, seed):
        assert "torch" not in sys.modules
        return super().reset(seed)[0] if seed == 1 else super().reset(seed)

    def step(self, answers):
        match self.seed:
            case 2:
                raise KeyError("no such door")
            case 3:
                ctypes.PyDLL(None).sleep(600)  # It keeps the interpreter's lock.
            case 4:
                os._exit(7)
            case 5:
                return self.request(), 0, False, False, {}
            case 6:
                return self.request(), 0, True, False, {"won": True}
            case 7:
                return {"state": "a road"}, 0, False, False, {}
        return super().step(answers)

    def teacher(self):
        return {"move": "z"} if self.seed == 8 else super().teacher()


class Stuck(Walk):
    """It hangs in the middle of seed 3 for as long as a file is there."""

    def step(self, answers):
        if (self.seed, self.number) == (3, 1) and (Path(os.environ["TOY_NOTES"]) / "stick").exists():
            note("stuck", f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}")
            ctypes.PyDLL(None).sleep(600)
        return super().step(answers)


class Tidy(Walk):
    def teacher(self):
        time.sleep(0.05)
        return super().teacher()

    def close(self):
        note("closed", os.getpid())


class Scripted(Walk):
    """Its teacher reads out a plan, so each answer depends on the calls before it."""

    def reset(self, seed):
        self.plan = list("abcd")
        return super().reset(seed)

    def teacher(self):
        return {"move": self.plan.pop(0)}


class DeclaredScripted(Scripted):
    teacher_has_side_effects = True


class Pictured(Walk):
    def request(self):
        from PIL import Image

        return super().request() | {"state": "<view>", "assets": {"<view>": Image.new("RGB", (8, 8), "red")}}


class Pointing(Walk):
    """It asks for a box around a red square, in an image that only that question refers to. Any answer succeeds."""

    def request(self):
        from PIL import Image

        left = random.Random(f"{self.seed} {self.number}").randrange(16)
        self.box = {"top": 0.25, "bottom": 0.75, "left": left / 32, "right": (left + 16) / 32}
        image = Image.new("RGB", (32, 32), "grey")
        image.paste("red", (left, 8, left + 16, 24))
        where = {"type": "box", "instructions": "the red square in <view>"}
        questions = {"where": where, "rest": super().request()["questions"]["rest"]}
        return {"state": "a road", "questions": questions, "assets": {"<view>": image}}

    def teacher(self):
        return {"where": self.box, "rest": False}
