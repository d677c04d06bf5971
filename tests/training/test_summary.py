"""The lines that `turnout train` ends with."""

from simulated import simulate

from turnout.training.calibrating.findings import summary
from turnout.training.calibrating.fits import fit
from turnout.training.judging.metrics import measure


def lines_for(predictions, **figures):
    evaluation = {"slices": {"all": measure(predictions) | figures}, "question_slices": {"q": "all"}}
    return summary(fit(predictions, 0.05, "w")[1], evaluation | {"opinions_only": False, "cross_fitted": False})[1:]


def test_a_good_question_says_how_good_what_it_accepts_and_to_act():
    title, quality, promise, tested, step = lines_for(simulate(400, sharpness=30), accepted=0.9, accepted_error=0.01)
    assert title == "q" and "of 400 test cases" in quality and "at most 5% of the accepted answers are wrong" in promise
    assert "accepted 90%" in tested and step.startswith("  Next: Act on")


def test_a_question_that_accepts_nothing_says_what_would_help():
    *_, promise, step = lines_for(simulate(40, sharpness=30))
    assert "accepts nothing" in promise and "Add labelled cases" in step and "--max-error" in step
    assert "Check that the labels are right" in "".join(lines_for(simulate(100, sharpness=0.01)))
