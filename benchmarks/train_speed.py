"""Cases a second when training on five questions each: token trees, against peft with one padded row a question."""

import argparse
import random
import time
from collections.abc import Callable

import torch
from peft import get_peft_model
from torch.nn.utils.rnn import pad_sequence
from workloads import MIXED, SMALL_MODEL, text

from turnout.engine.machine.memory import tune_memory
from turnout.engine.models import weights
from turnout.heads.cases import Case
from turnout.heads.checkpoint.recognise import recognise
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.questions import parse
from turnout.training.fitting import lora
from turnout.training.fitting.batches import PASS_TOKENS
from turnout.training.fitting.causal import CausalModel
from turnout.training.fitting.labels_learner import LabelsLearner
from turnout.training.fitting.trainable import mixed_precision

QUESTIONS = dict(list(MIXED.items())[:5])
LABELS = {"team": "billing", "refund": True, "urgency": 1, "repeat": False, "tone": "calm"}


def fastest_step_s(loss: Callable[[], torch.Tensor], device: torch.device) -> float:
    """The least of three timings of the forward and backward pass."""
    times = []
    for _ in range(3):
        started = time.perf_counter()
        loss().backward()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--cases", type=int, default=2, help="in each step")
    args = parser.parse_args()
    base, device, rng = recognise(args.model).base, weights.choose_device("auto"), random.Random(0)
    dtype = weights.choose_dtype("auto", device)
    tune_memory()
    ours = CausalModel(weights.load_base(base, device, dtype))
    stock = weights.load_base(base, device, dtype)
    vocabulary = Vocabulary(weights.load_tokenizer(base), 8192)
    padded = get_peft_model(stock, ours.add_adapter(lora.RANK, PASS_TOKENS).active_peft_config)

    for tokens in (50, 300):
        data = [
            {"id": n, "state": text(rng, tokens), "questions": QUESTIONS, "labels": LABELS} for n in range(args.cases)
        ]
        cases = [parse(Case, case) for case in data]
        learner = LabelsLearner(ours, recognise(args.model), vocabulary, cases, cases, 0)
        rows = [torch.tensor(readout.segments[0].path()) for readout in learner.training.readouts]

        def tree_loss(learner: LabelsLearner = learner) -> torch.Tensor:
            return learner.loss(range(args.cases), 0)

        def padded_loss(rows: list[torch.Tensor] = rows) -> torch.Tensor:
            # Right padding needs no mask, and only the last token meets the vocabulary matrix, and ten rows of that.
            ids = pad_sequence(rows, batch_first=True).to(device)
            with mixed_precision(ours):
                hidden = padded.get_decoder()(ids, use_cache=False).last_hidden_state
            last = hidden[range(len(rows)), [len(row) - 1 for row in rows]]
            return -(last @ stock.lm_head.weight[:10].T).float().log_softmax(-1)[:, 0].sum()

        tree_rate = args.cases / fastest_step_s(tree_loss, device)
        padded_rate = args.cases / fastest_step_s(padded_loss, device)
        speedup = tree_rate / padded_rate
        print(f"{tokens}-token states: {tree_rate:.2f} cases/s against {padded_rate:.2f} ({speedup:.1f}x)")


if __name__ == "__main__":
    main()
