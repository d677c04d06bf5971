"""The set head trains on any `TrainableModel`. Here those are a causal model, and a BERT with no tree engine."""

import random

import pytest
import tiny
import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from tickets import QUESTIONS, TEAMS
from torch.nn.utils.rnn import pad_sequence
from transformers import BertConfig, BertModel

from turnout.heads.cases import Case
from turnout.heads.formats.set import SetFormat
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.questions import parse
from turnout.training.fitting.causal import CausalModel
from turnout.training.fitting.recipe import Recipe
from turnout.training.fitting.splits import Splits
from turnout.training.fitting.stages import TrainingRun, train_set_head
from turnout.training.output.workspace import Workspace


class Encoder:
    """Reads each segment together with its ancestors, as one row of a padded batch, attending both ways."""

    device, dtype, width, layer_count = torch.device("cpu"), torch.float32, 32, 2

    def __init__(self):
        torch.manual_seed(0)
        config = BertConfig(
            vocab_size=tiny.VOCAB,
            hidden_size=self.width,
            num_hidden_layers=self.layer_count,
            num_attention_heads=4,
            intermediate_size=64,
            initializer_range=0.15,
        )
        self.bert = BertModel(config, add_pooling_layer=False).eval().requires_grad_(False)
        self.all_layers = self.bert.encoder.layer

    def parameter_count(self, depth):
        return sum(weight.numel() for weight in self.all_layers[:depth].parameters())

    def use_layers(self, depth):
        self.bert.encoder.layer = self.all_layers[:depth]

    def vectors(self, segments):
        (all_reads,) = self.vectors_by_depth(segments, [len(self.bert.encoder.layer)])
        return list(all_reads.split([len(segment.reads) for segment in segments]))

    def vectors_by_depth(self, segments, depths):
        ids = pad_sequence([torch.tensor(segment.path()) for segment in segments], batch_first=True, padding_value=-1)
        hidden = self.bert(ids.clamp(min=0), attention_mask=ids >= 0, output_hidden_states=True).hidden_states
        rows = torch.stack([hidden[depth] for depth in depths]).unbind(1)  # Each is [depths, tokens, width].
        reads = [
            row[:, segment.start + start : segment.start + stop].mean(1)
            for row, segment in zip(rows, segments, strict=True)
            for start, stop in segment.reads
        ]
        return torch.stack(reads, dim=1)

    def add_adapter(self, rank, max_pass_tokens):
        return get_peft_model(self.bert, LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear"))


MODELS = {"encoder": Encoder, "causal": lambda: CausalModel(tiny.model("dense").requires_grad_(False))}


def cases_with_one_clue(count, seed, filler_words):
    """The team is named once, among random words. The more of them, the less a mean of frozen vectors shows it."""
    rng, cases = random.Random(seed), []
    filler = [word for word in tiny.WORDS if word not in TEAMS]
    for number in range(count):
        team, words = rng.choice(TEAMS), rng.choices(filler, k=filler_words)
        words.insert(rng.randint(1, filler_words), team)
        case = {"id": number, "state": " ".join(words), "questions": {"team": QUESTIONS["team"]}}
        cases.append(parse(Case, case | {"labels": {"team": team}}))
    return cases


def accuracy_after_training(model, filler_words, folder, **options):
    """On new cases, read as a server would read them."""
    vocabulary = Vocabulary(tiny.tokenizer(), 512)
    training, validation = cases_with_one_clue(160, 0, filler_words), cases_with_one_clue(40, 1, filler_words)
    splits = Splits(training, validation, calibration=[], test=[], made_left_out=0)
    work = Workspace(folder / "out", "test", writes=False)
    trained = train_set_head(model, vocabulary, TrainingRun(splits, Recipe(**options), work, Accelerator(cpu=True)))
    assert (trained.adapter is None) == options.get("frozen", False)

    format, cases = SetFormat(vocabulary, trained.head.eval()), cases_with_one_clue(100, 2, filler_words)
    readouts = [next(format.render(case)) for case in cases]
    with torch.no_grad():
        encoded = format.encode_options(torch.cat(model.vectors(readouts[0].options.segments)))
        right = 0
        for case, readout in zip(cases, readouts, strict=True):
            logits = format.logits(readout, model.vectors(readout.segments), encoded)
            right += readout.question.outcomes[logits[: len(TEAMS)].argmax()] == case.labels["team"]
    return right / len(cases)


def test_a_set_head_learns_on_a_frozen_encoder(tmp_path, short_head_fits):
    assert accuracy_after_training(Encoder(), 1, tmp_path, frozen=True) > 0.9


@pytest.mark.parametrize("kind", MODELS)
def test_an_adapter_learns_what_a_set_head_cannot_on_the_frozen_base(kind, tmp_path, short_head_fits, monkeypatch):
    # A random model must move much further than a pretrained one, and here it has only 50 steps.
    monkeypatch.setattr("turnout.training.fitting.set_learner.ADAPTER_LEARNING_RATE", 0.02)
    assert accuracy_after_training(MODELS[kind](), 14, tmp_path, frozen=True) < 0.85
    assert accuracy_after_training(MODELS[kind](), 14, tmp_path, epochs=10) > 0.9


@pytest.mark.parametrize("kind", MODELS)
def test_one_pass_gives_the_vectors_of_a_model_that_is_cut_at_each_depth(kind):
    model, segments = MODELS[kind](), tiny.random_forest(random.Random(0), reads=6, longest=20)
    by_depth = model.vectors_by_depth(segments, [1, 2])
    for depth, found in enumerate(by_depth, 1):
        model.use_layers(depth)
        torch.testing.assert_close(found, torch.cat(model.vectors(segments)))
