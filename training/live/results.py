"""What a trial found. `--json` writes these fields as they are."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, Self

from turnout.training.live.arms import Arm, FirstMistake
from turnout.training.live.episodes import Labels
from turnout.training.live.loss_bound import PairedOutcomes, share_interval

ArmKind = Literal["teacher", "present", "candidate", "alone"]


def paired(teacher: Arm, arm: Arm) -> PairedOutcomes:
    """An episode that broke has not succeeded, so it counts against its arm."""
    differences = Counter(teacher[seed].succeeded - episode.succeeded for seed, episode in arm.items())
    return PairedOutcomes(len(arm), lost=differences[1], gained=differences[-1])


@dataclass(frozen=True)
class ArmResult:
    kind: ArmKind  # "present" has the thresholds that the decider came with.
    threshold: float | None  # A candidate's.
    episodes: int
    successes: int
    success: float
    success_interval: tuple[float, float]  # 95%, two-sided.
    lost_seeds: list[int]  # The teacher alone succeeded on these, and this arm did not.
    gained_seeds: list[int]
    loss: float
    loss_bound: float  # 95%, one-sided, for this arm taken by itself.
    steps: int
    share_taken: float
    teacher_calls: int  # What this arm would cost in service.
    teacher_calls_saved: float  # As a share of the teacher's arm. It is negative if the episodes grew much longer.
    deferred: dict[str, int]  # Steps, by reason.
    cut_seeds: list[int]  # They reached `max_steps`.
    broken: dict[int, str]  # The error, by seed.

    @classmethod
    def of(cls, kind: ArmKind, arm: Arm, teacher: Arm, max_loss: float, threshold: float | None = None) -> Self:
        outcomes, successes = paired(teacher, arm), sum(episode.succeeded for episode in arm.values())
        reasons = [step.deferred_for for episode in arm.values() for step in episode.steps]
        deferred = Counter(filter(None, reasons))
        return cls(
            kind=kind,
            threshold=threshold,
            episodes=len(arm),
            successes=successes,
            success=successes / len(arm),
            success_interval=share_interval(successes, len(arm)),
            lost_seeds=[seed for seed in arm if teacher[seed].succeeded > arm[seed].succeeded],
            gained_seeds=[seed for seed in arm if teacher[seed].succeeded < arm[seed].succeeded],
            loss=outcomes.loss,
            loss_bound=0.0 if kind == "teacher" else outcomes.upper_bound(max_loss),
            steps=len(reasons),
            share_taken=reasons.count(None) / max(len(reasons), 1),
            teacher_calls=deferred.total(),
            teacher_calls_saved=1 - deferred.total() / sum(len(teacher[seed].steps) for seed in arm),
            deferred=dict(deferred.most_common()),
            cut_seeds=[seed for seed, episode in arm.items() if episode.ending == "max_steps"],
            broken={seed: episode.error for seed, episode in arm.items() if episode.error},
        )


@dataclass(frozen=True)
class Failures:
    """Where one arm's lost episodes first went wrong."""

    arm: ArmKind
    lost: int
    examined: int
    first_mistakes: list[FirstMistake]  # An episode has none if the teacher agreed with all of the decider's steps.
    last_answers: dict[int, Labels]  # By seed, where the task ended the episode at one of the decider's steps.


@dataclass(kw_only=True)
class TrialResult:
    task: str
    model: str
    quantisation: str  # What the decider ran in: "none", "int8" or "fp8".
    max_loss: float
    seeds_needed: int  # For any promise at `max_loss`.
    trained_on_seeds: list[int]  # Left out.
    choosing_seeds: list[int]
    measured_seeds: list[int]  # Every arm's figures are from these. They confirm the candidates.
    broken_for_teacher: dict[int, str]  # The error, by seed. These seeds are left out of every arm.
    teacher: ArmResult
    present: ArmResult | None  # None if the decider has no calibration that applies.
    candidates: list[ArmResult]  # From cautious to generous.
    alone: ArmResult
    chosen: ArmResult | None = None  # The last candidate that was confirmed.
    promise: str | None = None
    ungated_questions: list[str] = field(default_factory=list)
    refitted_guards: list[str] = field(default_factory=list)  # The names of the questions.
    kept_for_teacher: dict[str, list[str]] = field(default_factory=dict)
    first_refusal: str | None = None
    failures: list[Failures] = field(default_factory=list)
    teacher_calls_made: int = 0  # What this trial itself cost.
    notes: list[str] = field(default_factory=list)
    output: str | None = None  # The decider that was written.

    @property
    def arms(self) -> list[ArmResult]:
        return [self.teacher, *self.candidates, *filter(None, [self.present]), self.alone]
