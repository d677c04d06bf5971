"""`turnout train` choosing int8, and what its folder then does on each kind of machine."""

import shutil
from dataclasses import replace

import pytest
import tiny
import tiny_encoders
import torch
from tickets import QUESTIONS, ask, make_cases, recipe

from turnout.engine import Decider
from turnout.engine import quantising as serving
from turnout.engine.tree.cpu.linear import has_int8_layers
from turnout.heads.answers import softmax
from turnout.heads.checkpoint import folder
from turnout.heads.errors import LoadError
from turnout.heads.formats.match import MatchFormat
from turnout.heads.matching.head import in_int8
from turnout.training import quantising
from turnout.training.calibrate import calibrate
from turnout.training.cases.titles import Titles
from turnout.training.judging.predictions import Local, predict
from turnout.training.matching.blend_fit import BLEND_FOLDS
from turnout.training.matching.encoding import load_encoder
from turnout.training.matching.in_int8 import outcomes_in_int8
from turnout.training.matching.question_fit import fit_question, fit_words
from turnout.training.matching.rows import deal_folds, rows_by_key, rows_of
from turnout.training.run import whole_model
from turnout.training.train import train

TEAM = {"team": QUESTIONS["team"]}
CPU = torch.device("cpu")
NEW_CASE = make_cases(1, seed=5, questions=TEAM)[0]


@pytest.fixture(scope="module")
def wide_encoder(tmp_path_factory):
    """The narrowest for which int8 is tried."""
    return tiny_encoders.save(tmp_path_factory.mktemp("wide"), hidden_size=128, initializer_range=0.05)


@pytest.fixture(scope="module")
def trained(wide_encoder, tmp_path_factory):
    path = tmp_path_factory.mktemp("int8") / "mine"
    result = train(make_cases(100, questions=TEAM), path, recipe(wide_encoder, dtype="auto"))
    assert "On a CPU it is served in int8" in str(result["thresholds"][-1])
    return path


def assert_served_in(quantisation, path, **settings):
    with Decider(path, device="cpu", **settings) as decider:
        served = decider.default
        assert served.quantisation == served.calibrator.calibration.quantisation == quantisation
        assert served.calibrator.applies and "x_accept" in ask(decider, NEW_CASE)["team"]


def test_the_folder_is_served_in_int8_and_has_thresholds_for_unquantised_numbers_too(trained):
    assert_served_in("int8", trained)
    assert_served_in("none", trained, quantize="none")


def test_a_machine_without_int8_needs_thresholds_for_its_own_numbers(trained, tmp_path, monkeypatch, caplog):
    calibrate(str(trained), make_cases(60, seed=1, questions=TEAM), tmp_path / "again", 0.05, False, device="cpu")
    assert_served_in("int8", tmp_path / "again")
    monkeypatch.setattr(serving, "can_run_int8", lambda *_: False)
    caplog.set_level("INFO")
    assert_served_in("none", trained)
    assert "It is served unquantised" in caplog.text
    with pytest.raises(LoadError, match="Its thresholds do not hold for other numbers"):
        Decider(tmp_path / "again", device="cpu")


def test_beside_an_unquantised_model_it_is_unquantised_and_a_reload_follows_the_folder(trained, wide_encoder, tmp_path):
    with Decider(wide_encoder, adapters={"mine": trained}, device="cpu") as decider:
        assert decider.served["mine"].quantisation == "none" and decider.served["mine"].calibrator.applies
    path = shutil.copytree(trained, tmp_path / "mine")
    with Decider(path, device="cpu") as decider:
        manifest = folder.read_json(path / folder.MANIFEST, folder.Manifest)
        folder.write_json(path / folder.MANIFEST, manifest.model_copy(update={"quantisation": "none"}))
        (path / folder.UNQUANTISED_CALIBRATION).replace(path / folder.CALIBRATION)
        decider.reload()
        assert decider.engine.facts["kernels"] == "fused layers" and decider.default.calibrator.applies


def test_held_out_answers_in_int8_are_those_that_a_server_gives_with_the_folds_head(wide_encoder):
    cases, base = make_cases(30, questions=TEAM, noise=0.3), whole_model(str(wide_encoder))
    [(key, rows)] = rows_by_key(rows_of(cases, deal_folds(cases, 0))).items()
    words = fit_words(key, rows, 0)
    words.ngrams.held_out[:] = 0  # A fold's n-grams are not kept, so they are left out on both sides.
    words.ngrams.scorer.table[:] = 0
    fit = fit_question(words, load_encoder(base, CPU, torch.float32), 0)
    fold = rows[7].fold
    outcome = outcomes_in_int8(fit, load_encoder(base, CPU, torch.float32, int8=True), [3, 7])[7]

    examples = replace(fit.examples.scorer, votes=fit.examples.votes_by_fold[fold])
    scorers = replace(fit.head.scorers, examples=examples, shares=words.lessons.shares_without(fold))
    head = in_int8(replace(fit.head, scorers=scorers, blend=fit.blends[fold % BLEND_FOLDS]))
    with Decider(wide_encoder, quantize="int8", device="cpu") as decider:
        served = decider.default
        format = MatchFormat(load_encoder(base, CPU, torch.float32).texts, [head])
        (readout,) = format.render(rows[7].case)
        options = served.engine.submit(served.variant, readout.options.segments, torch.cat).result()
        vectors = served.engine.submit(served.variant, readout.segments, list).result()
    logits = format.logits(readout, vectors, format.encode_options(options)).numpy()[:3]
    assert outcome.probabilities() == pytest.approx(softmax(logits), abs=1e-5)
    assert outcome.probabilities() != pytest.approx(fit.outcomes[7].probabilities(), abs=1e-5)


@pytest.mark.parametrize("options", [{"dtype": "auto"}, {"dtype": "auto", "quantize": "none"}])
def test_it_is_not_chosen_if_it_moves_the_answers_or_is_not_wanted(wide_encoder, tmp_path, monkeypatch, options):
    is_tried = options == {"dtype": "auto"}
    monkeypatch.setattr(quantising, "MOST_DRIFT", 0 if is_tried else 1)
    result = train(make_cases(50, questions=TEAM), tmp_path / "mine", recipe(wide_encoder, **options))
    assert ("It is not served in int8" in str(result["thresholds"][-1])) == is_tried
    assert not (tmp_path / "mine" / folder.UNQUANTISED_CALIBRATION).exists()
    assert_served_in("none", tmp_path / "mine")


def test_a_small_drift_that_is_always_for_the_worse_is_told_apart(trained):
    with Decider(trained, device="cpu", calibrated=False) as decider:
        cases = make_cases(40, seed=2, questions=TEAM)
        answers, _ = predict(Local(decider), cases, Titles(cases))
    worse = [replace(p, probabilities=0.99 * p.probabilities + 0.01 * (1 - p.shares) / 2) for p in answers]
    assert quantising.Comparison.of(answers, answers).is_alike
    comparison = quantising.Comparison.of(worse, answers)
    assert comparison.drift < quantising.MOST_DRIFT and not comparison.is_alike


@pytest.mark.skipif(not has_int8_layers(torch.float32), reason="needs AVX-512 VNNI")
def test_a_language_model_is_served_in_int8_too(tmp_path, monkeypatch):
    monkeypatch.setattr(quantising, "FIRST_CASES", 5)
    base = tiny.save(tmp_path / "base", "llama", hidden_size=128, intermediate_size=128, initializer_range=0.02)
    options = recipe(base, dtype="auto", head="labels", epochs=1)
    result = train(make_cases(50, questions=TEAM), tmp_path / "mine", options)
    assert "On a CPU it is served in int8" in str(result["thresholds"][-1])
    assert_served_in("int8", tmp_path / "mine")
    assert_served_in("none", tmp_path / "mine", quantize="none")
