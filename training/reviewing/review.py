"""From a decider and some cases to the rows of a review."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from turnout.engine import Decider
from turnout.heads.cases import Case
from turnout.heads.checkpoint import folder
from turnout.heads.checkpoint.recognise import Checkpoint, recognise
from turnout.heads.errors import TurnoutError
from turnout.heads.patches.head import read_layout
from turnout.heads.questions import Floats, Question
from turnout.training.cases.corrections import with_corrections
from turnout.training.cases.masking import masked
from turnout.training.cases.outcome_words import in_words
from turnout.training.cases.seen import read_seen, unseen
from turnout.training.cases.truth import MADE, PICKED, check_images, group_key, state_key, truths
from turnout.training.importing.summary import counted
from turnout.training.judging.predictions import Local, Prediction, predict
from turnout.training.reviewing.doubts import DOUBTFUL, disputed, label_probability
from turnout.training.reviewing.out_of_fold import out_of_fold
from turnout.training.reviewing.picking import Candidate, choose
from turnout.training.reviewing.sheet import Entry
from turnout.training.run import whole_model

DOUBTFUL_LABEL, MISTAKE, PICK, RANDOM = "doubtful label", "mistake", "unsure", "random"
MEANINGS = {
    DOUBTFUL_LABEL: "the old label is very unlikely, and may well be wrong",
    MISTAKE: "the answer is not the old label, and either could be wrong",
    PICK: "it has no label, and the decider is torn, so it would learn much from one",
    RANDOM: "it has no label, and was drawn at random to set thresholds. Label these from the top, and skip none",
}
DECIMALS = 4


def review(
    model: str, cases: Sequence[Case], to_label: int, encoder: str | None = None, **settings: Any
) -> tuple[list[Entry], list[str]]:
    """The rows, and lines that say how they were found. `to_label` is how many unlabelled cases to list."""
    check_images(cases)
    cases = [case.with_numbered_references() for case in cases]
    checkpoint = recognise(model)
    if checkpoint.manifest and checkpoint.manifest.masks_secrets:
        cases = list(map(masked, cases))
    cases = with_corrections([case for case in cases if MADE not in case.tags])
    seen = read_seen(checkpoint)
    labelled = [case for case in cases if truths(case)]
    new = unseen(labelled, seen)
    known_states = seen | set(map(state_key, labelled))
    unlabelled = [case for case in cases if not truths(case)]
    pool = [case for case in unlabelled if state_key(case) not in known_states]
    lines = []
    if known := len(unlabelled) - len(pool):
        lines.append(f"Left out {counted(known, 'unlabelled case')} whose state has a label already.")

    predictions: list[Prediction] = []
    if len(new) < len(labelled):
        predictions, line = _of_learned_cases(labelled, new, checkpoint, encoder, settings)
        lines.append(line)
    to_fill_in: list[Entry] = []
    refusals: list[str] = []
    if new or (pool and to_label):
        with Decider(model, **settings) as decider:
            if new:
                own, refusals = predict(Local(decider), new)
                predictions += own
            if pool and to_label:
                to_fill_in = list(_to_label(Local(decider), pool, to_label, refusals))
    if refusals:
        lines.append(f"The decider refused {counted(len(refusals), 'case')}. The first was {refusals[0]}")
    entries = [_disputed_entry(p) for p in disputed(predictions)] + to_fill_in
    checked = f"Looked at {counted(len(predictions), 'label')} and {counted(len(pool), 'unlabelled case')}."
    counts = Counter(entry.why for entry in entries)
    listed = [f"  {counted(count, 'row')} marked '{why}': {MEANINGS[why]}." for why, count in counts.items()]
    return entries, [*lines, checked, *listed]


def _of_learned_cases(
    labelled: Sequence[Case], new: Sequence[Case], checkpoint: Checkpoint, encoder: str | None, settings: dict[str, Any]
) -> tuple[list[Prediction], str]:
    on_images = checkpoint.head == "patches"
    own_encoder = checkpoint.base if checkpoint.base.encoder or on_images else None
    image_size = read_layout(checkpoint.source.path / folder.HEAD).image_size if on_images else None
    base = whole_model(encoder) if encoder else own_encoder
    predictions, name = out_of_fold(
        labelled, base, settings.get("device", "auto"), settings.get("dtype", "auto"), image_size
    )
    new_ids = set(map(id, new))
    line = (
        f"The decider learned from {len(labelled) - len(new):,} of these cases. Each of those was answered in its "
        f"place by a head on {name} that learned from the other cases."
    )
    return [p for p in predictions if id(p.case) not in new_ids], line


def _disputed_entry(p: Prediction) -> Entry:
    probability = label_probability(p)
    answers = _answer_cells(p.question, p.probabilities, p.top) | {
        "old_label_probability": round(probability, DECIMALS)
    }
    return Entry(DOUBTFUL_LABEL if probability < DOUBTFUL else MISTAKE, p.case, p.name, answers)


def _to_label(answerer: Local, pool: Sequence[Case], count: int, refusals: list[str]) -> Iterator[Entry]:
    """Adds to `refusals`."""
    answered, candidates, tops = [], [], []
    replies = tqdm(answerer.answer(pool), "Answering the unlabelled cases", len(pool), unit="case", delay=2)
    for case, answers in zip(pool, replies, strict=True):
        if isinstance(answers, TurnoutError):
            refusals.append(f"case {case.id!r}: {answers}")
            continue
        probabilities = {
            name: np.fromiter(question.shares_in(answers[name]).values(), np.float64)
            for name, question in case.questions.items()
        }
        answered.append(case)
        tops.append({name: question.top_in(answers[name]) for name, question in case.questions.items()})
        candidates.append(Candidate(group_key(case), state_key(case), probabilities))
    if not answered:
        raise TurnoutError(
            f"{answerer.name} answered none of the unlabelled cases. The first was {refusals[-len(pool)]}"
        )
    picks, sample = choose(candidates, count)
    for place in picks:
        case = answered[place].model_copy(update={"tags": [*answered[place].tags, PICKED]})
        for name, question in case.questions.items():
            cells = _answer_cells(question, candidates[place].probabilities[name], tops[place][name])
            yield Entry(PICK, case, name, cells)
    for place in sample:  # These will judge the decider, so whoever labels them must not be led by its answer.
        yield from (Entry(RANDOM, answered[place], name, {}) for name in answered[place].questions)


def _answer_cells(question: Question, probabilities: Floats, top: str) -> dict[str, Any]:
    if not question.labels_are_outcomes:
        return {"answer": in_words(question, top), "probability": round(float(probabilities[-1]), DECIMALS)}
    first, *others = np.argsort(-probabilities, kind="stable")
    return {
        "answer": in_words(question, question.outcomes[first]),
        "probability": round(float(probabilities[first]), DECIMALS),
        "second_answer": in_words(question, question.outcomes[others[0]]) if others else None,
    }
