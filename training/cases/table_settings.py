"""What a decider keeps of its cases, so that `turnout decide` can answer a table with nothing more."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from turnout.heads.cases import Case
from turnout.heads.checkpoint.folder import Manifest
from turnout.heads.questions import Question
from turnout.training.cases.titles import RECURRING_GROUPS
from turnout.training.cases.truth import group_key, truths


def with_table_settings(manifest: Manifest, cases: Sequence[Case], earlier: Manifest | None = None) -> Manifest:
    """`earlier` is the manifest of a decider that is being calibrated again. What `cases` do not settle stays."""
    repertoire = manifest.repertoire
    questions = {
        name: each for name, each in _fixed_questions(cases).items() if not repertoire or repertoire.knows(each)
    }
    text_columns = _commonest_text_columns(cases)
    if earlier:
        questions = (earlier.questions or {}) | questions
        text_columns = text_columns or earlier.text_columns
    return manifest.model_copy(update={"questions": questions or None, "text_columns": text_columns})


def _fixed_questions(cases: Sequence[Case]) -> dict[str, Question]:
    """Those that every case asks alike. One that few groups have is left out, since it may quote a user's text."""
    questions: dict[str, Question] = {}
    varying: set[str] = set()
    groups: dict[str, set[str]] = defaultdict(set)
    for case in cases:
        for name in truths(case):
            first = questions.setdefault(name, case.questions[name])
            if first is not case.questions[name] and first != case.questions[name]:
                varying.add(name)
            if len(groups[name]) < RECURRING_GROUPS:
                groups[name].add(group_key(case))
    return {
        name: question
        for name, question in questions.items()
        if name not in varying and len(groups[name]) >= RECURRING_GROUPS
    }


def _commonest_text_columns(cases: Sequence[Case]) -> list[str] | None:
    """None if no case came from a table."""
    settings = (case.imported_with for case in cases if case.imported_with)
    counts = Counter(tuple(each.text_columns) for each in settings if each.text_columns)
    return list(counts.most_common(1)[0][0]) if counts else None
