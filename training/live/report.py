"""A trial's result in words, for the terminal and the model card, and as JSON."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict

from turnout.training.judging.thresholds import LEAST_CERTAINTY
from turnout.training.live.episodes import describe_broken, describe_seeds
from turnout.training.live.loss_bound import confirming_seeds_needed, seeds_needed
from turnout.training.live.results import ArmResult, Failures, TrialResult
from turnout.training.live.worker import shown

ARM_NAMES = {"teacher": "The teacher alone", "present": "Its present thresholds", "alone": "The decider alone"}
COLUMNS = ("", "Steps taken", "Calls saved", "Success (95% interval)", "Lost", "Gained", "Loss at most", "")
SHOWN_MISTAKES = 5


def as_json(result: TrialResult) -> str:
    return json.dumps(asdict(result), indent=1)


def as_lines(result: TrialResult) -> list[str]:
    paragraphs = [
        list(_seeds(result)),
        list(_table(result)),
        list(_verdict(result)),
        *(list(_failures(each)) for each in result.failures),
        [*_unfinished(result), *result.notes],
    ]
    return [line for paragraph in paragraphs if paragraph for line in ["", *paragraph]][1:]


def describe_seeds_needed(max_loss: float) -> str:
    none, one, two = (seeds_needed(max_loss, lost) for lost in range(3))
    return f"--max-loss {max_loss:g} takes {none:,} seeds if none is lost, {one:,} if one is, and {two:,} if two are."


def name_of(arm: ArmResult) -> str:
    if arm.threshold is None:
        return ARM_NAMES[arm.kind]
    if arm.threshold == 1:
        return "Threshold 1"
    # Enough digits to tell apart thresholds that crowd under 1.
    digits = next((digits for digits in range(3, 12) if 1 - arm.threshold >= 10 ** (1 - digits)), 12)
    return f"Threshold {arm.threshold:.{digits}f}"


def _seeds(result: TrialResult) -> Iterator[str]:
    chose = f" Another {len(result.choosing_seeds):,} chose the thresholds to try." if result.choosing_seeds else ""
    yield f"{result.model} on {result.task}: each row is the same {len(result.measured_seeds):,} seeds.{chose}"
    if result.trained_on_seeds:
        yield f"Left out, since the decider was trained on them: {describe_seeds(result.trained_on_seeds, 5)}."
    if result.broken_for_teacher:
        yield f"Left out, since they broke with the teacher alone: {len(result.broken_for_teacher):,} seeds."
        yield from describe_broken(result.broken_for_teacher)


def _table(result: TrialResult) -> Iterator[str]:
    rows = [COLUMNS]
    for arm in result.arms:
        least, most = arm.success_interval
        is_compared = arm.kind != "teacher"
        rows.append(
            (
                name_of(arm),
                f"{arm.share_taken:.1%}",
                f"{arm.teacher_calls_saved:.1%}",
                f"{arm.success:.1%} ({least:.1%} to {most:.1%})",
                f"{len(arm.lost_seeds):,}" if is_compared else "",
                f"{len(arm.gained_seeds):,}" if is_compared else "",
                f"{arm.loss_bound:.1%}" if is_compared else "",
                "<- chosen" if arm == result.chosen else "",
            )
        )
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        yield "  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]).rstrip()
    yield "The teacher takes each step that the decider does not. A seed is lost if only the teacher alone succeeds"
    yield "on it, and gained in the opposite case. Each row's bound on the loss of success has 95% confidence."


def _verdict(result: TrialResult) -> Iterator[str]:
    if result.chosen:
        yield f"Chosen: {_summary(result.chosen, result.teacher)}"
        yield f"The promise: {result.promise}"
        yield from _gate(result)
    if result.present and not result.present.share_taken:
        yield f"With its present thresholds, the decider takes no step ({', '.join(result.present.deferred)})."
    elif result.present:
        is_within = result.present.loss_bound <= result.max_loss
        held = f"That {'is' if is_within else 'is not'} shown to be within --max-loss {result.max_loss:g}."
        yield f"With its present thresholds, {_summary(result.present, result.teacher)} {held}"
    if result.candidates:
        yield from _what_holds_it_back(result)
    if result.first_refusal:
        yield f"The decider refused some requests, which went to the teacher. The first: {result.first_refusal}"


def _summary(arm: ArmResult, teacher: ArmResult) -> str:
    reasons = ", ".join(f"{steps:,} {reason}" for reason, steps in arm.deferred.items())
    return (
        f"the decider takes {arm.share_taken:.1%} of the steps, and success is {arm.success:.1%} against "
        f"{teacher.success:.1%}. The teacher takes {arm.teacher_calls:,} in place of {teacher.teacher_calls:,}"
        f"{f' ({reasons})' if reasons else ''}."
    )


def _gate(result: TrialResult) -> Iterator[str]:
    for name, outcomes in result.kept_for_teacher.items():
        yield f"Always kept for the teacher: {', '.join(f'{name}:{outcome}' for outcome in outcomes)}."
    if result.ungated_questions:
        yield f"No threshold applies to {', '.join(result.ungated_questions)}, where other answers lost no episode."
    if result.quantisation != "none":
        yield (
            f"It was tried in {result.quantisation}, and the promise holds only in that. To serve it on a machine "
            f"without {result.quantisation}, run the trial with --quantize none."
        )
    if result.refitted_guards:
        yield (
            f"The guard against unfamiliar states of {', '.join(result.refitted_guards)} was fitted on the choosing "
            "seeds, since the decider had none that suits this task."
        )


def _what_holds_it_back(result: TrialResult) -> Iterator[str]:
    """Why no candidate was chosen, or why no more generous one was."""
    max_loss, seeds = result.max_loss, len(result.measured_seeds)
    first_failed = next((arm for arm in result.candidates if arm.loss_bound > max_loss), None)
    lead = "No more generous threshold is confirmed" if result.chosen else "No threshold is confirmed"
    if not result.teacher.successes:
        yield f"{lead}: the teacher itself never succeeded, so there is nothing to compare with. Check is_success."
    elif not result.choosing_seeds or seeds < confirming_seeds_needed(max_loss):
        yield f"{lead}: there are too few seeds. {describe_seeds_needed(max_loss)}"
    elif first_failed is None:
        if not result.chosen:
            reasons = ", ".join(result.candidates[-1].deferred)
            yield f"{lead}: the decider takes no step at any threshold. The reasons were: {reasons}."
        elif result.chosen.threshold == LEAST_CERTAINTY:
            yield "No lower threshold was tried: an answer with less than even odds has usually met something new."
    else:
        lost = len(first_failed.lost_seeds)
        which = "the next" if result.chosen else "even the most cautious"
        found = f"{lead}: {which} lost {lost:,} of {seeds:,} seeds, and gained {len(first_failed.gained_seeds):,}."
        if first_failed.loss < max_loss:
            yield f"{found} That is under the limit, so more seeds may confirm it."
        else:
            yield f"{found} Train it on more rollouts, keep risky outcomes for the teacher, or raise --max-loss."


def _failures(failures: Failures) -> Iterator[str]:
    who = "the chosen threshold" if failures.arm == "candidate" else ARM_NAMES[failures.arm].lower()
    which = f"the first {failures.examined:,} of " if failures.examined < failures.lost else ""
    yield f"Where {which}the episodes lost by {who} ({failures.lost:,}) first left the teacher's answers:"
    by_question = Counter(each.question for each in failures.first_mistakes)
    if len(by_question) > 1:
        yield f"  By question: {', '.join(f'{times:,} x {name}' for name, times in by_question.most_common())}."
    kinds = [f"{each.question}: {shown(each.played)} for {shown(each.teacher[0])}" for each in failures.first_mistakes]
    commonest = Counter(kinds).most_common(SHOWN_MISTAKES)
    for kind, times in commonest:
        first = failures.first_mistakes[kinds.index(kind)]
        yield f"  {times:,} x {kind}, as at step {first.step} of seed {first.seed}"
    if others := len(kinds) - sum(times for _, times in commonest):
        yield f"  {others:,} x other mistakes, which --json lists"
    if blameless := failures.examined - len(kinds):
        yield f"  {blameless:,} x nowhere: the teacher agreed with all that the decider played, or the episode broke"
    # A first mistake may be harmless in itself, and the answer that ends an episode is often the fatal one.
    if endings := Counter(map(shown, failures.last_answers.values())):
        recurring = "; ".join(f"{times:,} x {answers}" for answers, times in endings.most_common(3) if times > 1)
        most_often = f", most often: {recurring}" if recurring else ""
        yield f"  {endings.total():,} of them ended on an answer of the decider's{most_often}"


def _unfinished(result: TrialResult) -> Iterator[str]:
    broken = {seed: error for arm in result.arms for seed, error in arm.broken.items()}
    if broken:
        yield f"Episodes broke in some rows on {len(broken):,} seeds, and count as failures there:"
        yield from describe_broken(broken)
    if cut := sorted({seed for arm in result.arms for seed in arm.cut_seeds}):
        yield f"Cut off at --max-steps in some rows, and so failed there: {describe_seeds(cut)}."
