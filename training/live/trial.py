"""`turnout trial`: what a decider does to a task's success, and the most generous thresholds that bound the loss.

The *choosing* seeds settle the gate and an ordered list of candidate thresholds. The other seeds then confirm the
candidates one by one, from cautious to generous, up to the first that fails.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from turnout.engine import Decider
from turnout.heads.calibration.joint import JointPromise
from turnout.heads.cases import Case
from turnout.heads.errors import TurnoutError
from turnout.training.cases.seen import read_seen
from turnout.training.cases.truth import group_key
from turnout.training.live.arms import Arm, Arms, TeachersStep
from turnout.training.live.episodes import Episode, disagreements, group_of
from turnout.training.live.gates import Candidate, Reader, candidates_for, closed_gate, no_gate, present_gate
from turnout.training.live.loss_bound import confirmed_in_order, seeds_needed, split_seeds
from turnout.training.live.options import DEFAULT_MAX_LOSS, PlayOptions
from turnout.training.live.playing import Playground, all_broke, checked_seeds
from turnout.training.live.report import describe_seeds_needed
from turnout.training.live.results import ArmKind, ArmResult, Failures, TrialResult, paired
from turnout.training.live.worker import shown
from turnout.training.live.writing import write_decider
from turnout.training.output.workspace import check_output

MIN_OVERRULED_EPISODES = 10  # A question needs no threshold if so many episodes took its other answers with no loss.
MAX_EXAMINED_FAILURES = 50  # For each arm. Finding a first mistake may cost calls of the teacher.


def trial(
    task: str,
    model: str | Path,
    seeds: Sequence[int],
    *,
    max_loss: float = DEFAULT_MAX_LOSS,
    keep_for_teacher: Sequence[str] = (),
    as_is: bool = False,
    output: str | Path | None = None,
    overwrite: bool = False,
    options: PlayOptions | None = None,
    **engine_settings: Any,
) -> TrialResult:
    """Try `model` on `task`, which is `FILE.py:Class`. If thresholds are confirmed, write it with them to `output`.

    `keep_for_teacher` has `QUESTION:OUTCOME` items. With `as_is`, only the decider's present thresholds are measured.
    """
    seeds, kept = checked_seeds(seeds), _parse_kept(keep_for_teacher)
    if not 0.001 <= max_loss < 1:
        raise TurnoutError(f"--max-loss is a share of the episodes, from 0.001 to under 1, and not {max_loss}.")
    if as_is and (output is not None or kept):
        raise TurnoutError("--as-is measures the decider as it is, so it takes neither -o nor --keep-for-teacher.")
    if output is not None:
        check_output(Path(output), overwrite)
        _check_enough_seeds(seeds, [], max_loss)
    with (
        Playground(task, options or PlayOptions()) as playground,
        Decider(model, **engine_settings) as decider,
    ):
        seen = read_seen(decider.default.checkpoint)
        trained_on = [seed for seed in seeds if group_key(Case.model_construct(group=group_of(seed))) in seen]
        fresh = sorted(set(seeds) - set(trained_on))
        if not fresh:
            raise TurnoutError(f"{model} was trained on all of these seeds, which would flatter it. Give other seeds.")
        if output is not None:
            _check_enough_seeds(fresh, trained_on, max_loss)
        run = _Trial(playground, Reader(decider), max_loss)
        result = run.run(str(model), fresh, kept, as_is)
        result.trained_on_seeds = trained_on
        if output is not None and run.chosen:
            calibration = run.chosen.applied_to(run.reader.open_calibration, run.promise(len(result.measured_seeds)))
            write_decider(decider.default.checkpoint, calibration, result, Path(output), overwrite)
            result.output = str(output)
    return result


class _Trial:
    def __init__(self, playground: Playground, reader: Reader, max_loss: float) -> None:
        self.playground, self.reader, self.max_loss = playground, reader, max_loss
        self.arms = Arms(playground, reader)
        self.chosen: Candidate | None = None
        self._broken_for_teacher: dict[int, str] = {}
        self._harmless: frozenset[str] = frozenset()  # The questions that get no threshold.

    def promise(self, seeds: int) -> JointPromise:
        subject = Path(self.playground.task).name
        return JointPromise(kind="trial", subject=subject, limit=self.max_loss, samples=seeds)

    def run(self, model: str, seeds: list[int], kept: Mapping[str, list[str]], as_is: bool) -> TrialResult:
        if as_is and not self.reader.has_thresholds:
            raise TurnoutError(f"{model} has no thresholds that apply, so there is nothing to measure with --as-is.")
        split = None if as_is else split_seeds(seeds, self.max_loss)
        # With too few seeds for a promise, the same ones choose the candidates and show their curve.
        choosing, measured = split or ([] if as_is else seeds, seeds)
        candidates, kept = self._choose(choosing, kept) if choosing else ([], kept)

        teacher = self._teachers_arm(measured)
        measured = list(teacher)

        def figures(kind: ArmKind, arm: Arm, threshold: float | None = None) -> ArmResult:
            return ArmResult.of(kind, arm, teacher, self.max_loss, threshold)

        tried = [
            self.arms.play(measured, candidate, f"Candidate {number} of {len(candidates)}")
            for number, candidate in enumerate(candidates, 1)
        ]
        present = self.arms.play(measured, present_gate, "Its present thresholds") if self.reader.has_thresholds else {}
        alone = self.arms.play(measured, no_gate, "The decider alone")
        refusals = (step.reading.refusal for episode in teacher.values() for step in episode.steps)
        result = TrialResult(
            task=self.playground.task,
            model=model,
            quantisation=self.reader.quantisation,
            max_loss=self.max_loss,
            seeds_needed=seeds_needed(self.max_loss),
            trained_on_seeds=[],
            choosing_seeds=choosing if split else [],
            measured_seeds=measured,
            broken_for_teacher=dict(sorted(self._broken_for_teacher.items())),
            teacher=figures("teacher", teacher),
            present=figures("present", present) if present else None,
            candidates=[figures("candidate", arm, each.threshold) for arm, each in zip(tried, candidates, strict=True)],
            alone=figures("alone", alone),
            ungated_questions=sorted(self._harmless),
            refitted_guards=self.reader.refitted_guards,
            kept_for_teacher=dict(kept),
            first_refusal=next(filter(None, refusals), None),
        )

        passed = confirmed_in_order((paired(teacher, arm) for arm in tried), self.max_loss) if split else 0
        examined: list[tuple[ArmResult, Arm]] = [(result.present, present)] if result.present else []
        # Where the teacher never succeeds there is nothing to lose, and a promise would only mislead.
        if passed and result.candidates[passed - 1].share_taken and result.teacher.successes:
            self.chosen, result.chosen = candidates[passed - 1], result.candidates[passed - 1]
            result.promise = self.promise(len(measured)).in_words()
            examined = [(result.chosen, tried[passed - 1])]
        result.failures = [self._failures(*each) for each in [*examined, (result.alone, alone)] if each[0].lost_seeds]
        result.teacher_calls_made, result.notes = self.playground.teacher_use.calls, self.playground.teacher_notes()
        return result

    def _choose(self, seeds: list[int], kept: Mapping[str, list[str]]) -> tuple[list[Candidate], dict[str, list[str]]]:
        """The candidates, and the kept outcomes as the questions spell them."""
        episodes = self._unbroken(self.arms.play_unread(seeds))
        kept = _checked_kept(kept, [step for episode in episodes for step in episode.steps])
        steps = [(episode.seed, step.request) for episode in episodes for step in episode.steps]
        self.reader.open_gate(steps, kept, self.promise(0))
        self.arms.read_later(episodes)
        teacher = self._teachers_arm([episode.seed for episode in episodes])
        readings = [step.reading for episode in teacher.values() for step in episode.steps]
        names = sorted({name for reading in readings for name in reading.certainties})
        differences = {episode.seed: self._answered_otherwise(episode) for episode in episodes if episode.succeeded}
        harmless = frozenset(name for name in names if len(names) > 1 and self._is_harmless(name, differences, teacher))
        if len(harmless) < len(names):  # Otherwise no question would be left to set a threshold on.
            self._harmless = harmless
        return candidates_for(readings, self._harmless, self.max_loss), kept

    def _answered_otherwise(self, episode: Episode[TeachersStep]) -> set[str]:
        """The questions that the decider would have answered otherwise than the teacher did, at any step."""
        names: set[str] = set()
        for step in episode.steps:
            reading = self.reader.read(step.key_in_order, step.request)
            played = {name: labels[:1] for name, labels in step.right.items()}
            names.update(disagreements(step.request, reading.labels, played))
        return names

    def _is_harmless(self, question: str, differences: Mapping[int, set[str]], teacher: Arm) -> bool:
        """Whether the decider often answers this question otherwise than the teacher, and that costs nothing.

        Under a threshold that is common to all the questions, its doubts would hide those that matter.
        `differences` has `_answered_otherwise` for each seed on which the teacher succeeded.
        """
        overruled = [seed for seed in teacher if question in differences.get(seed, ())]
        if len(overruled) < MIN_OVERRULED_EPISODES:
            return False
        arm = self.arms.play(overruled, closed_gate, "The decider, on one question only", overruled=question)
        return paired(teacher, arm).lost == 0

    def _teachers_arm(self, seeds: Sequence[int]) -> Arm:
        seeds = [seed for seed in seeds if seed not in self._broken_for_teacher]
        episodes = self.arms.play(seeds, closed_gate, "The teacher alone").values()
        return {episode.seed: episode for episode in self._unbroken(list(episodes))}

    def _unbroken(self, episodes: Sequence[Episode[Any]]) -> list[Episode[Any]]:
        """Of the teacher's episodes. Counting a broken one as the teacher's failure would flatter the decider."""
        broken = {episode.seed: episode.error for episode in episodes if episode.error}
        if len(broken) == len(episodes):
            raise all_broke(broken)
        self._broken_for_teacher |= broken
        return [episode for episode in episodes if episode.seed not in broken]

    def _failures(self, figures: ArmResult, arm: Arm) -> Failures:
        lost = [arm[seed] for seed in figures.lost_seeds[:MAX_EXAMINED_FAILURES]]
        last_steps = {episode.seed: episode.steps[-1] for episode in lost if episode.ending == "terminated"}
        return Failures(
            arm=figures.kind,
            lost=len(figures.lost_seeds),
            examined=len(lost),
            first_mistakes=self.arms.first_mistakes(lost, self._harmless),
            last_answers={seed: step.played for seed, step in last_steps.items() if not step.deferred_for},
        )


def _check_enough_seeds(seeds: list[int], trained_on: list[int], max_loss: float) -> None:
    if split_seeds(seeds, max_loss) is None:
        left_out = f", without the {len(trained_on):,} that the decider was trained on," if trained_on else ""
        raise TurnoutError(
            f"{len(seeds):,} seeds{left_out} are too few for a promise. {describe_seeds_needed(max_loss)} "
            "Give more, raise --max-loss, or leave out -o to see the figures only."
        )


def _parse_kept(items: Sequence[str]) -> dict[str, list[str]]:
    kept: dict[str, list[str]] = {}
    for item in items:
        name, _, outcome = item.partition(":")
        if not name or not outcome:
            raise TurnoutError(f"--keep-for-teacher takes QUESTION:OUTCOME, as in task_done:true, and not {item!r}.")
        kept.setdefault(name, []).append(outcome)
    return kept


def _checked_kept(kept: Mapping[str, list[str]], steps: Sequence[TeachersStep]) -> dict[str, list[str]]:
    """A misspelt name would keep nothing, and nobody would notice."""
    checked: dict[str, list[str]] = {}
    for name, labels in kept.items():
        asked = [step.request.questions[name] for step in steps if name in step.request.questions]
        if not asked:
            names = sorted({name for step in steps for name in step.request.questions})
            raise TurnoutError(f"--keep-for-teacher: the task asks no question {name!r}. It asks {shown(names)}.")
        for label in labels:
            outcome = next(filter(None, (question.outcome_of(label) for question in asked)), None)
            if outcome is None:
                raise TurnoutError(
                    f"--keep-for-teacher: {name!r} never had the outcome {label!r} on the choosing seeds. "
                    f"It had {shown(asked[0].outcomes)}, for one."
                )
            checked.setdefault(name, []).append(outcome)
    return checked
