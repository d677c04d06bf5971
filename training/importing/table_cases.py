"""From tables of text and label to cases, each with one question, named `label`."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from turnout.heads.errors import TurnoutError
from turnout.training.importing.groups import group_name
from turnout.training.importing.readers import table
from turnout.training.importing.summary import Skips, Summary, counted

MAX_LABELS = 4096
# A label column with just these two values makes a yes/no question. Any other makes a choice.
YES_NO_LABELS = [{"yes": True, "no": False}, {"true": True, "false": False}]


def table_cases(
    paths: Sequence[Path], columns: table.Columns, instructions: str, summary: Summary
) -> Iterator[dict[str, Any]]:
    """The tables are read twice: for the question's options, and then for the cases."""

    def rows(skips: Skips) -> Iterator[table.TableRow]:
        for path in paths:
            yield from table.read(path, columns, skips)

    spelling_by_key = _commonest_spellings(Counter(row.label for row in rows(Skips())), summary)
    question, label_by_key = _question_and_labels(spelling_by_key, instructions)
    for number, row in enumerate(rows(summary.skips), 1):
        case = {
            "id": f"row{number}",
            "state": row.text,
            "questions": {"label": question},
            "labels": {"label": label_by_key[_label_key(row.label)]},
        }
        if row.group is not None:
            case["group"] = group_name(columns.group or "group", row.group)
        yield case


def _commonest_spellings(spellings: Counter[str], summary: Summary) -> dict[str, str]:
    """By `_label_key`. Labels that differ only in how they were typed are one label."""
    commonest: dict[str, str] = {}
    for label, _ in spellings.most_common():
        commonest.setdefault(_label_key(label), label)
    if len(commonest) > MAX_LABELS:
        raise TurnoutError(
            f"The label column has {len(commonest):,} different values; the limit is {MAX_LABELS:,}. "
            "If that is the wrong column, name the right one with --label-column."
        )
    if merged := len(spellings) - len(commonest):
        summary.note(
            f"Merged {counted(merged, 'label')} into another spelling that differs only in capitals, spacing or a "
            "final full stop."
        )
    return commonest


def _question_and_labels(spelling_by_key: dict[str, str], instructions: str) -> tuple[dict[str, Any], dict[str, Any]]:
    for yes_no in YES_NO_LABELS:
        if spelling_by_key.keys() == yes_no.keys():
            return {"type": "noul", "instructions": instructions}, yes_no
    options = dict.fromkeys(sorted(spelling_by_key.values()))
    return {"type": "choice", "instructions": instructions, "criteria": options}, spelling_by_key


def _label_key(label: str) -> str:
    """The same for every spelling of a label."""
    words = unicodedata.normalize("NFKC", label).casefold().split()
    return " ".join(words).removesuffix(".")
