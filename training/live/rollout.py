"""`turnout rollout`: playing a task, and writing each step as a case with the teacher's labels."""

import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from turnout.heads.case_files import CaseEncoder
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import Request
from turnout.heads.questions.base import label_text
from turnout.training.cases.truth import POST_ERROR
from turnout.training.live.episodes import (
    Episode,
    Labels,
    RightLabels,
    describe_broken,
    describe_seeds,
    disagreements,
    first_choices,
    group_of,
    top_labels,
)
from turnout.training.live.options import PlayOptions
from turnout.training.live.playing import Playground, Turn, all_broke, checked_seeds
from turnout.training.live.processes import TaskBroke
from turnout.training.live.stores import EpisodeJournal, digest_of
from turnout.training.state import StateOptions

if TYPE_CHECKING:
    from turnout.engine import Decider

# Every case has one of the first two tags.
TEACHER_IN_CONTROL, DECIDER_IN_CONTROL, WITH_SLIPS = "teacher_in_control", "decider_in_control", "with_slips"
AFTER_SLIP, AFTER_OWN_MISTAKE = "after_slip", "after_own_mistake"  # On all the later steps of an episode.


@dataclass
class RolloutSummary:
    episodes: int = 0  # Those that are in the file.
    succeeded: int = 0
    cases: int = 0
    post_error_cases: int = 0
    unlabelled_steps: int = 0
    resumed_episodes: int = 0
    teacher_calls: int = 0
    cut_seeds: list[int] = field(default_factory=list)  # They reached `max_steps`.
    broken: dict[int, str] = field(default_factory=dict)  # The error, by seed.
    lines: list[str] = field(default_factory=list)  # The report.


def rollout(
    task: str,
    seeds: Sequence[int],
    output: str | Path,
    *,
    model: str | Path | None = None,
    slips: float = 0.0,
    overwrite: bool = False,
    options: PlayOptions | None = None,
    **engine_settings: Any,
) -> RolloutSummary:
    """Play `task`, which is `FILE.py:Class`, once for each seed, and write the cases to `output`.

    The teacher is in control unless there is a `model`. `slips` is the share of steps that get a wrong answer.
    """
    seeds, output, options = checked_seeds(seeds), Path(output), options or PlayOptions()
    _check_arguments(output, overwrite, slips)
    summary, journal_path = RolloutSummary(), output.with_name(f"{output.name}.partial")
    with ExitStack() as stack:
        playground = stack.enter_context(Playground(task, options))
        decider = stack.enter_context(_load_decider(model, engine_settings)) if model is not None else None
        shared_fields = _shared_fields(playground)
        fingerprint = decider.default.fingerprint if decider else None
        run = digest_of(playground.identity, fingerprint, slips, options.max_steps)
        journal = stack.enter_context(closing(EpisodeJournal(journal_path, run)))
        finished = journal.seeds()
        unplayed = [seed for seed in seeds if seed not in finished]
        summary.resumed_episodes = len(seeds) - len(unplayed)
        playground.is_known_to_work = bool(finished)
        for episode in playground.play(unplayed, lambda seed: _Labeller(seed, decider, slips), "Playing"):
            if episode.error is None:
                journal.put(episode.seed, asdict(episode))
            else:
                summary.broken[episode.seed] = episode.error
        if len(summary.broken) == len(seeds):
            raise all_broke(summary.broken)

        # Cases of other rollouts on the same seeds may be trained on with these, so the ids say who played.
        player = (f"decider-{fingerprint[:8]}" if fingerprint else "teacher") + (f"-slips-{slips:g}" if slips else "")
        episodes = (Episode(**journal.get(seed)) for seed in seeds if seed not in summary.broken)
        _write_cases(_cases_of(episodes, f"{playground.task_name}/{player}", shared_fields, summary), output)
        summary.teacher_calls = playground.teacher_use.calls
        summary.lines = _describe(summary, output, options) + playground.teacher_notes()
    journal_path.unlink(missing_ok=True)
    return summary


class _Labeller:
    """Controls one episode. Its record of a step is the request, the teacher's labels and the tags."""

    def __init__(self, seed: int, decider: "Decider | None", slips: float) -> None:
        self._decider, self._slips = decider, slips
        self._random = random.Random(f"slips {seed}")  # Apart from any stream that the task makes from the seed.
        self._tags = [DECIDER_IN_CONTROL if decider else TEACHER_IN_CONTROL]
        if slips:
            self._tags.append(WITH_SLIPS)
        self._last_answer_was_wrong = False

    def __call__(self, turn: Turn) -> tuple[Labels, dict[str, Any]]:
        # The decider goes first, so that a request that it refuses costs no call of the teacher.
        own_answers = self._ask_decider(turn.request)
        right = turn.ask_teacher()
        tags = [*self._tags, POST_ERROR] if turn.is_error or self._last_answer_was_wrong else list(self._tags)
        played = own_answers or first_choices(right)
        slip = self._slip(turn.request, right) if self._random.random() < self._slips else {}
        played |= slip
        self._last_answer_was_wrong = bool(disagreements(turn.request, played, right))
        cause = AFTER_SLIP if slip else AFTER_OWN_MISTAKE
        if self._last_answer_was_wrong and cause not in self._tags:
            self._tags.append(cause)
        request = {name: value for name, value in turn.sent.items() if name in Request.model_fields}
        return played, {"request": request, "right": right, "tags": tags}

    def _ask_decider(self, request: Request) -> Labels | None:
        if self._decider is None:
            return None
        try:
            return top_labels(request, self._decider.submit(request).result().answers)
        except TurnoutError as error:
            raise TaskBroke(f"The decider refused a request: {error}") from None

    def _slip(self, request: Request, right: RightLabels) -> Labels:
        """A wrong answer to one of the labelled questions, if any has one."""
        wrong: RightLabels = {}
        for name in sorted(right):
            question = request.questions[name]
            outcomes = question.outcomes if question.labels_are_outcomes else []  # A box has no list to slip in.
            if labels := [label for label in map(question.label_of, outcomes) if label not in right[name]]:
                wrong[name] = labels
        if not wrong:
            return {}
        name = self._random.choice(list(wrong))
        return {name: self._random.choice(wrong[name])}


def _check_arguments(output: Path, overwrite: bool, slips: float) -> None:
    if not 0 <= slips <= 1:
        raise TurnoutError(f"--slips is a share of the steps, from 0 to 1, and not {slips}.")
    if output.is_dir() or not output.parent.is_dir():
        raise TurnoutError(f"Cannot write {output}: it is a folder, or its folder does not exist.")
    if output.exists() and not overwrite:
        raise TurnoutError(f"{output} exists. Choose another file, or pass --overwrite.")


def _load_decider(model: str | Path, settings: dict[str, Any]) -> "Decider":
    from turnout.engine import Decider  # It brings in torch, which a rollout by the teacher does without.

    return Decider(model, **settings)


def _shared_fields(playground: Playground) -> dict[str, Any]:
    """With these, a decider that is trained on the cases knows how to build states from an agent's messages."""
    if playground.state_options is None:
        return {}
    try:
        settings = StateOptions(**playground.state_options).as_stored()
    except TypeError as error:
        raise TurnoutError(f"The task's state_options must be the keywords of agent_state(): {error}.") from None
    return {"imported_with": settings.model_dump(exclude_none=True)}


def _cases_of(
    episodes: Iterator[Episode[dict[str, Any]]], id_prefix: str, shared_fields: dict[str, Any], summary: RolloutSummary
) -> Iterator[dict[str, Any]]:
    """Counts into `summary` as it goes."""
    for episode in episodes:
        summary.episodes += 1
        summary.succeeded += episode.succeeded
        if episode.ending == "max_steps":
            summary.cut_seeds.append(episode.seed)
        outcome = {"succeeded": episode.succeeded, "reward": episode.reward, "exit_status": episode.ending}
        for number, step in enumerate(episode.steps):
            right: RightLabels = step["right"]
            if not right:
                summary.unlabelled_steps += 1
                continue
            summary.cases += 1
            summary.post_error_cases += POST_ERROR in step["tags"]
            case = {"id": f"{id_prefix}/{episode.seed}/{number}", **step["request"], "labels": first_choices(right)}
            if soft_labels := _soft_labels(right):
                case["soft_labels"] = soft_labels
            yield case | {"group": group_of(episode.seed), "tags": step["tags"], "run_outcome": outcome} | shared_fields


def _soft_labels(right: RightLabels) -> dict[str, dict[str, float]]:
    """Equal shares, for the questions with several right answers. Boxes, which are dicts, have no soft labels."""
    return {
        name: dict.fromkeys(map(label_text, labels), 1 / len(labels))
        for name, labels in right.items()
        if len(labels) > 1 and not isinstance(labels[0], dict)
    }


def _write_cases(cases: Iterator[dict[str, Any]], output: Path) -> None:
    """The file is there whole or not at all."""
    unfinished, encoder = output.with_name(f"{output.name}.writing"), CaseEncoder()
    try:
        with unfinished.open("wb") as stream:
            if not sum(stream.write(encoder.line(case)) for case in cases):
                raise TurnoutError("teacher() labelled no question at any step, so there are no cases to write.")
        unfinished.replace(output)
    finally:
        unfinished.unlink(missing_ok=True)


def _describe(summary: RolloutSummary, output: Path, options: PlayOptions) -> list[str]:
    lines = [
        f"Wrote {summary.cases:,} cases from {summary.episodes:,} episodes to {output}. "
        f"{summary.post_error_cases:,} of them follow an error.",
        f"{summary.succeeded:,} of the episodes succeeded ({summary.succeeded / summary.episodes:.1%}).",
    ]
    if summary.resumed_episodes:
        lines.append(f"{summary.resumed_episodes:,} episodes were kept from an interrupted run.")
    if summary.unlabelled_steps:
        lines.append(f"{summary.unlabelled_steps:,} steps gave no case, since the teacher labelled no question there.")
    if summary.cut_seeds:
        lines.append(f"Cut off at --max-steps {options.max_steps}, and so failed: {describe_seeds(summary.cut_seeds)}.")
    if summary.broken:
        lines.append(f"Episodes that broke, and gave no cases: {len(summary.broken):,}.")
        lines += describe_broken(summary.broken)
    return lines
