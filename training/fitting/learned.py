"""Which questions a `set` or `match` head learns from its cases."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from turnout.heads.calibration.keys import list_key, listed_texts, option_names, question_key
from turnout.heads.calibration.repertoire import VARIED_WORDINGS, LearnedQuestion, Repertoire
from turnout.heads.cases import Case
from turnout.heads.questions import Question
from turnout.training.cases.titles import RECURRING_GROUPS, Titles
from turnout.training.cases.truth import group_key, truths


def repertoire_of(cases: Iterable[Case], reads_new_options: bool = False) -> Repertoire:
    """`reads_new_options` is for a head that can match an option that it never saw against the state."""
    cases = list(cases)
    titles = Titles(cases)
    uses: dict[tuple[str, str], list[tuple[str, Question, str]]] = defaultdict(list)
    wordings: dict[str, set[str]] = defaultdict(set)
    for case in cases:
        group = group_key(case)
        for name in truths(case):
            question = case.questions[name]
            key = question_key(question)
            uses[titles.of(name, question), key].append((name, question, group))
            wordings[question.type].add(key)
    varied = sorted(kind for kind, keys in wordings.items() if len(keys) >= VARIED_WORDINGS)
    commonest_first = sorted(uses.values(), key=len, reverse=True)
    learned = [(_learned(alike, reads_new_options), alike[0][1].type) for alike in commonest_first]
    # Of a type whose every wording is answered, only the examples are of use.
    kept = [question for question, kind in learned if question.example or kind not in varied]
    return Repertoire(questions=kept, varied_types=varied)


def _learned(uses: list[tuple[str, Question, str]], reads_new_options: bool) -> LearnedQuestion:
    """`uses` are one wording's names, questions and groups."""
    lists: dict[str, Question] = {}
    groups_by_list: dict[str, set[str]] = defaultdict(set)
    for _, question, group in uses:
        key = list_key(listed_texts(question))
        lists.setdefault(key, question)
        groups_by_list[key].add(group)
    lists_with = Counter(option for question in lists.values() for option in option_names(listed_texts(question)))
    # Where options keep coming that no other list had, the head has had to read them.
    lists_with_new = sum(
        len(groups_by_list[key]) < RECURRING_GROUPS
        and any(lists_with[option] == 1 for option in option_names(listed_texts(question)))
        for key, question in lists.items()
    )
    commonest = max(lists, key=lambda key: len(groups_by_list[key]))
    example: Question | None = lists[commonest]
    if len(groups_by_list[commonest]) < RECURRING_GROUPS:
        example = _without_own_criteria(lists[commonest], {group for _, _, group in uses})
    takes_any_options = lists_with_new >= RECURRING_GROUPS or (reads_new_options and uses[0][1].has_options)
    return LearnedQuestion(
        name=uses[0][0],
        key=question_key(uses[0][1]),
        options=None if takes_any_options else frozenset(lists_with),
        example=example,
    )


def _without_own_criteria(question: Question, groups: set[str]) -> Question | None:
    """Criteria that were written for one state may quote it, so they are not stored. A wording that recurs is.

    A box's instructions are no part of its wording, so they count as such criteria.
    """
    if len(groups) < RECURRING_GROUPS or question.wording()[1] is None:
        return None
    stand_in = dict.fromkeys(["first option", "second option"]) if question.has_options else None
    return question.model_copy(update={"criteria": stand_in})
