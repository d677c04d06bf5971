"""Cases as a decider that masks secrets sees them."""

from collections.abc import Iterable, Mapping

from turnout.heads.cases import Case, Label
from turnout.heads.masking.requests import mask_request


def were_masked(cases: Iterable[Case]) -> bool:
    return any(case.imported_with and case.imported_with.mask_secrets for case in cases)


def masked(case: Case) -> Case:
    """Masking can rename a question or an option, so everything that names one follows."""
    masking = mask_request(case)
    if masking.request is case:
        return case
    questions, options = masking.question_names(), masking.option_names()

    def relabelled(labels: Mapping[str, Label]) -> dict[str, Label]:
        return {
            questions[name]: options[name].get(label, label) if isinstance(label, str) else label
            for name, label in labels.items()
        }

    soft_labels = {
        questions[name]: {options[name].get(outcome, outcome): share for outcome, share in shares.items()}
        for name, shares in case.soft_labels.items()
    }
    changes = {
        "state": masking.request.state,
        "questions": masking.request.questions,
        "labels": relabelled(case.labels),
        "opinions": relabelled({name: label for name, label in case.opinions.items() if name in questions}),
        "soft_labels": soft_labels,
        "chances": {questions.get(name, name): chance for name, chance in case.chances.items()},
        "opinion_chances": {questions.get(name, name): chance for name, chance in case.opinion_chances.items()},
    }
    return case.model_copy(update=changes)
