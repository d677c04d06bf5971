"""What a decider keeps of its cases, so that it can answer a table or an agent's step with nothing more."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from turnout.heads.calibration.repertoire import Repertoire
from turnout.heads.cases import Case
from turnout.heads.checkpoint.folder import Manifest
from turnout.heads.questions import Question
from turnout.training.cases.titles import RECURRING_GROUPS
from turnout.training.cases.truth import group_key, truths


def with_table_settings(manifest: Manifest, cases: Sequence[Case], earlier: Manifest | None = None) -> Manifest:
    """`earlier` is the manifest of a decider that is being calibrated again. What `cases` do not settle stays."""
    text_columns = _commonest_text_columns(cases)
    step_questions = _fixed_questions(list(filter(_is_agents_step, cases)), manifest.repertoire)
    if text_columns:  # A question that was asked only of another kind of state does not suit such a table.
        fields = text_columns if len(text_columns) > 1 else None
        cases = [case for case in cases if _fields_of(case) == fields]
    else:  # An agent's steps are no rows of a table.
        cases = [case for case in cases if not _is_agents_step(case)]
    questions = _fixed_questions(cases, manifest.repertoire)
    if earlier:
        questions = (earlier.questions or {}) | questions
        text_columns = text_columns or earlier.text_columns
        step_questions = (earlier.step_questions or {}) | step_questions
    kept = {"questions": questions or None, "text_columns": text_columns, "step_questions": step_questions or None}
    return manifest.model_copy(update=kept)


def _is_agents_step(case: Case) -> bool:
    return bool(case.imported_with and case.imported_with.agent_state)


def _fields_of(case: Case) -> list[str] | None:
    """None for a state that is one text or one column's value."""
    columns = case.imported_with.text_columns if case.imported_with else None
    is_one_column = columns is not None and len(columns) == 1
    return list(case.state) if isinstance(case.state, dict) and not is_one_column else None


def _fixed_questions(cases: Sequence[Case], repertoire: Repertoire | None) -> dict[str, Question]:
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
        if name not in varying
        and len(groups[name]) >= RECURRING_GROUPS
        and (not repertoire or repertoire.knows(question))
    }


def _commonest_text_columns(cases: Sequence[Case]) -> list[str] | None:
    """None if no case came from a table."""
    settings = (case.imported_with for case in cases if case.imported_with)
    counts = Counter(tuple(each.text_columns) for each in settings if each.text_columns)
    return list(counts.most_common(1)[0][0]) if counts else None
