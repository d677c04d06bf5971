"""What an engineer would fit in an afternoon: sentence-transformers with a logistic regression, and SetFit.

Each function takes training cases and returns an `Answerer`, which `evaluate` takes in a decider's place. A peer has
one classifier for each question's name, and reads only the state. So it cannot follow options that are renamed, and
`evaluate`'s rate of flips means nothing for it. Run this file to fit one and find its accuracy.
"""

import argparse
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression
from tokenizers import Tokenizer

from turnout.heads.cases import Case
from turnout.heads.onnx_graph import import_runtime
from turnout.heads.questions import Floats, Question, as_text, option_text
from turnout.training.cases.truth import read_labelled, truths
from turnout.training.judging.predictions import Answers, predict

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_ON_ONNX = "Xenova/all-MiniLM-L6-v2"
INVERSE_REGULARISATION = 100  # scikit-learn's default of 1 is far too strong for unit vectors.
# Pairs of each kind for each example. Its paper has 20, which takes four times as long, and its default is all pairs.
SETFIT_ITERATIONS = 5
UNSEEN_OPTION_SHARE = 1e-9  # For an option that no example had, which a classifier cannot name.


@dataclass
class Examples:
    texts: list[str] = field(default_factory=list)
    outcomes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Classifier:
    outcomes: list[str]
    probabilities: Callable[[list[str]], Floats]  # [texts, outcomes]


@dataclass
class Peer:
    """An `Answerer`."""

    name: str
    classifiers: dict[str, Classifier]  # By the name of the question.

    def answer(self, cases: Iterable[Case]) -> Iterator[Answers]:
        cases = list(cases)
        answers: list[Answers] = [{} for _ in cases]
        for name, classifier in self.classifiers.items():
            asking = [number for number, case in enumerate(cases) if name in case.questions]
            if not asking:
                continue
            rows = classifier.probabilities([as_text(cases[number].state) for number in asking])
            for number, row in zip(asking, rows, strict=True):
                question, known = cases[number].questions[name], dict(zip(classifier.outcomes, row, strict=True))
                offered = np.array(
                    [float(known.get(outcome, 0)) + UNSEEN_OPTION_SHARE for outcome in question.outcomes]
                )
                answers[number][name] = question.answer(offered / offered.sum())
        return iter(answers)


def sentence_transformers_peer(cases: Sequence[Case], model: str = MINILM) -> Peer:
    """The encoder stays frozen."""
    encoder = SentenceTransformer(model, device="cpu")

    def embed(texts: list[str]) -> Floats:
        return np.asarray(encoder.encode(texts, normalize_embeddings=True, show_progress_bar=False))

    return _regression_peer("sentence-transformers and a logistic regression", embed, cases)


def onnx_peer(cases: Sequence[Case], model: str = MINILM_ON_ONNX, threads: int = 0) -> Peer:
    """The same on ONNX Runtime, from an export with int8 weights. 0 threads leaves their number to the runtime."""
    serialised = Path(hf_hub_download(model, "onnx/model_quantized.onnx")).read_bytes()
    runtime = import_runtime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    session = runtime.InferenceSession(serialised, options)
    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    tokenizer.no_padding()

    def embed_one(text: str) -> Floats:
        ids = np.array([tokenizer.encode(text).ids])
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = session.run(None, inputs)[0][0].mean(0)
        return np.asarray(mean / np.linalg.norm(mean))

    name = "ONNX Runtime in int8 and a logistic regression"
    return _regression_peer(name, lambda texts: np.array([embed_one(text) for text in texts]), cases)


def _regression_peer(name: str, embed: Callable[[list[str]], Floats], cases: Sequence[Case]) -> Peer:
    def fit(examples: Examples) -> Classifier:
        regression = LogisticRegression(C=INVERSE_REGULARISATION, max_iter=1000)
        regression.fit(embed(examples.texts), examples.outcomes)
        return Classifier(list(regression.classes_), lambda texts: regression.predict_proba(embed(texts)))

    return Peer(name, {question: fit(examples) for question, examples in examples_by_question(cases).items()})


def setfit_peer(cases: Sequence[Case], model: str = MINILM) -> Peer:
    """It tunes a copy of the encoder for each question, on 10 pairs for each example. It needs `pip install setfit`."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    def fit(examples: Examples) -> Classifier:
        tuned = SetFitModel.from_pretrained(model, device="cpu")
        dataset = Dataset.from_dict({"text": examples.texts, "label": examples.outcomes})
        with tempfile.TemporaryDirectory() as scratch:
            arguments = TrainingArguments(
                output_dir=scratch, num_iterations=SETFIT_ITERATIONS, save_strategy="no", report_to="none"
            )
            Trainer(model=tuned, args=arguments, train_dataset=dataset).train()
        return Classifier(list(tuned.model_head.classes_), lambda texts: tuned.predict_proba(texts, as_numpy=True))

    return Peer("SetFit", {name: fit(examples) for name, examples in examples_by_question(cases).items()})


def examples_by_question(cases: Sequence[Case]) -> dict[str, Examples]:
    """The labelled states, and each option's own name as one more example of it."""
    examples: dict[str, Examples] = defaultdict(Examples)
    option_texts: dict[str, dict[str, str]] = defaultdict(dict)
    for case in cases:
        for name, truth in truths(case).items():
            option_texts[name] |= _option_texts(case.questions[name])
            if truth.label is not None:
                examples[name].texts.append(as_text(case.state))
                examples[name].outcomes.append(truth.label)
    for name, texts in option_texts.items():
        examples[name].texts += texts.values()
        examples[name].outcomes += texts.keys()
    return dict(examples)


def few_for_each_label(cases: Sequence[Case], count: int, seed: int = 0) -> list[Case]:
    by_labels = defaultdict(list)
    for case in random.Random(seed).sample(cases, len(cases)):
        by_labels[tuple(case.labels.items())].append(case)
    return [case for alike in by_labels.values() for case in alike[:count]]


def _option_texts(question: Question) -> dict[str, str]:
    described = question.described_outcomes() if question.has_options else {}
    return {option: option_text(option.replace("_", " "), description) for option, description in described.items()}


def main() -> None:
    peers: dict[str, Callable[..., Peer]] = {
        "script": sentence_transformers_peer,
        "onnx": onnx_peer,
        "setfit": setfit_peer,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=peers)
    parser.add_argument("--train", type=Path, required=True, help="a file of cases")
    parser.add_argument("--test", type=Path, required=True, help="a file of cases")
    parser.add_argument("--labels", type=int, help="train on only this many cases for each label")
    parser.add_argument("--model", help="the default is all-MiniLM-L6-v2")
    args = parser.parse_args()
    cases = read_labelled([args.train])
    if args.labels:
        cases = few_for_each_label(cases, args.labels)
    started = time.perf_counter()
    peer = peers[args.peer](cases, args.model) if args.model else peers[args.peer](cases)
    print(f"Fitted to {len(cases):,} cases in {time.perf_counter() - started:,.0f} s")
    predictions, _ = predict(peer, read_labelled([args.test]))
    right = sum(prediction.top == prediction.truth.label for prediction in predictions)
    print(f"Accuracy {right / len(predictions):.3f} on {len(predictions):,} labels")


if __name__ == "__main__":
    main()
