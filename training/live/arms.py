"""The arms of a trial: the same seeds under one gate after another.

An episode is played again only if the new gate changes an answer on its path. Where the decider agrees with the
teacher, it makes no difference who answers, so most episodes serve for every arm.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from turnout.heads.questions import Request
from turnout.training.live.episodes import Episode, Labels, RightLabels, disagreements, first_choices
from turnout.training.live.gates import Gate, Reader, Reading
from turnout.training.live.playing import Controller, Playground, Turn
from turnout.training.live.processes import TaskBroke


@dataclass(frozen=True)
class Step:
    key: str  # The request's digest.
    reading: Reading
    right: RightLabels | None  # None if the teacher was not asked.
    played: Labels
    deferred_for: str | None  # None if the decider took the step.


@dataclass(frozen=True)
class TeachersStep:
    """A step that was played before the gate was settled. It keeps its request, to be read later."""

    key: str
    key_in_order: str
    request: Request
    right: RightLabels


@dataclass(frozen=True)
class FirstMistake:
    """The first step of an episode at which the decider played something that the teacher does not hold right."""

    seed: int
    step: int  # From 1.
    question: str
    played: object
    teacher: Sequence[object]
    certainty: float | None


Arm = dict[int, Episode[Step]]  # By seed, in order.


class Arms:
    def __init__(self, playground: Playground, reader: Reader) -> None:
        self._playground, self._reader = playground, reader
        self._paths: dict[int, list[Episode[Step]]] = defaultdict(list)  # All that was really played, by seed.

    def play_unread(self, seeds: Sequence[int]) -> list[Episode[TeachersStep]]:
        """The teacher alone, with no decider looking on."""

        def control(turn: Turn) -> tuple[Labels, TeachersStep]:
            right = turn.ask_teacher()
            return first_choices(right), TeachersStep(turn.key, turn.key_in_order, turn.request, right)

        played = self._playground.play(seeds, lambda _: control, "The teacher, on the choosing seeds")
        return sorted(played, key=lambda episode: episode.seed)

    def read_later(self, episodes: Sequence[Episode[TeachersStep]]) -> None:
        """Keep what `play_unread` gave, as if it had been played with the decider looking on."""

        def with_reading(step: TeachersStep) -> Step:
            reading = self._reader.read(step.key_in_order, step.request)
            return Step(step.key, reading, step.right, first_choices(step.right), "teacher_alone")

        for episode in episodes:
            steps = list(self._playground.map(with_reading, episode.steps))
            ending = (episode.ending, episode.succeeded, episode.reward, episode.error)
            self._paths[episode.seed].append(Episode(episode.seed, steps, *ending))

    def play(self, seeds: Sequence[int], gate: Gate, title: str, overruled: str | None = None) -> Arm:
        """`overruled` is a question that the decider answers even at the teacher's steps."""

        def control(turn: Turn) -> tuple[Labels, Step]:
            reading = self._reader.read(turn.key_in_order, turn.request)
            deferred_for = gate(reading)
            if reading.refusal and not deferred_for:
                raise TaskBroke(f"The decider refused a request: {reading.refusal}")
            right = turn.ask_teacher() if deferred_for else None
            played = _answers(reading, right, overruled)
            return played, Step(turn.key, reading, right, played, deferred_for)

        arm: Arm = {}
        for seed in seeds:
            retraced = (self._retraced(path, gate, overruled) for path in self._paths[seed])
            if episode := next(filter(None, retraced), None):
                arm[seed] = episode
        for episode in self._playground.play([seed for seed in seeds if seed not in arm], lambda _: control, title):
            arm[episode.seed] = episode
            if episode.ending != "unanswered" and episode.steps:  # Otherwise it broke at a step that is not on record.
                self._paths[episode.seed].append(episode)
        return dict(sorted(arm.items()))

    def first_mistakes(self, episodes: Sequence[Episode[Step]], harmless: Collection[str]) -> list[FirstMistake]:
        """Only here is the teacher asked about the decider's steps, and only up to each episode's first mistake.

        Answers to the `harmless` questions are never mistakes.
        """
        by_seed = {episode.seed: episode for episode in episodes}

        def controller_for(seed: int) -> Controller[FirstMistake | None]:
            return lambda turn: _check_step(turn, by_seed[seed].steps, harmless)

        had_control = [
            seed for seed, episode in by_seed.items() if any(not step.deferred_for for step in episode.steps)
        ]
        replays = self._playground.play(had_control, controller_for, "Finding the first mistakes")
        return sorted(
            (mistake for replay in replays for mistake in replay.steps if mistake), key=lambda each: each.seed
        )

    def _retraced(self, path: Episode[Step], gate: Gate, overruled: str | None) -> Episode[Step] | None:
        """The same episode under another gate, or None if that might leave its path."""
        steps = []
        for step in path.steps:
            deferred_for = gate(step.reading)
            if self._playground.teacher_has_side_effects and bool(deferred_for) != bool(step.deferred_for):
                return None
            answer_is_known = step.right is not None if deferred_for else step.reading.refusal is None
            if (
                not answer_is_known
                or _answers(step.reading, step.right if deferred_for else None, overruled) != step.played
            ):
                return None
            steps.append(replace(step, deferred_for=deferred_for))
        return replace(path, steps=steps)


def _answers(reading: Reading, right: RightLabels | None, overruled: str | None) -> Labels:
    """`right` is None at the decider's steps."""
    if right is None:
        return reading.labels
    return first_choices(right) | {name: label for name, label in reading.labels.items() if name == overruled}


def _check_step(
    turn: Turn, steps: Sequence[Step], harmless: Collection[str]
) -> tuple[Labels | None, FirstMistake | None]:
    """A controller that plays `steps` again, and stops at the first mistake."""
    if turn.number >= len(steps) or (step := steps[turn.number]).key != turn.key:
        return None, None  # The task did not repeat itself.
    right = {name: labels for name, labels in turn.ask_teacher().items() if name not in harmless}
    if not step.deferred_for and (wrong := disagreements(turn.request, step.played, right)):
        name = wrong[0]
        certainty = step.reading.certainties.get(name)
        return None, FirstMistake(turn.seed, turn.number + 1, name, step.played[name], right[name], certainty)
    is_last = turn.number + 1 == len(steps)  # It is not played again, since it may be what made the task hang.
    return (None if is_last else step.played), None
