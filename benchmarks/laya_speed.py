"""Times a Laya decider beside the `laya` package, on random weights in the shape of convaiinnovations/laya.

It needs `pip install --no-deps laya==0.4.15`. The package runs in float32 by default, and in bfloat16 if asked, so it
is timed in both. No state is sent twice.
"""

import argparse
import itertools
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import laya
import torch
from laya.common import DecisionModel
from laya.train import save_checkpoint
from transformers import AutoModel, AutoTokenizer, ModernBertConfig

from turnout.engine import Decider

TOKENIZER = "ibm-granite/granite-embedding-small-english-r2"  # It is ModernBERT's.
MODERNBERT_LARGE = {"hidden_size": 1024, "intermediate_size": 2624, "num_hidden_layers": 28, "num_attention_heads": 16}
SETTINGS = {"encoder": "answerdotai/ModernBERT-large", "head_layers": 2, "act_costs": {"escalate": 0.5}}
WORDS = "my card was charged twice for the order and the parcel is still late so please send a refund today".split()
TEAMS = {"billing": "charges and refunds", "sales": "new orders", "shipping": "parcels that are late or lost"}
QUESTIONS: dict[str, Any] = {
    "team": {"type": "choice", "instructions": "Which team should answer this?", "criteria": TEAMS},
    "refund": {"type": "noul", "instructions": "Does the customer want their money back?"},
    "urgency": {"type": "score", "instructions": "How urgent is it?", "criteria": ["not", "a little", "very"]},
}
WORKLOADS = {"1 question, 20 words": (1, 20), "3 questions, 60 words": (3, 60), "1 question, 400 words": (1, 400)}

Ask = Callable[[str, dict[str, Any]], dict[str, Any]]


def write_checkpoint(folder: Path) -> None:
    torch.manual_seed(0)
    encoder = AutoModel.from_config(ModernBertConfig(**MODERNBERT_LARGE))  # type: ignore[arg-type]
    save_checkpoint(DecisionModel(encoder), AutoTokenizer.from_pretrained(TOKENIZER), SETTINGS, str(folder))


def package(folder: Path, precision: str) -> Ask:
    os.environ["LAYA_CPU_AMP"] = precision
    return laya.load(str(folder)).system_one


def compare(askers: dict[str, Ask], rounds: int, clock: Callable[[], float]) -> None:
    rng = random.Random(0)
    print(f"| Request | {' | '.join(askers)} |\n|---{'|---' * len(askers)}|")
    for workload, (question_count, word_count) in WORKLOADS.items():
        questions = dict(itertools.islice(QUESTIONS.items(), question_count))
        seconds: dict[str, list[float]] = {name: [] for name in askers}
        for _ in range(1 + rounds):  # The first warms up.
            state, chances = " ".join(rng.choices(WORDS, k=word_count)), []
            for name, ask in askers.items():
                started = clock()
                chances.append(ask(state, questions)["answers"]["team"]["probabilities"]["billing"])
                seconds[name].append(clock() - started)
            if max(chances) - min(chances) > 0.02:
                raise SystemExit(f"They do not give the same answer: {chances}")
        ours, *theirs = (statistics.median(own[1:]) for own in seconds.values())
        cells = [f"{1000 * ours:,.0f} ms", *(f"{1000 * own:,.0f} ms ({own / ours:.1f}x)" for own in theirs)]
        print(f"| {workload} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, for a machine that is busy")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_checkpoint(folder)
        with Decider(folder) as decider:
            askers = {"Turnout": decider.decide, "laya": package(folder, ""), "laya in bf16": package(folder, "bf16")}
            compare(askers, args.rounds, time.process_time if args.cpu_time else time.perf_counter)


if __name__ == "__main__":
    main()
