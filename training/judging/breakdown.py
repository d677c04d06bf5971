"""Where one question's errors lie: by outcome, by pair of outcomes, and case by case."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import Any

from turnout.heads.questions import as_text
from turnout.training.cases.outcome_words import in_words
from turnout.training.cases.titles import RECURRING_GROUPS, recurs
from turnout.training.judging.metrics import answers_given, weighted_mean
from turnout.training.judging.predictions import Prediction, grouped, sample_of

SHOWN_CONFUSIONS = SHOWN_MISTAKES = 10
SURE = 0.9  # A certainty.
QUOTED_CHARACTERS = 600
RARE_OUTCOME = "(a rare outcome)"


class _Names:
    """An option or a level that few groups have may be made of a user's text, so it is named only when quoting."""

    def __init__(self, predictions: Sequence[Prediction], quoting: bool) -> None:
        groups_by_name: dict[str, set[str]] = defaultdict(set)
        for alike in grouped(predictions, lambda p: id(p.question)).values():
            # So many groups settle it, which keeps the work small where a list is long.
            groups, question = set(islice({p.group for p in alike}, RECURRING_GROUPS)), alike[0].question
            for outcome in question.outcomes:
                groups_by_name[in_words(question, outcome)] |= groups
        all_groups = len({p.group for p in predictions})
        self._hidden = {
            name for name, groups in groups_by_name.items() if not quoting and not recurs(len(groups), all_groups)
        }

    def of(self, p: Prediction, outcome: str | None) -> str:
        name = in_words(p.question, outcome)
        return RARE_OUTCOME if name in self._hidden else name


def breakdown(predictions: Sequence[Prediction], quoting: bool = False) -> dict[str, Any]:
    """Without `quoting`, it holds no text of any case, and so may go into a decider's folder."""
    names = _Names(predictions, quoting)
    answered = list(zip(predictions, answers_given(predictions), strict=True))
    wrong = [(p, answer) for p, answer in answered if answer != p.truth.label]
    surest = sorted(wrong, key=lambda pair: (not pair[0].accept, -pair[0].outcome.certainty()))[:SHOWN_MISTAKES]
    return {
        # No two boxes are the same, so there is nothing to count them by.
        "outcomes": _by_outcome([pair for pair in answered if not pair[0].edges], names),
        "confusions": _confusions([pair for pair in wrong if not pair[0].edges], names),
        "sure_mistakes": sum(p.outcome.certainty() >= SURE for p, _ in wrong),
        "mistakes": [
            {
                "id": p.case.id,
                "label": names.of(p, p.truth.label),
                "answer": names.of(p, answer),
                "certainty": p.outcome.certainty(),
                "accepted": p.accept,
                **({"state": quoted(p.case.state)} if quoting else {}),
            }
            for p, answer in surest
        ],
    }


def quoted(state: Any) -> str:
    """The start and the end of a long state. An agent's has its task at the one, and its newest step at the other."""
    text, half = as_text(state), QUOTED_CHARACTERS // 2
    if len(text) <= QUOTED_CHARACTERS:
        return text
    return f"{text[:half]} [... {len(text) - 2 * half:,} more characters ...] {text[-half:]}"


def _by_outcome(answered: Sequence[tuple[Prediction, str | None]], names: _Names) -> list[dict[str, Any]]:
    """The worst first: by the share that was accepted with another answer, and then by the share that was wrong."""
    by_label: dict[str, list[Prediction]] = defaultdict(list)
    by_answer: dict[str, list[Prediction]] = defaultdict(list)
    right_ids = set()
    for p, answer in answered:
        by_label[names.of(p, p.truth.label)].append(p)
        by_answer[names.of(p, answer)].append(p)
        if answer == p.truth.label:
            right_ids.add(id(p))
    rows: list[dict[str, Any]] = []
    for name, labelled in by_label.items():
        with_verdict = [p for p in labelled if p.accept is not None]
        missed = sample_of(with_verdict, (bool(p.accept) and p.top != p.truth.label for p in with_verdict))
        rows.append(
            {
                "outcome": name,
                "labels": len(labelled),
                "recall": weighted_mean(labelled, lambda p: id(p) in right_ids),
                "precision": weighted_mean(by_answer[name], lambda p: id(p) in right_ids),
                "accepted": weighted_mean(with_verdict, lambda p: p.accept),
                "missed": missed.rate if with_verdict else None,
                "missed_at_least": missed.lower_bound() if with_verdict else None,
            }
        )
    return sorted(rows, key=lambda row: (-(row["missed"] or 0), row["recall"], row["outcome"]))


def _confusions(wrong: Sequence[tuple[Prediction, str | None]], names: _Names) -> list[dict[str, Any]]:
    counts, accepted = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for p, answer in wrong:
        pair = names.of(p, p.truth.label), names.of(p, answer)
        counts[pair] += 1
        accepted[pair] += bool(p.accept)
    return [
        {"label": label, "answer": answer, "count": count, "accepted": accepted[label, answer]}
        for (label, answer), count in counts.most_common(SHOWN_CONFUSIONS)
    ]
