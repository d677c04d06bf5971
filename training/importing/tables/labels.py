"""From the cells of a label column to its question, and to each cell's label."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from pydantic_core import from_json

from turnout.heads.cases import Label
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import MAX_SCORE_LEVELS, Choice, Noul, Question, Score, as_text
from turnout.training.importing.summary import counted
from turnout.training.importing.tables.cells import SPREADSHEET_ERROR, plain

MAX_OPTIONS = 4096
MIN_SCORE_LEVELS = 3
MAX_SCORE_NUMBER = 10  # Larger numbers are codes, as in 401, 403 and 404.
MAX_VALUES_SHOWN, MAX_VALUE_CHARACTERS = 6, 40
SOLE_QUESTION = "label"  # The name of a table's only question.

# With the words that spreadsheets in other languages save TRUE and FALSE as.
YES = "yes y true t 1 ja wahr waar oui vrai sí si sì sim verdadero verdadeiro vero".split()
NO = "no n false f 0 nein nee falsch onwaar non faux não falso".split()
YES_OR_NO = dict.fromkeys(YES, True) | dict.fromkeys(NO, False)
# What programs write in a cell that has no value. "None" and "NA" are not here, since they are often real labels.
NO_VALUE = {"nan", "nat", "null", "<na>", "n/a", "\\n", "inf", "-inf"}
WHOLE_NUMBER = re.compile(r"([+-]?(?:0|[1-9][0-9]{0,17}))(?:[.,]00?)?")  # Not 1.000, which may be a thousand.
SCIENTIFIC_NUMBER = re.compile(r"-?[0-9](\.[0-9]+)?e\+0[0-9]")  # As a spreadsheet's format of that name shows it.
# Word processors and phones put these in as one types.
PLAIN_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014\u2212", "''\"\"---")
MOSTLY = 0.9


@dataclass(frozen=True)
class Labelling:
    """A column's question, and what its cells say."""

    question: Question
    label_by_cell: Mapping[str, Label]  # A cell that is not here gives no label.
    notes: list[str] = field(default_factory=list)


def label_key(cell: str) -> str:
    """The same for every spelling of a label: `Card`, ` card.`; `1`, `1.0`."""
    key = plain(cell).removesuffix(".").translate(PLAIN_PUNCTUATION)
    if SCIENTIFIC_NUMBER.fullmatch(key):
        key = str(float(key))
    number = WHOLE_NUMBER.fullmatch(key)
    return str(int(number[1])) if number else key


def has_no_value(cell: str) -> bool:
    return plain(cell) in NO_VALUE or bool(SPREADSHEET_ERROR.fullmatch(cell))


def infer(name: str, cells: Counter[str], instructions: str | None) -> Labelling:
    """`cells` counts the texts in the column of the question `name`."""
    spellings = Counter({cell: count for cell, count in cells.items() if not has_no_value(cell)})
    commonest: dict[str, str] = {}  # By `label_key`.
    for cell, _ in spellings.most_common():
        commonest.setdefault(label_key(cell), cell)
    if len(commonest) > MAX_OPTIONS:
        raise TurnoutError(
            f"The column of the question {name!r} has {len(commonest):,} different values; the limit is "
            f"{MAX_OPTIONS:,}. If that is the wrong column, name the right one with --label-column."
        )
    question = _question_for(name, commonest, instructions)
    label_by_cell = match(name, question, spellings).label_by_cell
    notes = [_describe(name, question)]
    if isinstance(question, Choice):
        notes += _remarks_on_options(name, spellings, label_by_cell)
    elif len(set(label_by_cell.values())) == 1:
        notes.append(f"Every label of {name!r} is the same. An empty cell is no label, so write the other answer too.")
    return Labelling(question, label_by_cell, notes)


def match(name: str, question: Question, cells: Iterable[str]) -> Labelling:
    """Each cell's label for a question that is given."""
    if not question.labels_are_outcomes:
        return Labelling(question, {cell: label for cell in cells if (label := _written_as_json(question, cell))})
    keys = {cell: label_key(cell) for cell in cells}
    if isinstance(question, Noul):
        return Labelling(question, {cell: YES_OR_NO[key] for cell, key in keys.items() if key in YES_OR_NO})
    if isinstance(question, Score):
        return _match_levels(name, question, keys)
    by_key = _unambiguous((label_key(option), option) for option in question.outcomes)
    labels: dict[str, Label] = {cell: by_key[key] for cell, key in keys.items() if key in by_key}
    return Labelling(question, labels | {cell: cell for cell in keys if question.outcome_of(cell)})


def some_of(values: Iterable[str]) -> str:
    """The first few, for a message."""
    listed = list(values)
    shown = ", ".join(repr(value[:MAX_VALUE_CHARACTERS]) for value in listed[:MAX_VALUES_SHOWN])
    more = len(listed) - MAX_VALUES_SHOWN
    return f"{shown} and {more:,} more" if more > 0 else shown


def _question_for(name: str, spelling_by_key: Mapping[str, str], instructions: str | None) -> Question:
    keys = spelling_by_key.keys()
    if _are_yes_and_no(set(keys)):
        return Noul(type="noul", instructions=instructions or _wording(name, "Is this true of the text: {}?"))
    options = sorted(spelling_by_key.values())
    if numbers := _whole_numbers(keys):
        scale = range(min(numbers), max(numbers) + 1)
        is_small = max(map(abs, numbers)) <= MAX_SCORE_NUMBER and len(scale) <= MAX_SCORE_LEVELS
        if is_small and len(numbers) >= MIN_SCORE_LEVELS:
            wording = instructions or _wording(name, "What is the {} of this text?")
            return Score(type="score", instructions=wording, criteria=[str(number) for number in scale])
        options = [str(number) for number in sorted(numbers)]
    wording = instructions or _wording(name, "Which {} fits this text?")
    return Choice(type="choice", instructions=wording, criteria=dict.fromkeys(options))


def _are_yes_and_no(keys: set[str]) -> bool:
    """Single letters may be classes, as in T, F and N for true, false and neutral."""
    if not keys <= YES_OR_NO.keys() or (keys & {"t", "f"} and keys & {"y", "n"}):
        return False
    return len({YES_OR_NO[key] for key in keys}) == 2 or all(len(key) > 1 for key in keys)


def _wording(name: str, template: str) -> str:
    if name == SOLE_QUESTION:  # Deciders know a question by its wording, so this one must never change.
        return "Which label fits this text?"
    return name if name.endswith("?") else template.format(name.replace("_", " "))


def _whole_numbers(keys: Iterable[str]) -> list[int]:
    """Empty unless every key is one."""
    listed = list(keys)
    return [int(key) for key in listed] if all(re.fullmatch(r"-?(0|[1-9][0-9]{0,17})", key) for key in listed) else []


def _written_as_json(question: Question, cell: str) -> Label:
    try:
        label = from_json(cell)
    except ValueError:
        return None
    return label if question.outcome_of(label) else None


def _describe(name: str, question: Question) -> str:
    if isinstance(question, Noul):
        return f"Took {name!r} as a yes/no question."
    if isinstance(question, Score):
        return (
            f"Took {name!r} as a score from {question.criteria[0]} to {question.criteria[-1]}. "
            "If those numbers have no order, make it a choice."
        )
    return (
        f"Took {name!r} as a choice of {counted(question.outcome_count, 'option')}: {some_of(question.criteria or ())}."
    )


def _remarks_on_options(name: str, spellings: Counter[str], label_by_cell: Mapping[str, Label]) -> list[str]:
    rows = Counter[str]()
    for cell, count in spellings.items():
        rows[str(label_by_cell[cell])] += count
    remarks = []
    if merged := len(spellings) - len(rows):
        remarks.append(
            f"Merged {counted(merged, 'label')} of {name!r} into another spelling that differs only in capitals, "
            "spacing, the form of its punctuation, or a final full stop or .0."
        )
    if len(rows) == 1:
        remarks.append(f"Every label of {name!r} is the same, so there is nothing to learn from them.")
    elif odd := _odd_ones_out(rows):
        remarks.append(f"{name!r} would be a score or a yes/no question, but for these labels: {some_of(odd)}.")
    elif (rare := [option for option, count in rows.items() if count == 1]) and max(rows.values()) >= 10:
        remarks.append(f"These options of {name!r} have only one row each, and may be mistakes: {some_of(rare)}.")
    return remarks


def _odd_ones_out(rows: Counter[str]) -> list[str]:
    """The few labels that are neither small whole numbers nor yes or no, in a column where the others all are."""
    regular = {*YES_OR_NO, *map(str, range(-MAX_SCORE_NUMBER, MAX_SCORE_NUMBER + 1))}
    odd = [option for option in rows if label_key(option) not in regular]
    regular_rows = rows.total() - sum(rows[option] for option in odd)
    return odd if regular_rows >= MOSTLY * rows.total() and len(rows) - len(odd) > 1 else []


def _match_levels(name: str, question: Score, key_by_cell: Mapping[str, str]) -> Labelling:
    """A cell names a level by its text, by what stands before its colon ("1: poor"), or by its number on the scale."""
    levels = [as_text(level) for level in question.criteria]
    by_key = _unambiguous((label_key(level.partition(":")[0]), index) for index, level in enumerate(levels))
    by_key |= _unambiguous((label_key(level), index) for index, level in enumerate(levels))
    numbers = {int(key) for key in key_by_cell.values() if _whole_numbers([key])}
    notes = []
    if numbers and by_key.keys().isdisjoint(key_by_cell.values()):
        lowest = _first_number(name, numbers, len(levels))
        by_key = {str(lowest + index): index for index in range(len(levels))}
        notes.append(f"Took {lowest} in the column of {name!r} as its first level, {some_of(levels[:1])}.")
    return Labelling(question, {cell: by_key[key] for cell, key in key_by_cell.items() if key in by_key}, notes)


def _first_number(name: str, numbers: set[int], levels: int) -> int:
    """What the table calls the first level. The numbers must settle that, or every label could be off by one."""
    lowest, highest = min(numbers), max(numbers)
    if highest - lowest + 1 == levels:
        return lowest
    raise TurnoutError(
        f"The question {name!r} has {counted(levels, 'level')}, and its column has numbers from {lowest} to {highest}, "
        'so it is not clear which is which. Begin each level with its number in the table, as in "1: poor".'
    )


def _unambiguous(pairs: Iterable[tuple[str, Label]]) -> dict[str, Label]:
    """Without the keys that occur more than once."""
    listed = list(pairs)
    uses = Counter(key for key, _ in listed)
    return {key: label for key, label in listed if uses[key] == 1}
