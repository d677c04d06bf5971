"""The report's figures, against an independent reference."""

import numpy as np
import pytest
from simulated import NOUL, simulate
from sklearn import metrics as sk

from turnout.training.judging.metrics import measure


@pytest.mark.parametrize("seed", range(3))
def test_metrics_match_scikit_learn(seed):
    predictions = simulate(300, NOUL, sharpness=1, seed=seed)
    yes, p = (
        np.array([x.truth.label == "true" for x in predictions]),
        np.array([x.probabilities[1] for x in predictions]),
    )
    figures = measure(predictions)
    expected = {
        "accuracy": sk.accuracy_score(yes, p > 0.5),
        "brier": sk.brier_score_loss(yes, p),
        "log_loss": sk.log_loss(yes, p),
        "recall": sk.recall_score(yes, p > 0.5),
        "false_alarms": 1 - sk.recall_score(~yes, p <= 0.5),
        "auroc": sk.roc_auc_score(yes, p),
        "majority": max(yes.mean(), 1 - yes.mean()),
    }
    assert {key: figures[key] for key in expected} == pytest.approx(expected)
    assert figures["accuracy_interval"][0] < figures["accuracy"] < figures["accuracy_interval"][1]
    assert figures["beats_majority"] and not measure(simulate(300, NOUL, sharpness=0.01, seed=seed))["beats_majority"]


def test_ece_tells_calibrated_from_overconfident():
    assert measure(simulate(3000, sharpness=1, overconfidence=1))["ece"] < 0.03
    assert measure(simulate(3000, sharpness=1, overconfidence=4))["ece"] > 0.2


def test_an_audited_label_counts_for_the_requests_that_it_was_sampled_from():
    predictions = simulate(300, NOUL, sharpness=1)
    for p in predictions[::3]:
        p.case.chances["q"] = 0.25
    weighted = measure(predictions)
    for p in predictions:
        p.case.chances.clear()
    repeated = measure(predictions + predictions[::3] * 3)
    for figure in ("accuracy", "majority", "brier", "log_loss", "ece", "recall", "false_alarms", "auroc"):
        assert weighted[figure] == pytest.approx(repeated[figure]), figure
