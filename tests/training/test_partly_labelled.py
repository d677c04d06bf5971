"""Training a base whose questions sway each other, on cases that label only some of their questions."""

import checkpoints
import pytest
import torch
from tickets import QUESTIONS, make_cases

from turnout.engine.models import weights
from turnout.heads.checkpoint.recognise import recognise
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.training.fitting.causal import CausalModel
from turnout.training.fitting.labels_learner import LabelsLearner


@torch.no_grad()
def test_a_label_is_learned_on_the_prompt_of_the_whole_request(tmp_path):
    checkpoints.readout(tmp_path, **checkpoints.D3_ULTRA)
    start = recognise(tmp_path)
    model = CausalModel(weights.load_base(start.base, torch.device("cpu"), torch.float32))
    vocabulary = Vocabulary(weights.load_tokenizer(start.base), 4096)
    (whole,) = make_cases(1)
    parts = [whole.model_copy(update={"labels": {name: whole.labels[name]}}) for name in QUESTIONS]
    on_whole, on_parts = (LabelsLearner(model, start, vocabulary, cases, cases, 0) for cases in ([whole], parts))

    served = [readout.segments[-1].key for readout in on_whole.format.render(whole)]
    assert [readout.segments[-1].key for readout in on_parts.training.readouts] == served
    assert on_parts.validation_loss() == pytest.approx(on_whole.validation_loss(), abs=1e-4)
    # In a step only choices are varied, and the second part's label is a yes or no.
    assert float(on_parts.loss([1], step=0)) == pytest.approx(float(on_parts._summed_loss([parts[1]], None)), abs=1e-4)
